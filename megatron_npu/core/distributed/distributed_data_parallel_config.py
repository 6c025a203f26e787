"""The options of DistributedDataParallel."""

import dataclasses

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, unbuilt, unbuilt_problems, value_problems


@dataclasses.dataclass
class DistributedDataParallelConfig:
    grad_reduce_in_fp32: bool = False
    overlap_grad_reduce: bool = option(False, "Reduce gradient buckets while backward is still running.", level=2)
    bucket_size: int | None = option(
        None,
        "Elements per bucket under --overlap-grad-reduce or --overlap-param-gather.",
        flags=["--ddp-bucket-size"],
        least=1,
    )
    use_distributed_optimizer: bool = option(
        False, "Shard the optimizer's state and work over the data-parallel ranks."
    )
    overlap_param_gather: bool = option(
        False, "Overlap the all-gather of updated weights with the next forward pass.", level=2
    )
    # Accepted because Megatron's programs pass them, but without effect. The optimizer always skips a step whose
    # gradients are not finite, and the other fields could not change the result.
    check_for_nan_in_grad: bool = False
    average_in_collective: bool = False
    align_param_gather: bool = False
    check_for_large_grads: bool = False
    pad_buckets_for_high_nccl_busbw: bool = False
    gradient_reduce_div_fusion: bool = True
    suggested_communication_unit_size: int | None = None
    preserve_fp32_weights: bool = True
    keep_fp8_transpose_cache_when_using_custom_fsdp: bool = False

    num_distributed_optimizer_instances: int = unbuilt(1)
    fp8_param_gather: bool = unbuilt(False)
    use_custom_fsdp: bool = unbuilt(False, "use_distributed_optimizer")
    data_parallel_sharding_strategy: str = unbuilt("no_shard", "use_distributed_optimizer")

    def __post_init__(self) -> None:
        problems = [*value_problems(self), *unbuilt_problems(self)]
        if self.overlap_param_gather and not self.use_distributed_optimizer:
            problems.append("--overlap-param-gather needs --use-distributed-optimizer; set that, or drop the first")
        raise_config_problems(problems)
