"""The MLP that every token passes through, beside its routed experts."""

import torch
from torch import Tensor

from megatron_npu.core.parameters.initialization import replicated_parameter
from megatron_npu.core.tensor_parallel.layers import keep_out_of_mc2
from megatron_npu.core.tensor_parallel.linear import linear
from megatron_npu.core.transformer.mlp import MLP, MLPSubmodules
from megatron_npu.core.transformer.transformer_config import TransformerConfig


class SharedExpertMLP(MLP):
    """`forward` is `finish(expand(x), x)`; the MoE layer runs each half during one of its transfers."""

    def __init__(self, config: TransformerConfig, submodules: MLPSubmodules, gate: bool = False) -> None:
        super().__init__(config, submodules, ffn_hidden_size=config.moe_shared_expert_intermediate_size)
        keep_out_of_mc2(self)
        self.gate_weight, self.products = None, config.kernels().dense
        if gate or config.features.shared_expert_gate:
            self.gate_weight = replicated_parameter(config, (1, config.hidden_size), config.init_method)

    def finish(self, inner: Tensor, hidden_states: Tensor) -> Tensor:
        output, bias = self.contract(inner)
        output = output if bias is None else output + bias
        if self.gate_weight is None:
            return output
        return output * torch.sigmoid(linear(hidden_states, self.gate_weight, self.products))

    def forward(self, hidden_states: Tensor) -> Tensor:  # type: ignore[override]
        return self.finish(self.expand(hidden_states), hidden_states)
