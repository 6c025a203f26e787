"""Optimizers over the flat buffers of DistributedDataParallel, and stand-alone ones for any parameters."""

from megatron_npu.core.optimizer.adamw import AdamW, FusedEmaAdamW, FusedTorchAdamW
from megatron_npu.core.optimizer.building import get_megatron_optimizer
from megatron_npu.core.optimizer.distrib_optimizer import DistributedOptimizer
from megatron_npu.core.optimizer.optimizer import ChainedOptimizer, MegatronOptimizer
from megatron_npu.core.optimizer.optimizer_config import OptimizerConfig

__all__ = [
    "AdamW",
    "ChainedOptimizer",
    "DistributedOptimizer",
    "FusedEmaAdamW",
    "FusedTorchAdamW",
    "MegatronOptimizer",
    "OptimizerConfig",
    "get_megatron_optimizer",
]
