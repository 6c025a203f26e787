"""What an evaluation asks of a model, in either engine."""

import abc
import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.tools.evaluate.sources import Source
from megatron_npu.training.checkpointing.checkpointer import EngineState, load_weights
from megatron_npu.training.engines.engine import Engine
from megatron_npu.training.global_vars import set_global_variables
from megatron_npu.training.initialize import set_seeds
from megatron_npu.training.utils import print_rank_0

LOGITS_AT_ONCE = 1024  # positions, since their logits are the largest tensor


class Rows(NamedTuple):
    """Padded tokens [b, s], and the positions [n] in their flattened form whose logits are wanted. On the host."""

    tokens: Tensor
    wanted: Tensor


class Model(abc.ABC):
    """Frozen weights in an engine. Every rank makes the same calls, with rows of the same shape."""

    engine: Engine
    data_rank: int
    data_size: int
    reports: bool  # true on exactly one rank of each data-parallel replica, a rank that has logits

    @abc.abstractmethod
    def logits(self, batches: Sequence[Rows]) -> Iterator[Tensor]:
        """The logits of the wanted positions in order, in pieces [n, vocabulary]. Earlier stages yield nothing."""

    @abc.abstractmethod
    def decoder(self, rows: int, length: int) -> Callable[[Tensor], Tensor | None]:
        """A function that takes the next tokens [rows, n] of growing sequences, and gives each row's last logits."""

    def _start(self, source: Source, tokenizer: MegatronTokenizer, layout: str) -> None:
        """Once the options are final, and before the data is read."""
        args = source.request.args
        set_global_variables(args, tokenizer)
        set_seeds(args.seed)
        if args.deterministic_mode:
            device.use_deterministic_kernels()
        precision = "bf16" if args.bf16 else "fp16" if args.fp16 else "fp32"
        print_rank_0(f"evaluating {source.folder} in {precision}, on up to {args.seq_length} tokens, with {layout}")
        for note in source.request.notes:
            print_rank_0(f"note: {note}")

    def _load(self, state: EngineState, source: Source) -> None:
        """Prints only the warnings of loading, because its other messages are about training."""
        with contextlib.redirect_stdout(io.StringIO()) as said:
            load_weights(state, source.origin)
        for line in said.getvalue().splitlines():
            if line.startswith("warning"):
                print_rank_0(line)
