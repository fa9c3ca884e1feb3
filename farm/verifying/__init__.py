"""Compares a whole bundle with onnxruntime on its source model."""
