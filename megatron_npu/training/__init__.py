"""The training application: flags, set-up, loop, logging and checkpoint policy."""

from megatron_npu.training.global_vars import get_args, get_timers, get_tokenizer
from megatron_npu.training.training import posttrain, pretrain
from megatron_npu.training.utils import is_last_rank, print_rank_0, print_rank_last

__all__ = [
    "get_args",
    "get_timers",
    "get_tokenizer",
    "is_last_rank",
    "posttrain",
    "pretrain",
    "print_rank_0",
    "print_rank_last",
]
