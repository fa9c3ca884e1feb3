"""Makes the trials: sizes, inputs and weights, each with onnxruntime's answer."""
