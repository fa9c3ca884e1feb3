"""What does the computing: IREE's runtime, onnxruntime, and this machine's CPU."""
