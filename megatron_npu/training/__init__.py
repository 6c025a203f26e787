"""The training application: flags, set-up, loop, logging and checkpoint policy."""

from megatron_npu.training.global_vars import get_args, get_tokenizer
from megatron_npu.training.training import pretrain
from megatron_npu.training.utils import print_rank_0, print_rank_last

__all__ = ["get_args", "get_tokenizer", "pretrain", "print_rank_0", "print_rank_last"]
