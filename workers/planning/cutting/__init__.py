"""Cuts a graph into clusters, and splits those that fail."""
