"""Tensor parallelism: which layers are split, and how each then computes."""
