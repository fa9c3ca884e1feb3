"""Builds the kernels that the ops' entries ask for, and decides what is fused into each. It knows no op."""
