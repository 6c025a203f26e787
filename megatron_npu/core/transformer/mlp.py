"""The two-layer MLP, split over the tensor-parallel ranks along its inner width."""

import dataclasses
from typing import Any

from torch import Tensor

from megatron_npu.core.tensor_parallel.saved_tensors import saved_as
from megatron_npu.core.transformer.activation import Activation
from megatron_npu.core.transformer.activation_policy import ActivationPolicy
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.spec_utils import build_input_projection, build_output_projection
from megatron_npu.core.transformer.transformer_config import TransformerConfig


@dataclasses.dataclass
class MLPSubmodules:
    linear_fc1: Any = None
    linear_fc2: Any = None


class MLP(MegatronModule):
    def __init__(
        self,
        config: TransformerConfig,
        submodules: MLPSubmodules,
        is_expert: bool = False,
        input_size: int | None = None,
        ffn_hidden_size: int | None = None,
    ) -> None:
        super().__init__(config)
        self.activation, self.is_expert = Activation.of(config), is_expert
        self.part_policy = ActivationPolicy(config)
        width = ffn_hidden_size or (config.moe_ffn_hidden_size if is_expert else config.ffn_hidden_size)
        halves = 2 if config.gated_linear_unit else 1
        inputs = input_size or config.hidden_size
        options = {"bias": config.add_bias_linear, "skip_bias_add": True, "is_expert": is_expert, "stride": halves}
        self.linear_fc1 = build_input_projection(submodules.linear_fc1, config, inputs, halves * width, **options)
        self.linear_fc2 = build_output_projection(submodules.linear_fc2, config, width, is_expert)

    def expand(self, hidden_states: Tensor) -> Tensor:
        inner, bias = self.linear_fc1(saved_as("expert_fc1", hidden_states) if self.is_expert else hidden_states)
        return inner if bias is None else inner + bias

    def contract(self, inner: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        part = "moe_act" if self.is_expert else "activation"
        with self.part_policy.output_of(part, self.activation, inner, weights) as activated:
            return self.linear_fc2(activated)

    def forward(self, hidden_states: Tensor, per_token_scale: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        weights = None if per_token_scale is None else per_token_scale.unsqueeze(-1)
        return self.contract(self.expand(hidden_states), weights)
