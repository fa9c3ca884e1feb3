"""A bundle: its format, how it is written, and what can be done with it. See docs/bundles.md."""
