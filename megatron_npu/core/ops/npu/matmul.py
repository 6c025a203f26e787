"""`npu_grouped_matmul` and `npu_grouped_matmul_add_`, which have no autograd.

`ends` are int64 running totals: on A2 and A3 the second op reads its list as that, whatever it is told.
"""

import torch
from torch import Tensor

from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.grouped_matmul import GroupedProducts, RowGroups
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.ops.npu import HALVES, on_npu, same_float
from megatron_npu.core.ops.numerics import constant

# Values of `group_type` and of `split_item`.
SPLIT_ROWS, _SPLIT_SUM = 0, 2
_ONE_PRODUCT, ONE_STACK = 2, 3
_WIDTH_BOUND = 65536


def takes_grouped(rows: Tensor, other: Tensor, matrices: torch.Size) -> bool:
    """`other` is the weights or the output's gradient, and `matrices` is [experts, K, N]."""
    if not on_npu(rows) or rows.numel() == 0 or other.numel() == 0:
        return False
    limits = {
        **same_float(rows, other),
        "at most 1024 experts on a rank": matrices[0] <= 1024,
        "widths below 65536": max(matrices[1:]) < _WIDTH_BOUND,
    }
    return within_limits("The grouped matmul", limits)


def is_transposed(matrices: Tensor) -> bool:
    return not matrices.is_contiguous() and matrices.mT.is_contiguous()


def _accumulates(total: Tensor, rows: Tensor) -> bool:
    """Whether the product can go straight into `total`, unrounded."""
    return total.dtype == torch.float32 and rows.dtype in HALVES


def _add_products_(total: Tensor, left: Tensor, right: Tensor, ends: Tensor) -> None:
    """total[e] += left_e.T @ right_e, in fp32."""
    if is_transposed(total):
        total, left, right = total.mT, right, left
    target = total if total.is_contiguous() else total.new_zeros(total.shape)
    torch.ops.npu.npu_grouped_matmul_add_(target, left.contiguous(), right.contiguous(), ends)
    if target is not total:
        total.add_(target)


class AscendGroupedProducts(GroupedProducts):
    name = "npu_grouped_matmul, npu_grouped_matmul_add_"

    def forward(self, rows: Tensor, weights: Tensor, groups: RowGroups) -> Tensor:
        if not takes_grouped(rows, weights, weights.shape):
            return super().forward(rows, weights, groups)
        weights = weights if weights.mT.is_contiguous() else weights.contiguous()
        return torch.ops.npu.npu_grouped_matmul(
            [rows.contiguous()], [weights], group_list=groups.wide_ends, split_item=_ONE_PRODUCT, group_type=SPLIT_ROWS
        )[0]

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor, groups: RowGroups) -> None:
        if not takes_grouped(rows, grad_output, total.shape):
            super().add_weight_grad_(total, rows, grad_output, groups)
        elif _accumulates(total, rows):
            _add_products_(total, rows, grad_output, groups.wide_ends)
        else:
            if is_transposed(total):
                total, rows, grad_output = total.mT, grad_output, rows
            factors = [rows.contiguous().t()], [grad_output.contiguous()]
            (products,) = torch.ops.npu.npu_grouped_matmul(
                *factors, group_list=groups.wide_ends, split_item=ONE_STACK, group_type=_SPLIT_SUM
            )
            total.add_(groups.zero_the_empty_(products))  # what an expert without rows gets is not documented


class AscendDenseProducts(DenseProducts):
    name = "torch, npu_grouped_matmul_add_"

    def add_weight_grad_(self, total: Tensor, rows: Tensor, grad_output: Tensor) -> None:
        """Runs the grouped kernel with one group. An output layer is too large for one call, so it is split."""
        limits = {**same_float(rows, grad_output), "a width below 65536": total.shape[1] < _WIDTH_BOUND}
        is_wanted = on_npu(rows) and _accumulates(total, rows) and rows.numel() > 0 and grad_output.numel() > 0
        if not (is_wanted and within_limits("The dense weight gradient", limits)):
            super().add_weight_grad_(total, rows, grad_output)
            return
        ends, most = constant((1,), len(rows), torch.int64, rows.device), _WIDTH_BOUND - 512  # keeps the parts aligned
        for own_total, own_grad in zip(total.split(most), grad_output.split(most, 1), strict=True):
            _add_products_(own_total.unsqueeze(0), own_grad, rows, ends)
