"""Megatron's module for the scale of the router's losses."""

from megatron_npu.core.transformer.moe.losses import MoEAuxLossAutoScaler

__all__ = ["MoEAuxLossAutoScaler"]
