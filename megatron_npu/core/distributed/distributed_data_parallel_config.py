import dataclasses

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, value_problems


@dataclasses.dataclass
class DistributedDataParallelConfig:
    grad_reduce_in_fp32: bool = False
    overlap_grad_reduce: bool = option(False, "Reduce gradient buckets while backward is still running.", level=2)
    bucket_size: int | None = option(None, "Elements per bucket of that overlap.", flags=["--ddp-bucket-size"], least=1)
    use_distributed_optimizer: bool = option(False, "Every rank keeps the whole optimizer state.", inert=True)
    overlap_param_gather: bool = option(False, "Every rank updates all of its weights.", inert=True)

    def __post_init__(self) -> None:
        raise_config_problems(value_problems(self))
