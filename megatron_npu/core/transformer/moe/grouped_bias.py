"""The bias of a grouped linear layer, as dense products with the matrix that says which expert has which row.

That needs no counts on the host and no tensor as large as the output, and its sums have the same order in every run.
"""

import dataclasses

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.matmul import DenseProducts, add_matmul_, matmul


def membership(groups: RowGroups, rows: Tensor) -> Tensor:
    """[n, experts] in the dtype of `rows`: 1 where the row is the expert's, and else 0."""
    numbers = torch.arange(len(rows), dtype=torch.int32, device=rows.device).unsqueeze(1)
    is_before = numbers < F.pad(groups.ends, (1, 0))
    return (is_before[:, 1:] != is_before[:, :-1]).to(rows.dtype)


@dataclasses.dataclass(frozen=True)
class GroupedBias:
    """In the methods, `members` is the `membership` of the range `experts`. `weights` [n, 1] scale each row's bias."""

    parameter: Tensor  # its memory is [experts, width]
    width: int
    products: DenseProducts
    share: float = 1.0  # the fraction of the bias that each rank adds, if the ranks' outputs are summed

    def _of(self, whole: Tensor, experts: slice) -> Tensor:
        return whole.detach().view(-1, self.width)[experts]

    def _factors(self, members: Tensor, weights: Tensor | None) -> Tensor:
        factors = members if weights is None else members * weights.to(members.dtype)
        return factors if self.share == 1 else factors * self.share

    def add_to_(self, output: Tensor, members: Tensor, weights: Tensor | None, experts: slice) -> None:
        add_matmul_(output, self._factors(members, weights), self._of(self.parameter, experts))

    def add_weights_grad_(self, total: Tensor, grad: Tensor, members: Tensor, experts: slice) -> None:
        with_every_bias = matmul(grad, self._of(self.parameter, experts).t())
        total.add_(with_every_bias.mul_(members).sum(-1, keepdim=True, dtype=total.dtype), alpha=self.share)

    def add_grad_(self, total: Tensor, grad: Tensor, members: Tensor, weights: Tensor | None, experts: slice) -> None:
        """`total` is laid out like the parameter."""
        self.products.add_weight_grad_(self._of(total, experts), grad, self._factors(members, weights))
