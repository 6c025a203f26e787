"""Megatron's module for the `alltoall_seq` dispatcher."""

from megatron_npu.core.transformer.moe.token_dispatcher import MoEAlltoAllSEQTokenDispatcher

__all__ = ["MoEAlltoAllSEQTokenDispatcher"]
