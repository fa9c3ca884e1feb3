"""What the guards compute with, since they have neither the shape analysis nor onnxruntime."""
