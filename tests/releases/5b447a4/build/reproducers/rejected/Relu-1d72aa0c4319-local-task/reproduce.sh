#!/bin/sh
set -e
cd "$(dirname "$0")"
iree-compile shard.mlir --iree-hal-target-device=local --iree-hal-local-target-device-backends=llvm-cpu --iree-llvmcpu-target-triple=x86_64-unknown-linux-gnu --iree-llvmcpu-target-cpu=x86-64 --iree-input-demote-f64-to-f32=false --iree-hal-force-indirect-command-buffers --iree-opt-const-eval=false --iree-llvmcpu-debug-symbols=false --iree-llvmcpu-stack-allocation-limit=262144 --iree-global-opt-data-tiling --iree-global-opt-use-im2col-for-convs --iree-no-such-flag -o shard.vmfb
