"""Finds a model and loads its graph. The weights stay where they are until the bundle is written."""
