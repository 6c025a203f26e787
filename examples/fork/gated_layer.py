"""A fork's own layer: a learned gate on each channel of what the layer adds to the residual stream."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron_npu.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer
from megatron_npu.training import get_args


class GatedLayer(TransformerLayer):
    def __init__(self, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        start = torch.full((config.hidden_size,), get_args().gate_init, dtype=config.params_dtype)
        self.gate = torch.nn.Parameter(start)
        # Under sequence parallelism each TP rank sees only its tokens' part of this gradient.
        self.gate.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        output, context = super().forward(hidden_states, *args, **kwargs)
        return hidden_states + self.gate * (output - hidden_states), context


def _standard_layer() -> ModuleSpec:
    args = get_args()
    return get_gpt_layer_local_spec(
        args.num_experts, args.moe_grouped_gemm, args.qk_layernorm, args.multi_latent_attention
    )


layer_spec = dataclasses.replace(_standard_layer(), module=GatedLayer)
