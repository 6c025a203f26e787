import dataclasses

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, value_problems


@dataclasses.dataclass
class DistributedDataParallelConfig:
    grad_reduce_in_fp32: bool = False
    overlap_grad_reduce: bool = option(False, "Reduce gradient buckets while backward is still running.", level=2)
    bucket_size: int | None = option(
        None, "Elements per bucket of either overlap.", flags=["--ddp-bucket-size"], least=1
    )
    use_distributed_optimizer: bool = option(False, "Divide the optimizer's state and work among the replicas.")
    overlap_param_gather: bool = option(False, "Gather its updated weights behind the next forward pass.", level=2)
    # Megatron's programs pass these. The optimizer always refuses gradients that are not finite, and the other two
    # only choose between ways to the same result.
    check_for_nan_in_grad: bool = False
    average_in_collective: bool = False
    align_param_gather: bool = False

    def __post_init__(self) -> None:
        problems = list(value_problems(self))
        if self.overlap_param_gather and not self.use_distributed_optimizer:
            problems.append("--overlap-param-gather needs --use-distributed-optimizer; set that, or drop the first")
        raise_config_problems(problems)
