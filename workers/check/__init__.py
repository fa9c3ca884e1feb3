"""Compares a compiled shard with onnxruntime, on generated inputs and weights. Start at `checker.py`."""
