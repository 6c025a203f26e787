"""Megatron's names for the kernels in `ops`."""
