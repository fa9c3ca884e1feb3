"""Times the kernels of a compiled module, for `farm profile` and for tuning."""
