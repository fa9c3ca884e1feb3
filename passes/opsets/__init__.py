"""Restates ops in other terms of the standard: a newer opset, or their function bodies."""
