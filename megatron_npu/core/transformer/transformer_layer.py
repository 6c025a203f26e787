"""One layer: attention, then an MLP or a mixture of experts. Each has a norm before it, and may have one after it."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from megatron_npu.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.runtime.rng import activation_noise
from megatron_npu.core.tensor_parallel.fp8 import keep_unquantized
from megatron_npu.core.tensor_parallel.saved_tensors import fetched_before, saved_by
from megatron_npu.core.transformer.activation_policy import ActivationPolicy
from megatron_npu.core.transformer.fp8 import unquantized_layers
from megatron_npu.core.transformer.identity_op import IdentityOp
from megatron_npu.core.transformer.mlp import MLP
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.moe.router import TopKRouter
from megatron_npu.core.transformer.norm import Norm, is_standard_rms_norm
from megatron_npu.core.transformer.spec_utils import build_module
from megatron_npu.core.transformer.stage_layers import get_transformer_layer_offset as get_transformer_layer_offset
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


@dataclasses.dataclass
class TransformerLayerSubmodules:
    input_layernorm: Any = IdentityOp
    self_attention: Any = None
    self_attn_bda: Any = get_bias_dropout_add
    pre_mlp_layernorm: Any = IdentityOp
    mlp: Any = None
    mlp_bda: Any = get_bias_dropout_add
    # Not read: checkpoints keep the modules' own names.
    sharded_state_dict_keys_map: dict[str, str] = dataclasses.field(default_factory=dict)


class TransformerLayer(MegatronModule):
    """`layer_number` counts from 1 within the stage; the attribute of that name counts through the whole model."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: TransformerLayerSubmodules,
        layer_number: int = 1,
        hidden_dropout: float | None = None,
    ) -> None:
        super().__init__(config)
        self.layer_number = layer_number + get_transformer_layer_offset(config)
        self.hidden_dropout = config.hidden_dropout if hidden_dropout is None else hidden_dropout
        norm: dict[str, Any] = {"config": config, "hidden_size": config.hidden_size, "eps": config.layernorm_epsilon}
        self.input_layernorm = build_module(submodules.input_layernorm, **norm)
        self.self_attention = build_module(submodules.self_attention, config=config, layer_number=self.layer_number)
        self.self_attn_bda = build_module(submodules.self_attn_bda)
        self.pre_mlp_layernorm = build_module(submodules.pre_mlp_layernorm, **norm)
        self.mlp = build_module(submodules.mlp, config=config)
        self.mlp_bda = build_module(submodules.mlp_bda)
        self._norms_outputs = config.our_view().norm_after_sublayers
        if self._norms_outputs:  # otherwise the names are left to subclasses
            self.post_attn_norm, self.post_mlp_layernorm = Norm(**norm), Norm(**norm)
        if self.layer_number - 1 in unquantized_layers(config):
            keep_unquantized(self)
        if hasattr(self.mlp, "set_layer_number"):
            self.mlp.set_layer_number(self.layer_number)
        self.part_policy = ActivationPolicy(config, layer_number - 1)
        self.part_policy.install_in(self)

    def _normed_output(self, part: str, norm: Norm, result: tuple[Tensor, Tensor | None]) -> tuple[Tensor, None]:
        """A sublayer's output and bias, after the norm that follows it."""
        output, bias = result
        with saved_by(part):
            return norm(output if bias is None else output + bias), None

    def _add(self, bias_dropout_add: Any, output: tuple[Tensor, Tensor | None], residual: Tensor) -> Tensor:
        with activation_noise(self.config.sequence_parallel, when=self.training and self.hidden_dropout > 0):
            add = bias_dropout_add(self.training, self.config.bias_dropout_fusion)
            return add(output, residual, self.hidden_dropout)

    @contextlib.contextmanager
    def _add_and_norm(
        self, attended: tuple[Tensor, Tensor | None], residual: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The MLP's input and the residual stream, in one kernel if nothing comes between the sum and the norm."""
        (output, bias), norm = attended, self.pre_mlp_layernorm
        is_sum = self.self_attn_bda is get_bias_dropout_add and bias is None
        is_sum = is_sum and not (self.training and self.hidden_dropout > 0)
        # A recomputed norm has to give the same bits twice, and that kernel may round otherwise.
        if is_sum and is_standard_rms_norm(norm) and not self.part_policy.recomputes("mlp_norm"):
            yield self.part_policy.run(
                "mlp_norm", norm.kernel.of_sum, output, residual, norm.effective_weight(), norm.eps
            )
            return
        total = self._add(self.self_attn_bda, attended, residual)
        with self.part_policy.output_of("mlp_norm", norm, total) as normed:
            yield normed, total

    def _mlp_inputs(self, packing: PackedSeqParams | None) -> dict[str, Any]:
        """An MLP gets the documents if its `forward` names them, since a user's own may take nothing more."""
        if packing is None:
            return {}
        if "packed_seq_params" in inspect.signature(self.mlp.forward).parameters:
            return {"packed_seq_params": packing}
        if any(isinstance(module, TopKRouter) for module in self.mlp.modules()) and packing.has_padding:
            raise ConfigError(
                f"{type(self.mlp).__name__} would route padding; give its forward the argument packed_seq_params, and "
                "pass that on to MoELayer.forward"
            )
        return {}

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        **attention_inputs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        policy = self.part_policy
        attend = functools.partial(self.self_attention, attention_mask=attention_mask, **attention_inputs)
        mlp = functools.partial(self.mlp, **self._mlp_inputs(attention_inputs.get("packed_seq_params")))
        with policy.layer_pass(self):
            with policy.output_of("attn_norm", self.input_layernorm, hidden_states) as normed:
                attended = policy.run("self_attention", attend, normed)
            if self._norms_outputs:
                attended = self._normed_output("attn_norm", self.post_attn_norm, attended)
            with self._add_and_norm(attended, hidden_states) as (normed, hidden_states), saved_by("feed_forward"):
                # An MoE layer names its own part, `moe`.
                output = policy.run("mlp", mlp, normed) if isinstance(self.mlp, MLP) else mlp(normed)
            if self._norms_outputs:
                output = self._normed_output("mlp_norm", self.post_mlp_layernorm, output)
            return fetched_before(self._add(self.mlp_bda, output, hidden_states)), context
