"""The library. It takes configs and process groups, and never reads the command line."""

from megatron_npu.core import dist_checkpointing, parallel_state, pipeline_parallel, tensor_parallel
from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.model_parallel_config import ModelParallelConfig
from megatron_npu.core.package_info import __version__
from megatron_npu.core.timers import Timers

mpu = parallel_state

__all__ = [
    "DistributedDataParallel",
    "FeatureConfig",
    "InferenceParams",
    "ModelParallelConfig",
    "Timers",
    "__version__",
    "dist_checkpointing",
    "mpu",
    "parallel_state",
    "pipeline_parallel",
    "tensor_parallel",
]
