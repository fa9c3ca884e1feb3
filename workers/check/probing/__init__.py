"""Finds the paths that the trials show, and forces those that none takes."""
