"""The stack of layers of one pipeline stage."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.transformer.activation_policy import ActivationPolicy, PartChoices, policy_of
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.norm import Norm
from megatron_npu.core.transformer.shortcut_layer import ShortcutLayerSubmodules
from megatron_npu.core.transformer.spec_utils import ModuleSpec, build_module
from megatron_npu.core.transformer.stage_layers import stage_layers
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


@dataclasses.dataclass
class TransformerBlockSubmodules:
    layer_specs: list[ModuleSpec] = dataclasses.field(default_factory=list)
    layer_norm: Any = None


class NoopTransformerLayer(torch.nn.Module):
    """Holds the place of a layer, so that the stages divide evenly."""

    def forward(self, hidden_states: Tensor, **inputs: Any) -> tuple[Tensor, None]:
        return hidden_states, None


class TransformerBlock(MegatronModule):
    def __init__(
        self,
        config: TransformerConfig,
        spec: TransformerBlockSubmodules | ModuleSpec,
        post_layer_norm: bool = True,
        pre_process: bool = True,
        post_process: bool = True,
    ) -> None:
        super().__init__(config)
        self.pre_process, self.post_process = pre_process, post_process
        self.input_tensor: Tensor | None = None
        indices = stage_layers(config)
        if isinstance(spec, TransformerBlockSubmodules):
            parts = spec
        elif isinstance(spec.submodules, TransformerBlockSubmodules):
            parts = spec.submodules
        else:
            if config.num_moe_experts and (config.features.first_k_dense_replace or 0) > 0:
                raise ConfigError("first_k_dense_replace needs a spec for each layer; use get_gpt_decoder_block_spec")
            if config.our_view().moe_shortcut and not isinstance(spec.submodules, ShortcutLayerSubmodules):
                raise ConfigError("moe_shortcut needs the spec of a ShortcutLayer; use get_gpt_decoder_block_spec")
            parts = TransformerBlockSubmodules([spec] * len(indices), Norm)
        self.layers = torch.nn.ModuleList(
            NoopTransformerLayer()
            if config.is_noop(indices.start + number - 1)
            else build_module(layer, config=config, layer_number=number)
            for number, layer in enumerate(parts.layer_specs, 1)
        )
        vars(self.layers)["global_names"] = {str(n): str(indices.start + n) for n in range(len(self.layers))}
        self.policies: list[ActivationPolicy] = []
        self._link_new_layers()
        self.recomputes_all = False  # a schedule sets it for single passes, to bound the memory of activations
        self.final_layernorm = None
        if parts.layer_norm is not None and post_process and post_layer_norm:
            size, eps = config.hidden_size, config.layernorm_epsilon
            self.final_layernorm = build_module(parts.layer_norm, config=config, hidden_size=size, eps=eps)

    def set_input_tensor(self, input_tensor: Tensor | None) -> None:
        """What the previous stage sent; `forward` then ignores its own `hidden_states`."""
        self.input_tensor = input_tensor

    def _link_new_layers(self) -> None:
        for index in range(len(self.policies), len(self.layers)):
            policy = policy_of(self.layers[index]) or ActivationPolicy(self.config, index)
            policy.set_earlier(self.policies.copy())
            self.policies.append(policy)

    def _runs(self) -> Iterator[tuple[slice, bool]]:
        """Groups of consecutive layers, and whether each is recomputed. A program may change both after the build."""
        config = self.config
        self._link_new_layers()
        if config.recompute_granularity != "full" or not self.training:
            yield slice(0, None), self.recomputes_all and bool(self.policies)
            return
        size = (config.recompute_num_layers or 1) if config.recompute_method == "uniform" else 1
        for first in range(0, len(self.layers), size):
            yield slice(first, first + size), "layer" in PartChoices.of(config, self.policies[first].place).recomputed

    def _run(self, layers: slice, inputs: dict[str, Any], hidden_states: Tensor) -> Tensor:
        for layer in list(self.layers)[layers]:
            hidden_states, _ = layer(hidden_states=hidden_states, **inputs)
        return hidden_states

    def forward(self, hidden_states: Tensor | None, attention_mask: Tensor | None, **layer_inputs: Any) -> Tensor:
        hidden = hidden_states if self.pre_process else self.input_tensor
        self.input_tensor = None  # or it would outlive its micro-batch
        if hidden is None:
            raise RuntimeError("the block has no input; on a later pipeline stage call set_input_tensor first")
        inputs = {"attention_mask": attention_mask, **self.config.inputs_of_one_pass(), **layer_inputs}
        for layers, is_recomputed in self._runs():
            run = functools.partial(self._run, layers, inputs)
            if is_recomputed:
                hidden = self.policies[layers.start].recompute_layers(self.layers[layers.start], run, hidden)
            else:
                hidden = run(hidden)
        return hidden if self.final_layernorm is None else self.final_layernorm(hidden)
