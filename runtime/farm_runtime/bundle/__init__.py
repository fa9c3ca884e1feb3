"""The stored form of a bundle: its files, its index and its programs."""
