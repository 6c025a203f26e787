"""The memory of two paired passes: the forward pass adds a layer's activations as the backward pass frees another's."""

import itertools
from collections.abc import Sequence

from megatron_npu.core.models.cost import Cost
from megatron_npu.core.models.mlps import MoE
from megatron_npu.tools.plan.layers import LayerCosts


def peaks_by_turn(
    model: LayerCosts, layers: range, chunk: int, is_first: bool, is_last: bool, whole: Cost
) -> list[float]:
    """The most that a pass holds of a chunk up to each of its MoE layers, and then of the whole chunk."""
    kinds = (model.model.layer_at(index) for index in layers)
    ends = (end for end, kind in enumerate(kinds, 1) if kind and isinstance(kind.mlp, MoE))
    depths = (model.config.mtp_num_layers or 0) * is_last
    return [model.stage(layers[:end], chunk, is_first, False).peak for end in ends] + [whole.peak] * (depths + 1)


def pair_peak(forward: Sequence[float], backward: Sequence[float]) -> float:
    """From each pass's `peaks_by_turn`. The backward pass starts, and meets the other's first layer with its last."""
    return max(map(sum, itertools.zip_longest([0, *forward], backward[::-1], fillvalue=0)))
