"""What kernels are written with: a builder of MLIR, views of tensors, and terms over them."""
