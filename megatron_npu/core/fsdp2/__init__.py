"""Training a Hugging Face model as it is, on torch's FSDP2, with tensor, expert and context parallelism."""

from megatron_npu.core.fsdp2.clipping import clip_grad_norm
from megatron_npu.core.fsdp2.config import (
    CPPlanConfig,
    EPPlanConfig,
    FSDPPlanConfig,
    ParallelEngineConfig,
    PlanError,
    QuantizeConfig,
    TPPlanConfig,
)
from megatron_npu.core.fsdp2.engine import MindSpeedParallelEngine, ParallelEngine
from megatron_npu.core.fsdp2.parallel_state import ParallelState

__all__ = [
    "CPPlanConfig",
    "EPPlanConfig",
    "FSDPPlanConfig",
    "MindSpeedParallelEngine",
    "ParallelEngine",
    "ParallelEngineConfig",
    "ParallelState",
    "PlanError",
    "QuantizeConfig",
    "TPPlanConfig",
    "clip_grad_norm",
]
