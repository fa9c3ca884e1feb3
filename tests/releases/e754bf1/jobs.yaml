format: 1
options: {min_cluster_size: 1}
defaults:
  targets: x86-64-v3

jobs:
  - model: lookup.onnx
    targets: [x86-64, aarch64]
    variants:
      - {batch: 1, length: 4}
      - {batch: dynamic, length: dynamic}
  - model: lookup.onnx
    name: lengths
    dims: {batch: 1, length: [4, 8]}
  - model: mixed.onnx
    targets: x86-64
    options: {opt_out: [Softsign]}
  - model: rejected.onnx
    targets: x86-64
    options: {compiler_flags: --iree-no-such-flag, max_retries: 0, dump_pass_ir: true}
  - model: pair.onnx
  - model: branching.onnx
  - model: branching.onnx
    name: pinned
    pins: {first: true}
  - model: noisy.onnx
  - model: chat.onnx
