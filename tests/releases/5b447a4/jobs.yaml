format: 1
options: {min_cluster_size: 1}
defaults:
  targets: [x86-64, aarch64]

jobs:
  - model: lookup.onnx
    variants:
      - {batch: 1, length: 4}
      - {batch: dynamic, length: dynamic}
  - model: mixed.onnx
    options: {opt_out: [Softsign]}
  - model: rejected.onnx
    targets: x86-64
    options: {compiler_flags: --iree-no-such-flag, max_retries: 0, dump_pass_ir: true}
