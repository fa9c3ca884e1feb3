"""Decides which of a shard's nodes become kernels, and what is fused into each."""
