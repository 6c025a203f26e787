"""`npu_grouped_matmul` and `npu_grouped_matmul_add_`, which have no autograd.

`ends` are int64 running totals: on A2 and A3 the second op reads its list as that, whatever it is told.
"""

import torch
from torch import Tensor

from megatron_npu.core.ops.npu import HALVES, on_npu, same_float, within_limits

# Values of `group_type` and of `split_item`.
_SPLIT_ROWS, _SPLIT_SUM = 0, 2
_ONE_PRODUCT, _ONE_STACK = 2, 3
_WIDTH_BOUND = 65536


def takes(rows: Tensor, other: Tensor, matrices: torch.Size) -> bool:
    """`other` is the weights or the output's gradient, and `matrices` is [experts, K, N]."""
    if not on_npu(rows) or rows.numel() == 0 or other.numel() == 0:
        return False
    limits = {
        **same_float(rows, other),
        "at most 1024 experts on a rank": matrices[0] <= 1024,
        "widths below 65536": max(matrices[1:]) < _WIDTH_BOUND,
    }
    return within_limits("The grouped matmul", limits)


def grouped_matmul(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    weights = weights if weights.mT.is_contiguous() else weights.contiguous()
    return torch.ops.npu.npu_grouped_matmul(
        [rows.contiguous()], [weights], group_list=ends, split_item=_ONE_PRODUCT, group_type=_SPLIT_ROWS
    )[0]


def as_stored(total: Tensor, rows: Tensor, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For a total that is a transposed view, the transposed problem."""
    is_transposed = not total.is_contiguous() and total.mT.is_contiguous()
    return (total.mT, grad_output, rows) if is_transposed else (total, rows, grad_output)


def accumulates(total: Tensor, rows: Tensor) -> bool:
    """Whether the product can go straight into `total`, unrounded."""
    return total.dtype == torch.float32 and rows.dtype in HALVES


def add_weight_grad_(total: Tensor, rows: Tensor, grad_output: Tensor, ends: Tensor) -> None:
    target = total if total.is_contiguous() else total.new_zeros(total.shape)
    torch.ops.npu.npu_grouped_matmul_add_(target, rows.contiguous(), grad_output.contiguous(), ends)
    if target is not total:
        total.add_(target)


def takes_dense(total: Tensor, left: Tensor, right: Tensor) -> bool:
    if not on_npu(left) or not accumulates(total, left) or left.numel() == 0 or right.numel() == 0:
        return False
    limits = {**same_float(left, right), "a width below 65536": total.shape[1] < _WIDTH_BOUND}
    return within_limits("The dense weight gradient", limits)


def add_dense_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, as one group. An output layer has too many rows for one call."""
    ends = torch.full((1,), len(right), dtype=torch.int64, device=right.device)
    most_rows = _WIDTH_BOUND - 512  # keeps the parts aligned
    for own_total, own_left in zip(total.split(most_rows), left.split(most_rows), strict=True):
        add_weight_grad_(*as_stored(own_total.unsqueeze(0), own_left.t(), right), ends)


def weight_grad(rows: Tensor, grad_output: Tensor, ends: Tensor) -> Tensor:
    """[experts, K, N] in the inputs' dtype. What an expert without rows gets is not documented."""
    return torch.ops.npu.npu_grouped_matmul(
        [rows.contiguous().t()],
        [grad_output.contiguous()],
        group_list=ends,
        split_item=_ONE_STACK,
        group_type=_SPLIT_SUM,
    )[0]
