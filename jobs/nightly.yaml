# A batch for a cluster. It names its CPU, because under `ray submit` "host" would be the head's.
defaults:
  targets: [x86-64-v3]
  dims: {batch_size: 1}

jobs:
  - name: minilm
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    dims: {sequence_length: [32, 128]}

  - name: minilm-batched
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
    dims: {batch_size: 8, sequence_length: 64}

  - name: minilm-int8
    model: hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx
    dims: {sequence_length: 128}
