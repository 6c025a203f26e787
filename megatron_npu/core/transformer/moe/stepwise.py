"""A forward pass of an MoE layer in steps, between which the caller computes while the rows travel."""

from typing import Protocol

from torch import Tensor

from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.transformer.module import is_ours, is_standard
from megatron_npu.core.transformer.moe.experts import GroupedMLP
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from megatron_npu.core.transformer.moe.token_dispatcher import MoETokenDispatcher
from megatron_npu.core.transformer.moe.zero_experts import combine_with_zero_experts
from megatron_npu.core.transformer.transformer_config import TransformerConfig


class MoEPass(Protocol):
    def start_dispatch(self) -> None:
        """Wait for the counts of rows, and send the rows."""

    def run_experts(self) -> None:
        """Wait for the rows, compute, and send the results back."""

    def finish(self) -> Tensor:
        """Wait for the results. The output has the shape of the input."""


def can_resend(config: TransformerConfig) -> bool:
    """Whether backward can send the rows again. That is how a pass in steps is recomputed."""
    return config.moe_grouped_gemm and config.moe_token_dispatcher_type != "allgather"


class StepwisePass:
    """The constructor routes the tokens, and starts the exchange of counts.

    Activation checkpointing cannot span steps that have other work between them. So where the policy recomputes `moe`,
    this pass saves none of the routed rows, as under --moe-zero-memory level1, and the transfers stay overlapped.
    """

    def __init__(self, layer: MoELayer, hidden_states: Tensor, packing: PackedSeqParams | None) -> None:
        is_recomputed = layer.part_policy.recomputes("moe")
        groups = layer.config.features.moe_overlap_groups if layer.is_pipelined else 1
        self._layer, self._shape, self._runs_kernel = layer, hidden_states.shape, layer.is_pipelined or is_recomputed
        self._tokens = tokens = layer._routed_tokens(hidden_states, packing)
        self._routed = hidden_states if tokens is None else tokens.take(hidden_states)
        with layer._routing_of(tokens):
            self._handle, self._factor = layer._prepare(self._routed, groups, "level1" if is_recomputed else None)

    @staticmethod
    def can_run(layer: MoELayer) -> bool:
        """False if running in steps would bypass a user's own dispatcher or experts."""
        dispatcher = layer.token_dispatcher
        if not is_standard(dispatcher, MoETokenDispatcher, "token_permutation", "token_unpermutation"):
            return False
        if layer.is_pipelined:
            return is_ours(getattr(dispatcher, "depart", None))
        is_resendable = can_resend(layer.config) and is_standard(layer.experts, GroupedMLP, "forward")
        return is_resendable or not layer.part_policy.recomputes("moe")

    def start_dispatch(self) -> None:
        self._handle.start_dispatch()

    def run_experts(self) -> None:
        if self._runs_kernel:
            self._handle.run_overlapped(self._layer.experts.kernel())
        else:
            self._layer._run_experts(self._handle)

    def finish(self) -> Tensor:
        output = combine_with_zero_experts(self._handle, self._routed, self._factor)
        return (output if self._tokens is None else self._tokens.put_back(output)).view(self._shape)


class WholePass:
    """In place of a StepwisePass, for a layer that could not run in steps and has already finished."""

    def __init__(self, output: Tensor) -> None:
        self._output = output

    def start_dispatch(self) -> None:
        pass

    def run_experts(self) -> None:
        pass

    def finish(self) -> Tensor:
        return self._output
