"""Gated DeltaNet, which replaces attention in a layer, and carries a recurrent state instead of reading all keys.

All its weights are ordered by key head, each with the value heads that share it. Such groups are independent, so
tensor parallelism and Ulysses both split by whole groups.
"""

import dataclasses
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core.context_parallel.ulysses import ulysses_attention
from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.ops.causal_conv import causal_conv_silu
from megatron_npu.core.ops.delta_rule import gated_delta_rule
from megatron_npu.core.ops.numerics import at_least_fp32
from megatron_npu.core.ops.recomputed import recomputed
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.parameters.initialization import new_parameter
from megatron_npu.core.parameters.sharding import QUERY, Initializer, describe, set_sharding
from megatron_npu.core.tensor_parallel.saved_tensors import saved_by
from megatron_npu.core.transformer.activation_policy import ActivationPolicy
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.restarts import restarts_every, restarts_of_documents, restarts_of_mask
from megatron_npu.core.transformer.spec_utils import build_input_projection, build_module, build_output_projection
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


@dataclasses.dataclass
class GatedDeltaNetSubmodules:
    in_proj: Any = None
    out_norm: Any = None
    out_proj: Any = None


def _split_parameter(config: TransformerConfig, shape: tuple[int, ...], initializer: Initializer) -> Parameter:
    return new_parameter(config, shape, describe(shape, 0, initializer=initializer, matrices=()))


def _padded_heads(x: Tensor, axis: int, ranks: int) -> Tensor:
    """Pads `axis` with heads of zeros, so that the ranks get equal shares."""
    missing = -x.shape[axis] % ranks
    return F.pad(x, (0, 0) * (x.dim() - 1 - axis) + (0, missing)) if missing else x


def _own_heads(config: TransformerConfig, weight: Tensor) -> Tensor:
    """The weights [key heads, ...] of the heads that Ulysses gives this rank. DDP sums the gradients over CP."""
    group = config.group("cp")
    by_head = weight.unflatten(0, (config.linear_num_key_heads // config.group("tp").size, -1))
    return by_head if group.size == 1 else _padded_heads(by_head, 0, group.size).chunk(group.size)[group.rank]


class CausalConv(MegatronModule):
    def __init__(self, config: TransformerConfig, channels: int) -> None:
        super().__init__(config)
        width = config.linear_conv_kernel_dim
        self.weight = _split_parameter(config, (channels, 1, width), lambda w: w.uniform_(-(width**-0.5), width**-0.5))

    def forward(self, x: Tensor, restarts: Tensor | None) -> Tensor:
        return causal_conv_silu(x, _own_heads(self.config, self.weight.squeeze(1)), restarts)


class GatedNorm(MegatronModule):
    """RMSNorm of each head, times silu(gate). Its gain is the weight itself, even where the other norms add 1."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(config)
        self.eps, self.kernel = eps, config.kernels().rms_norm
        # Each rank norms only its own heads.
        self.weight = new_parameter(config, (hidden_size,), describe((hidden_size,), has_partial_grad=True))
        torch.nn.init.ones_(self.weight)

    def _gated(self, x: Tensor, gate: Tensor, weight: Tensor) -> tuple[Tensor]:
        return (self.kernel(x, weight, self.eps).reshape(gate.shape) * F.silu(gate),)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return recomputed(self._gated, x, gate, self.weight)[0]


class GatedDeltaNet(MegatronModule):
    """Its parts have the names of attention's: `qkv_linear`, `core_attn` and `attn_proj`."""

    attn_mask_type = AttnMaskType.causal

    def __init__(self, config: TransformerConfig, submodules: GatedDeltaNetSubmodules, layer_number: int) -> None:
        super().__init__(config)
        self.layer_number = layer_number
        self.part_policy = ActivationPolicy(config)
        self.context_group, groups = config.group("cp"), config.linear_num_key_heads
        heads, own_groups = config.linear_num_value_heads // groups, groups // config.group("tp").size
        key, value = config.linear_key_head_dim, heads * config.linear_value_head_dim
        # The rows of one group in `in_proj`.
        bands = (QUERY, key), ("key", key), ("value", value), ("gate", value), ("beta", heads), ("decay", heads)
        self._convolved_widths, self._widths = [key, key, value], [2 * key + value, value, heads, heads]
        self.in_proj = build_input_projection(
            submodules.in_proj, config, config.hidden_size, groups * sum(self._widths)
        )
        if record := getattr(getattr(self.in_proj, "weight", None), "sharding", None):
            set_sharding(self.in_proj.weight, dataclasses.replace(record, matrices=bands))
        self.conv1d = CausalConv(config, own_groups * self._widths[0])
        self.A_log = _split_parameter(config, (own_groups * heads,), lambda a: a.uniform_(0.01, 16).log_())
        self.dt_bias = _split_parameter(config, (own_groups * heads,), torch.nn.init.ones_)
        norm = {"hidden_size": config.linear_value_head_dim, "eps": config.layernorm_epsilon}
        self.out_norm = build_module(submodules.out_norm, config=config, **norm)
        self.out_proj = build_output_projection(submodules.out_proj, config, groups * value)

    def _restarts(self, own: Tensor, mask: Tensor | None, packing: PackedSeqParams | None) -> Tensor | None:
        shape = len(own) * self.context_group.size, own.shape[1]
        if (fixed := self.config.features.fix_sub_seq_length) > 0:
            return restarts_every(fixed, *shape, own.device)
        if packing is not None:
            return restarts_of_documents(packing, *shape, own.device)
        return None if mask is None else restarts_of_mask(mask, *shape)

    def _recur(
        self, convolved: Tensor, b: Tensor, a: Tensor, restarts: Tensor | None, state: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        config = self.config
        rate, bias = (at_least_fp32(_own_heads(config, weight)) for weight in (self.A_log, self.dt_bias))
        log_decay, beta = -rate.exp() * F.softplus(at_least_fp32(a) + bias), at_least_fp32(b).sigmoid()
        query, key, value = convolved.split(self._convolved_widths, -1)
        value, log_decay, beta = (x.unflatten(-1, (b.shape[-1], -1)) for x in (value, log_decay, beta))
        return gated_delta_rule(query, key, value, log_decay, beta, restarts, state, config.mamba_chunk_size)

    def _on_whole_sequences(self, restarts: Tensor | None, mixed: Tensor, b: Tensor, a: Tensor) -> Tensor:
        return self._recur(self.conv1d(mixed, restarts), b, a, restarts)[0]

    def _core(self, restarts: Tensor | None, *inputs: Tensor) -> Tensor:
        """The state needs all the tokens in order, so every method of context parallelism is Ulysses here."""
        group, name = self.context_group, f"DeltaNet layer {self.layer_number}"
        mixed, b, a = (_padded_heads(x, 2, group.size) for x in inputs)
        output = ulysses_attention(functools.partial(self._on_whole_sequences, restarts), mixed, b, a, group, name)
        return output if mixed is inputs[0] else output[:, :, : inputs[0].shape[2]].contiguous()

    @torch.no_grad()
    def _continue(self, cache: InferenceParams, restarts: Tensor | None, mixed: Tensor, b: Tensor, a: Tensor) -> Tensor:
        """Runs with a cache, which holds the state and the last inputs of the convolution with their restarts."""
        if self.config.features.fix_sub_seq_length > 0:
            raise ConfigError("--fix-sub-seq-length is for timing a training; drop it to use a KV cache")
        (length, rows), state = mixed.shape[:2], None
        restarts = mixed.new_zeros(length, rows, dtype=torch.bool) if restarts is None else restarts
        if earlier := cache.recurrent_state(self.layer_number, rows):
            state, last_inputs, last_restarts = earlier
            mixed, restarts = (
                torch.cat([x.transpose(0, 1), y]) for x, y in [(last_inputs, mixed), (last_restarts, restarts)]
            )
        output, state = self._recur(self.conv1d(mixed, restarts)[-length:], b, a, restarts[-length:], state)
        last = (x[-self.config.linear_conv_kernel_dim :].transpose(0, 1).clone() for x in (mixed, restarts))
        cache.keep_recurrent_state(self.layer_number, length, [state, *last])
        return output

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        *,
        inference_context: InferenceParams | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        **rotary_inputs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """`rotary_inputs` are ignored, since the recurrence knows the order of the tokens."""
        if attention_bias is not None:
            raise ConfigError("attention_bias is not supported; pass an attention_mask")
        with saved_by("qkv_linear"):
            projected = self.in_proj(hidden_states)[0].unflatten(-1, (-1, sum(self._widths)))
        mixed, gate, b, a = projected.split(self._widths, -1)
        restarts = self._restarts(projected, attention_mask, packed_seq_params)
        if inference_context is None:
            output = self.part_policy.run("core_attn", functools.partial(self._core, restarts), mixed, b, a)
        else:
            output = self._continue(inference_context, restarts, mixed, b, a)
        with saved_by("core_attn"):
            gated = self.out_norm(output, gate).flatten(2)
        return self.part_policy.run("attn_proj", self.out_proj, gated)
