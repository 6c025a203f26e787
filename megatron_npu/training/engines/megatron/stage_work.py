"""Measures of the work of this rank's pipeline stages, by which ranks of different stages can be compared."""

import argparse
from collections.abc import Sequence

from torch import nn

from megatron_npu.core import parallel_state
from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.models.mlps import MoE
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.training.health.stragglers import Stage

_PRODUCTS_PER_LOGIT = 256  # what the softmax costs for each logit, counted in a matmul's multiplications
_MOE_LAUNCHES = 3  # an MoE layer launches about this many times the kernels of a dense one


def own_stage(chunks: Sequence[nn.Module], config: TransformerConfig, args: argparse.Namespace) -> Stage:
    pipeline, placement = parallel_state.get_group("pp"), parallel_state.get_stage_placement()
    if pipeline.size == 1:
        return Stage()
    model, slots = Architecture.of(config), config.layers_by_stage(placement)
    layers = [kind for own in placement.stages_of(pipeline.rank) for kind in map(model.layer_at, slots[own]) if kind]
    outputs = (1 + model.mtp_num_layers) * (pipeline.rank == placement.end_ranks[1])
    layers += [model.mtp_layer] * (outputs - 1)
    products = sum(layer.products(args.seq_length) for layer in layers)
    sizes = (
        products + outputs * args.padded_vocab_size * (model.hidden_size + _PRODUCTS_PER_LOGIT),
        sum(_MOE_LAUNCHES if isinstance(layer.mlp, MoE) else 1 for layer in layers) + outputs,
        sum(param.numel() for chunk in chunks for param in chunk.parameters()),
        sum(1 for chunk in chunks for _ in chunk.modules()),  # for what a user's model has beside its layers
    )
    return Stage(pipeline.rank, sizes)
