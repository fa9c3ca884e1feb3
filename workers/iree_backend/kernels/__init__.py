"""CPU kernels of our own, written as MLIR and compiled with the rest of their shard. See docs/internals/backend.md."""
