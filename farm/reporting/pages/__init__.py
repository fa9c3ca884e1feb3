"""A report as people look at it: a page for the browser, and a trace for Perfetto."""
