"""Which keys a rank's queries may choose from in sparse attention. The host works that out once for all layers."""

import dataclasses
import functools

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.context_parallel.ulysses import own_positions
from megatron_npu.core.ops.attention import as_batch, as_one_sequence, with_future
from megatron_npu.core.ops.selection import Selection
from megatron_npu.core.ops.sparse_attention import Segments
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.errors import ConfigError

_PADDING = -1


class VisibleKeys:
    """Cuts this rank's queries into `segments`, and leaves their padding out.

    `firsts` [rows, queries] has, for the queries of all ranks, the first key that each sees. The last query stands at
    the last of the `length` keys. `own` are the positions of this rank's queries.
    """

    def __init__(self, firsts: np.ndarray, own: np.ndarray, length: int, place: torch.device) -> None:
        self.rows, self.all_queries = len(firsts), int((firsts != _PADDING).sum())
        is_real = (firsts[:, own] != _PADDING).ravel()
        row_starts = length * np.arange(self.rows)[:, None]
        own_keys = own + length - firsts.shape[1]
        first, last = ((row_starts + each).ravel()[is_real] for each in (firsts[:, own], own_keys))
        starts = np.flatnonzero((np.diff(first, prepend=-1) != 0) | (np.diff(last, prepend=-2) != 1))
        queries = np.diff(starts, append=len(last))
        keys = last[starts] + queries - first[starts]
        self.segments = Segments(tuple(queries.tolist()), tuple(keys.tolist()), place)
        key_rows = np.repeat(first[starts] - (keys.cumsum() - keys), keys) + np.arange(keys.sum())
        self._key_rows: Tensor | None = None
        with torch.inference_mode(False):  # they outlive the call, and a later one may keep them for backward
            self._real = None if is_real.all() else Selection(is_real, place)
            if not np.array_equal(key_rows, np.arange(len(key_rows))):
                self._key_rows = device.to_device(torch.from_numpy(key_rows.astype(np.int32)), place)

    def queries(self, x: Tensor) -> Tensor:
        """[this rank's positions, rows, ...] -> [queries, ...]"""
        return self._real.take(as_one_sequence(x)) if self._real else as_one_sequence(x)

    def put_back(self, x: Tensor) -> Tensor:
        """The reverse of `queries`, with zeros for the padding."""
        return as_batch(self._real.put_back(x) if self._real else x, self.rows)

    def keys(self, x: Tensor) -> Tensor:
        """[all positions, rows, ...] -> [the segments' keys, ...]"""
        x = as_one_sequence(x)
        return x[: sum(self.segments.keys)] if self._key_rows is None else x.index_select(0, self._key_rows)


def _own_queries(queries: int, tensor: Group, context: Group) -> np.ndarray:
    return own_positions(torch.arange(queries, device="cpu"), 0, context).chunk(tensor.size)[tensor.rank].numpy()


def _firsts_in_mask(mask: Tensor, rows: int, queries: int, length: int) -> np.ndarray:
    """The first key that each query sees, [rows, queries]. A query that cannot see its own key is padding."""
    mask = mask[(None,) * (4 - mask.dim())].cpu()
    positions = torch.arange(length, device="cpu")
    if mask.shape[-2] == 1:
        mask = with_future(mask, positions[:queries], positions)  # type: ignore[assignment]
    hidden, own = mask.expand(rows, -1, queries, length).numpy(), np.arange(length - queries, length)
    firsts, is_padding = hidden[:, 0].argmin(-1), hidden[:, 0, np.arange(queries), own]
    plain = (positions.numpy() < firsts[..., None]) | (positions.numpy() > own[:, None])
    if ((hidden != plain[:, None]).any((1, 3)) & ~is_padding).any():
        raise ConfigError(
            "sparse attention takes only a mask under which each query sees one run of keys that ends with its own; "
            "pad at the ends of a sequence, or pass packed_seq_params"
        )
    return np.where(is_padding, _PADDING, firsts)


@functools.lru_cache(maxsize=8)
def _unpacked(
    rows: int, queries: int, length: int, document: int, tensor: Group, context: Group, place: torch.device
) -> VisibleKeys:
    firsts = np.tile(np.arange(length - queries, length) // document * document, (rows, 1))
    return VisibleKeys(firsts, _own_queries(queries, tensor, context), length, place)


def visible_keys(
    keys: Tensor,
    queries: int,
    tensor: Group,
    context: Group,
    packing: PackedSeqParams | None,
    mask: Tensor | None,
    fixed_length: int,
) -> VisibleKeys:
    """For `keys` [length, rows, ...] and the `queries` of each row that the ranks of both groups share.

    A `fixed_length` above 0 replaces the packed documents, and those replace the mask.
    """
    (length, rows), place = keys.shape[:2], keys.device
    # Without their handles, which a cache must not keep alive.
    tensor, context = (dataclasses.replace(group, handle=None) for group in (tensor, context))
    if (packing is not None or fixed_length > 0) and queries != length:
        raise ConfigError("packed documents and --fix-sub-seq-length need as many keys as queries; use no KV cache")
    if fixed_length > 0 or (packing is None and mask is None):
        return _unpacked(rows, queries, length, fixed_length if fixed_length > 0 else length, tensor, context, place)
    if packing is None:
        assert mask is not None
        firsts = _firsts_in_mask(mask, rows, queries, length)
        return VisibleKeys(firsts, _own_queries(queries, tensor, context), length, place)
    if (key := (VisibleKeys, rows, length, tensor, context, place)) not in packing.derived:
        is_real, spans = packing.tokens_left(rows, length) >= 0, np.array(packing.document_lengths)
        firsts = np.repeat(spans.cumsum() - spans, spans).reshape(rows, length) - length * np.arange(rows)[:, None]
        if (firsts < 0).any():
            raise ConfigError("a packed document runs on into the next sequence; end a document with each sequence")
        own = _own_queries(queries, tensor, context)
        packing.derived[key] = VisibleKeys(np.where(is_real, firsts, _PADDING), own, length, place)
    return packing.derived[key]
