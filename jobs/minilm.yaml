# One small model, at one shape, for this machine.
jobs:
  - name: minilm
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    dims: {batch_size: 1, sequence_length: 128}
    targets: [host]
