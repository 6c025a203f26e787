"""A Megatron distribution for Mixture-of-Experts training on Ascend NPUs, CUDA and CPU."""

__version__ = "0.1.0"
