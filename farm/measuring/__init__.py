"""Measures a bundle: against onnxruntime, and by cluster and kernel."""
