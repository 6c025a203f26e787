"""The ops. Each is a class in plain torch, with subclasses in `npu/`, `triton/` and `cpu/`; `kernels.py` chooses.

Nothing here reads a config, and only MC2 communicates by itself.
"""
