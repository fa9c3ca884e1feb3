# Three lengths for four devices: twelve variants in one bundle, which holds the weights once.
jobs:
  - name: minilm
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    dims:
      batch_size: 1
      sequence_length: [32, 64, 128]
    targets: [host, aarch64, cuda-sm_80, vulkan]
