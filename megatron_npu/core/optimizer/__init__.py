"""AdamW over the flat buffers of DistributedDataParallel, with fp32 master weights."""

from megatron_npu.core.optimizer.optimizer import MegatronOptimizer, get_megatron_optimizer
from megatron_npu.core.optimizer.optimizer_config import OptimizerConfig

__all__ = ["MegatronOptimizer", "OptimizerConfig", "get_megatron_optimizer"]
