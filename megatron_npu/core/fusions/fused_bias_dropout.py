"""The end of a sublayer: bias, dropout and the residual."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

BiasDropoutAdd = Callable[[tuple[Tensor, Tensor | None], Tensor, float], Tensor]


def get_bias_dropout_add(training: bool, fused: bool) -> BiasDropoutAdd:
    def bias_dropout_add(x_with_bias: tuple[Tensor, Tensor | None], residual: Tensor, prob: float) -> Tensor:
        x, bias = x_with_bias
        return residual + F.dropout(x if bias is None else x + bias, prob, training)

    return bias_dropout_add
