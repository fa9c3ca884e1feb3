"""From MLIR to machine code: targets, recipes of flags, the compiler itself, and reproducers of its faults."""
