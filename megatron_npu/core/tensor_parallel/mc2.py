"""A matmul fused with its collective, without autograd. An NPU runs one kernel, and other devices overlap pieces."""

import itertools

import torch
from torch import Tensor

from megatron_npu.core.ops import npu
from megatron_npu.core.ops.matmul import matmul
from megatron_npu.core.ops.npu import mc2 as kernels
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group

_MANY_ROWS = 2048  # per rank; with fewer, a quarter of them would not fill a device


def _pieces(rows: int) -> list[slice]:
    count = max(min(4 if rows >= _MANY_ROWS else 2, rows), 1)
    return [slice(*ends) for ends in itertools.pairwise(rows * index // count for index in range(count + 1))]


def all_gather_matmul(
    rows: Tensor, matrix: Tensor, group: Group, keep_gathered: bool = False
) -> tuple[Tensor, Tensor | None]:
    """[m, K] from each of W ranks, times [K, N] -> [W m, N]; and with `keep_gathered` those rows, [W m, K]."""
    if npu.on_npu(rows) and kernels.takes(rows, matrix, group):
        return kernels.all_gather_matmul(rows, matrix, group, keep_gathered)
    what, pieces = "an all-gather that feeds a matmul", _pieces(len(rows))
    transfers = [collectives.all_gather(rows[piece], group, what) for piece in pieces]
    product, parts = rows.new_empty(group.size, len(rows), matrix.shape[1]), []
    matmul(rows, matrix, out=product[group.rank])  # needs nothing from the others, so it hides the first piece
    for piece, transfer in zip(pieces, transfers, strict=True):
        parts.append(transfer.wait().unflatten(0, (group.size, piece.stop - piece.start)))
        for rank, part in enumerate(parts[-1]):
            if rank != group.rank:
                matmul(part, matrix, out=product[rank, piece])
    return product.flatten(0, 1), torch.cat(parts, 1).flatten(0, 1) if keep_gathered else None


def matmul_reduce_scatter(rows: Tensor, matrix: Tensor, group: Group) -> Tensor:
    """[W m, K] x [K, N], summed over the W ranks -> this rank's [m, N]."""
    if npu.on_npu(rows) and kernels.takes(rows, matrix, group):
        return kernels.matmul_reduce_scatter(rows, matrix, group)
    what, shares = "a reduce-scatter of a matmul", rows.unflatten(0, (group.size, len(rows) // group.size))
    total, transfers = rows.new_empty(shares.shape[1], matrix.shape[1]), []
    for piece in _pieces(len(total)):  # each travels while the next is computed
        partial = rows.new_empty(group.size, *total[piece].shape)
        for share, out in zip(shares, partial, strict=True):
            matmul(share[piece], matrix, out=out)
        transfers.append(collectives.reduce_scatter(partial.flatten(0, 1), group, what, total[piece], any_dtype=True))
    for transfer in transfers:
        transfer.wait()
    return total
