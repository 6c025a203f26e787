"""Where the documents of a packed micro-batch begin."""

import dataclasses
import functools
import itertools

import torch
from torch import Tensor

from megatron_npu.errors import ConfigError


@dataclasses.dataclass
class PackedSeqParams:
    """A token attends only within its own document.

    `cu_seqlens_q` holds the running totals of the documents' lengths, from 0, over the batch's sequences laid end to
    end. They describe whole sequences, also under context parallelism. The padded totals win if they are given.
    """

    qkv_format: str | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None
    max_seqlen_q: int | Tensor | None = None
    max_seqlen_kv: int | Tensor | None = None

    @classmethod
    def from_tokens(cls, tokens: Tensor, eod: int) -> "PackedSeqParams":
        """A document of tokens [b, s] ends with an `eod`, or with its sequence."""
        is_last = tokens == eod
        is_last[:, -1] = True
        totals = torch.nn.functional.pad(is_last.flatten().nonzero()[:, 0] + 1, (1, 0)).int()
        longest = int(totals.diff().max())
        return cls("thd", totals, totals, max_seqlen_q=longest, max_seqlen_kv=longest)

    @functools.cached_property
    def document_lengths(self) -> list[int]:
        """Read from the device once, for all layers."""
        queries = self.cu_seqlens_q if self.cu_seqlens_q_padded is None else self.cu_seqlens_q_padded
        keys = self.cu_seqlens_kv if self.cu_seqlens_q_padded is None else self.cu_seqlens_kv_padded
        if queries is None or not (keys is None or keys is queries or torch.equal(keys, queries)):
            raise ConfigError("PackedSeqParams needs cu_seqlens_q, and a cu_seqlens_kv that is the same or None")
        totals = queries.tolist()
        lengths = [end - start for start, end in itertools.pairwise(totals if totals[0] == 0 else [0, *totals])]
        if min(lengths, default=-1) < 0:
            raise ConfigError(f"cu_seqlens_q is {totals}; give running totals of the lengths, such as [0, 3, 8]")
        return [length for length in lengths if length]
