"""LongCat's layer, whose mixture of experts takes a shortcut past a dense MLP and a whole dense layer.

With attentions A0 and A1, dense MLPs D0 and D1, and norms N:

    h1 = x + A0(N x);  u = N h1;  h2 = h1 + D0(u);  h3 = h2 + A1(N h2);  y = h3 + D1(N h3) + MoE(u)

Nothing on the dense side needs the experts' output, so it fills the time that the MoE's transfers take. Autograd runs
the same steps in reverse, where each of them hides a transfer again.

    computed                  in flight in forward       in flight in backward
    D0's first matrix         the counts of rows         the gradients coming back
    the rest of D0, and A1    the rows going out         the gradients coming back
    D1                        the rows coming back       the gradients going out
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from megatron_npu.core.tensor_parallel.fp8 import keep_unquantized
from megatron_npu.core.tensor_parallel.saved_tensors import fetched_before, saved_by
from megatron_npu.core.transformer.fp8 import unquantized_layers
from megatron_npu.core.transformer.mlp import MLP
from megatron_npu.core.transformer.module import is_standard
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from megatron_npu.core.transformer.moe.stepwise import MoEPass, StepwisePass, WholePass
from megatron_npu.core.transformer.spec_utils import build_module
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

Output = tuple[Tensor, Tensor | None]  # a sublayer's output and its bias


@dataclasses.dataclass
class ShortcutLayerSubmodules(TransformerLayerSubmodules):
    """`mlp` is the MoE. Both halves are built from the same specs of attention, norms and `dense_mlp`."""

    dense_mlp: Any = None


class ShortcutLayer(TransformerLayer):
    """A0 and the MoE have their usual names. D0 is `dense_mlp`, and A1 and D1 make up the plain layer `second`."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: ShortcutLayerSubmodules,
        layer_number: int = 1,
        hidden_dropout: float | None = None,
    ) -> None:
        super().__init__(config, submodules, layer_number, hidden_dropout)
        self.dense_mlp = build_module(submodules.dense_mlp, config=config)
        dense_parts = dataclasses.replace(submodules, mlp=submodules.dense_mlp)
        self.second = TransformerLayer(config, dense_parts, layer_number, hidden_dropout)
        self.second.self_attention.cache_number = -self.layer_number  # negative, so that it is unique
        if self.layer_number - 1 in unquantized_layers(config):
            keep_unquantized(self.dense_mlp)
        self.part_policy.install_in(self)

    def _attend(self, half: TransformerLayer, hidden_states: Tensor, inputs: dict[str, Any]) -> Output:
        with self.part_policy.output_of("attn_norm", half.input_layernorm, hidden_states) as normed:
            return self.part_policy.run("self_attention", functools.partial(half.self_attention, **inputs), normed)

    def _start_moe(self, normed: Tensor, inputs: dict[str, Any]) -> MoEPass:
        if is_standard(self.mlp, MoELayer, "forward") and StepwisePass.can_run(self.mlp):
            return StepwisePass(self.mlp, normed, inputs.get("packed_seq_params"))
        return WholePass(self.mlp(normed, **self._mlp_inputs(inputs.get("packed_seq_params")))[0])

    def _start_dense(self, normed: Tensor) -> Callable[[], Output]:
        """Queues D0's first matrix, so that the device has work while the host waits. Returns the rest of D0."""
        if is_standard(self.dense_mlp, MLP, "forward") and not self.part_policy.recomputes("mlp"):
            return functools.partial(self.dense_mlp.contract, self.dense_mlp.expand(normed))
        return functools.partial(self.part_policy.run, "mlp", self.dense_mlp, normed)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        context: Tensor | None = None,
        **attention_inputs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        policy, second, inputs = self.part_policy, self.second, {"attention_mask": attention_mask, **attention_inputs}
        with policy.layer_pass(self):
            attended = self._attend(self, hidden_states, inputs)
            with self._add_and_norm(attended, hidden_states) as (shortcut, hidden_states):
                with saved_by("feed_forward"):
                    moe, finish_dense = self._start_moe(shortcut, inputs), self._start_dense(shortcut)
                    moe.start_dispatch()
                    hidden_states = self._add(self.mlp_bda, finish_dense(), hidden_states)
                del finish_dense
                attended = self._attend(second, hidden_states, inputs)
                with saved_by("feed_forward"):
                    moe.run_experts()
                with second._add_and_norm(attended, hidden_states) as (normed, hidden_states), saved_by("feed_forward"):
                    hidden_states = self._add(self.mlp_bda, policy.run("mlp", second.mlp, normed), hidden_states)
                    output = moe.finish()
            return fetched_before(self._add(self.mlp_bda, (output, None), hidden_states)), context
