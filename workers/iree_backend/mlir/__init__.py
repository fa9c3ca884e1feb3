"""Writes MLIR, and finds the tools that read it."""
