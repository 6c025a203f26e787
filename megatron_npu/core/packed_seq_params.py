"""Where the documents of a packed micro-batch begin, and where its padding is."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_npu.errors import ConfigError


@dataclasses.dataclass
class PackedSeqParams:
    """Keeps documents apart in attention, in multi-token prediction and in a per-sequence router loss.

    `cu_seqlens_q` holds the running totals of the documents' lengths, from 0, over the batch's sequences laid end to
    end. They describe whole sequences, also under context parallelism. If the padded totals are given too, they
    say where each document begins, and what follows its own length is padding, which no router or expert sees.

    Under a per-token loss, `loss_count` is what this micro-batch adds to the divisor. The router's and MTP's losses
    are then weighted by it, so that their coefficients do not depend on the share of tokens that take loss.
    """

    qkv_format: str | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    cu_seqlens_q_padded: Tensor | None = None
    cu_seqlens_kv_padded: Tensor | None = None
    max_seqlen_q: int | Tensor | None = None
    max_seqlen_kv: int | Tensor | None = None
    loss_count: float | None = None

    @classmethod
    def from_tokens(cls, tokens: Tensor, eod: int) -> "PackedSeqParams":
        """A document of tokens [b, s] ends with an `eod`, or with its sequence."""
        is_last = tokens == eod
        is_last[:, -1] = True
        totals = torch.nn.functional.pad(is_last.flatten().nonzero()[:, 0] + 1, (1, 0)).int()
        longest = int(totals.diff().max())
        return cls("thd", totals, totals, max_seqlen_q=longest, max_seqlen_kv=longest)

    @classmethod
    def from_segments(cls, segment_ids: Tensor, loss_count: float | None = None) -> "PackedSeqParams":
        """A document is a run of equal `segment_ids` [b, s]. The id 0 marks padding, at the end of a sequence."""
        segments = segment_ids.cpu().numpy()
        is_first = (np.diff(segments, prepend=0) != 0) & (segments != 0)
        is_first[:, 0] = True
        starts = np.append(np.flatnonzero(is_first), segments.size)
        real = np.append(0, (segments != 0).cumsum())[starts]
        totals, padded = (torch.from_numpy(each.astype(np.int32)) for each in (real, starts))
        longest = int(np.diff(starts).max())
        return cls("thd", totals, totals, padded, padded, longest, longest, loss_count)

    @functools.cached_property
    def document_lengths(self) -> list[int]:
        """With their padding. Read from the device once, for all layers."""
        return [length for length in self._spans if length]

    @functools.cached_property
    def _spans(self) -> list[int]:
        queries = self.cu_seqlens_q if self.cu_seqlens_q_padded is None else self.cu_seqlens_q_padded
        keys = self.cu_seqlens_kv if self.cu_seqlens_q_padded is None else self.cu_seqlens_kv_padded
        if queries is None or not (keys is None or keys is queries or torch.equal(keys, queries)):
            raise ConfigError("PackedSeqParams needs cu_seqlens_q, and a cu_seqlens_kv that is the same or None")
        totals = queries.tolist()
        if min(lengths := _lengths(totals), default=-1) < 0:
            raise ConfigError(f"cu_seqlens_q is {totals}; give running totals of the lengths, such as [0, 3, 8]")
        return lengths

    @functools.cached_property
    def real_lengths(self) -> list[int]:
        """The `document_lengths` without their padding. If the two totals do not match, nothing is padding."""
        if self.cu_seqlens_q is None or self.cu_seqlens_q_padded is None:
            return self.document_lengths
        lengths = _lengths(self.cu_seqlens_q.tolist())
        pairs = list(zip(lengths, self._spans, strict=False))
        if len(lengths) != len(self._spans) or not all(0 <= length <= span for length, span in pairs):
            return self.document_lengths
        return [length for length, span in pairs if span]

    @functools.cached_property
    def has_padding(self) -> bool:
        return self.real_lengths != self.document_lengths

    @functools.cached_property
    def derived(self) -> dict[Any, Any]:
        """A cache of what a layer has computed from the lengths, for the layers after it."""
        return {}

    def require_size(self, tokens: int) -> None:
        if (total := sum(self.document_lengths)) != tokens:
            raise ConfigError(f"cu_seqlens_q ends at {total}; make it cover all {tokens} tokens of the batch")

    def tokens_left(self, rows: int, length: int) -> np.ndarray:
        """For each position of [rows, length], the tokens that follow it in its document. Negative on padding."""
        self.require_size(rows * length)
        spans = np.array(self.document_lengths)
        lasts = spans.cumsum() - spans + self.real_lengths - 1
        return (np.repeat(lasts, spans) - np.arange(rows * length)).reshape(rows, length)

    def records(self, rows: int, length: int) -> np.ndarray:
        """For each position of [rows, length], its document's number among those that have tokens; -1 on padding."""
        is_real = self.tokens_left(rows, length) >= 0
        numbers = np.repeat((np.array(self.real_lengths) > 0).cumsum() - 1, self.document_lengths)
        return np.where(is_real, numbers.reshape(rows, length), -1)


def _lengths(totals: list[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise(totals if totals[0] == 0 else [0, *totals])]
