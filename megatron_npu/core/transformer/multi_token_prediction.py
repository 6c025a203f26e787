"""Multi-token prediction: after the decoder, one more layer for each further token that is predicted."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.context_parallel.ulysses import in_order, own_positions
from megatron_npu.core.ops.softcap import capped
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.tensor_parallel import mappings
from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear
from megatron_npu.core.transformer.activation_policy import ActivationPolicy
from megatron_npu.core.transformer.auxiliary_loss import MTPLossAutoScaler
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.norm import Norm
from megatron_npu.core.transformer.spec_utils import ModuleSpec, build_input_projection, build_module
from megatron_npu.core.transformer.stage_layers import get_transformer_layer_offset
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError

TokenLosses = Callable[..., Tensor]  # hidden states [s, b, h] and labels [b, s] to losses [b, s]


def roll_tensor(tensor: Tensor, shifts: int = -1, dims: int = -1) -> tuple[Tensor, Tensor]:
    """The tensor shifted along an axis and filled with zeros, and its sum."""
    rolled, count = tensor.roll(shifts, dims), min(abs(shifts), tensor.shape[dims])
    rolled.narrow(dims, tensor.shape[dims] - count if shifts < 0 else 0, count).zero_()
    return rolled, rolled.sum()


class MTPLossLoggingHelper:
    """Sums each depth's loss over the micro-batches, on the device. Only the last pipeline stage has any."""

    tracker: ClassVar[dict[str, Any]] = {}

    @staticmethod
    def save_loss_to_tracker(
        loss: Tensor, layer_number: int | None, num_layers: int, reduce_group: Any = None, avg_group: Any = None
    ) -> None:
        """`layer_number` counts from 0. The sums are later added up over one group, and averaged over the other."""
        if layer_number is None:
            return
        tracker = MTPLossLoggingHelper.tracker
        if len(tracker.get("values", ())) != num_layers:
            tracker.update(values=torch.zeros(num_layers, device=loss.device), passes=0)
        tracker["values"][layer_number] += loss.detach()
        tracker.update(passes=tracker["passes"] + (layer_number == 0), reduce_group=reduce_group, avg_group=avg_group)

    @staticmethod
    def clean_loss_in_tracker() -> None:
        if "values" in (tracker := MTPLossLoggingHelper.tracker):
            tracker.update(values=torch.zeros_like(tracker["values"]), passes=0, reduce_group=None, avg_group=None)

    @staticmethod
    def reduce_loss_in_tracker() -> None:
        tracker = MTPLossLoggingHelper.tracker
        for role in ("reduce_group", "avg_group"):
            if tracker.get(role) is not None:
                group = Group.of(tracker[role])
                total = collectives.all_reduce(tracker["values"], group, what="the MTP losses").wait()
                tracker["values"] = total / group.size if role == "avg_group" else total

    @staticmethod
    def track_mtp_metrics(
        loss_scale: float | None,
        iteration: int,
        writer: Any,
        wandb_writer: Any = None,
        total_loss_dict: dict[str, Any] | None = None,
    ) -> None:
        """Report the means over the micro-batches, or else their sums times `loss_scale`, and start afresh."""
        if loss_scale is None:
            loss_scale = 1 / (MTPLossLoggingHelper.tracker.get("passes") or 1)
        MTPLossLoggingHelper.reduce_loss_in_tracker()
        for depth, total in enumerate(MTPLossLoggingHelper.tracker.get("values", ()), 1):
            name, loss = f"mtp_{depth} loss", total * loss_scale
            if total_loss_dict is not None:
                total_loss_dict[name] = loss
            if writer is not None:
                writer.add_scalar(name, loss, iteration)
            if wandb_writer is not None:
                wandb_writer.log({name: loss}, iteration)
        MTPLossLoggingHelper.clean_loss_in_tracker()


def collect_mtp_losses(config: TransformerConfig) -> dict[str, float]:
    """Each depth's mean over the micro-batches since the last call. Every rank must call this."""
    losses: dict[str, Tensor] = {}
    is_last = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
    if config.mtp_num_layers and is_last and MTPLossLoggingHelper.tracker.get("passes"):
        MTPLossLoggingHelper.track_mtp_metrics(None, 0, None, total_loss_dict=losses)
    return {name: loss.item() for name, loss in losses.items()}


@dataclasses.dataclass
class MultiTokenPredictionLayerSubmodules:
    enorm: Any = None
    hnorm: Any = None
    eh_proj: Any = None
    transformer_layer: Any = None
    layer_norm: Any = None


@dataclasses.dataclass
class MultiTokenPredictionBlockSubmodules:
    layer_specs: list[ModuleSpec] = dataclasses.field(default_factory=list)


def get_mtp_layer_spec(transformer_layer_spec: ModuleSpec, use_transformer_engine: bool = False) -> ModuleSpec:
    parts = MultiTokenPredictionLayerSubmodules(Norm, Norm, ColumnParallelLinear, transformer_layer_spec, Norm)
    return ModuleSpec(MultiTokenPredictionLayer, submodules=parts)


def get_mtp_num_layers_to_build(config: TransformerConfig) -> int:
    return (config.mtp_num_layers or 0) if parallel_state.is_pipeline_last_stage() else 0


class MultiTokenPredictionLayer(MegatronModule):
    """`layer_number` is the depth, from 1. The transformer layer inside is numbered after the decoder's last."""

    def __init__(
        self, config: TransformerConfig, submodules: MultiTokenPredictionLayerSubmodules, layer_number: int = 1
    ) -> None:
        super().__init__(config)
        self.layer_number, self.tensor_group = layer_number, config.group("tp")
        norm = {"config": config, "hidden_size": config.hidden_size, "eps": config.layernorm_epsilon}
        self.enorm = build_module(submodules.enorm, **norm)
        self.hnorm = build_module(submodules.hnorm, **norm)
        self.eh_proj = build_input_projection(submodules.eh_proj, config, 2 * config.hidden_size, config.hidden_size)
        number = config.num_layers + layer_number - get_transformer_layer_offset(config)
        self.transformer_layer = build_module(submodules.transformer_layer, config=config, layer_number=number)
        self.final_layernorm = build_module(submodules.layer_norm, **norm)

    def forward(
        self, decoder_input: Tensor, hidden_states: Tensor, attention_mask: Tensor | None, **layer_inputs: Any
    ) -> Tensor:
        """`decoder_input` embeds the next tokens, and `hidden_states` come from the depth before."""
        joined, _ = self.eh_proj(torch.cat([self.enorm(decoder_input), self.hnorm(hidden_states)], -1))
        joined = mappings.gather_from_tensor_model_parallel_region(joined, self.tensor_group)
        if self.config.sequence_parallel:
            joined = mappings.scatter_to_sequence_parallel_region(joined, self.tensor_group)
        output, _ = self.transformer_layer(hidden_states=joined, attention_mask=attention_mask, **layer_inputs)
        return self.final_layernorm(output)


class MultiTokenPredictionBlock(MegatronModule):
    def __init__(self, config: TransformerConfig, spec: MultiTokenPredictionBlockSubmodules | ModuleSpec) -> None:
        super().__init__(config)
        layer_specs = (spec.submodules if isinstance(spec, ModuleSpec) else spec).layer_specs
        if len(layer_specs) != config.mtp_num_layers:
            raise ConfigError(
                f"the MTP spec has {len(layer_specs)} layers and mtp_num_layers is {config.mtp_num_layers}; "
                "make the spec with get_gpt_mtp_block_spec from the same config"
            )
        self.context_group, self.data_group = config.group("cp"), config.group("dp-cp")
        self.layers = torch.nn.ModuleList(
            build_module(layer, config=config, layer_number=depth) for depth, layer in enumerate(layer_specs, 1)
        )
        self.part_policy = ActivationPolicy(config)
        MTPLossLoggingHelper.tracker.clear()  # of an earlier model

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        labels: Tensor,
        *,
        loss_mask: Tensor | None = None,
        embedding: Callable[..., Tensor],
        token_losses: TokenLosses | None = None,
        output_layer: Any = None,
        output_weight: Tensor | None = None,
        runtime_gather_output: bool | None = None,
        compute_language_model_loss: Any = None,
        extra_block_kwargs: dict[str, Any] | None = None,
        is_target: Tensor | None = None,
        **layer_inputs: Any,
    ) -> Tensor:
        """Gives `hidden_states` back, with each depth's loss tied to them for backward.

        `token_losses` runs the output layer and the loss. Megatron's callers pass the four arguments after it instead.
        `is_target` is as in `GPTModel.forward`. It is shifted for each depth, and passed to `token_losses` too.
        """

        def losses_from_parts(hidden: Tensor, targets: Tensor) -> Tensor:
            logits, _ = output_layer(hidden, weight=output_weight, runtime_gather_output=False)
            return compute_language_model_loss(targets, capped(logits, self.config.our_view().output_logit_softcapping))

        config, group = self.config, self.context_group
        head: TokenLosses = token_losses or losses_from_parts
        inputs = {name: value for name, value in layer_inputs.items() if value is not None} | (extra_block_kwargs or {})
        inputs = config.inputs_of_one_pass() | inputs
        mask = torch.ones_like(labels) if loss_mask is None else loss_mask
        # The next token may be another context rank's, so whole sequences are shifted.
        whole = [_whole_sequences(part, group) for part in (input_ids, labels, mask.float())]
        if is_target is not None:
            whole[2] = whole[2] * device.to_device(is_target, labels.device)
        previous, packing = hidden_states, inputs.get("packed_seq_params")
        ends = ends_on_device = None
        if packing is not None:
            ends = torch.from_numpy(packing.tokens_left(*whole[0].shape) <= 0)
            ends_on_device = device.to_device(ends, labels.device)
        per_target: Tensor | float = 1.0
        if packing is not None and packing.loss_count is not None:  # a task may count other things than targets
            per_target = packing.loss_count / _or_one(whole[2].sum())
        for depth, layer in enumerate(self.layers):
            whole = [_next_in_document(part, ends_on_device) for part in whole]
            is_target = None if is_target is None else _next_in_document(is_target, ends)
            tokens, targets, weights = (own_positions(part, 1, group) for part in whole)
            run = functools.partial(layer, attention_mask=attention_mask, **inputs)
            states = embedding(tokens, position_ids), previous
            is_recomputed = self.training and self.part_policy.recomputes("layer")
            previous = self.part_policy.recompute_layers(layer, run, *states) if is_recomputed else run(*states)
            losses = head(previous, targets) if is_target is None else head(previous, targets, is_target)
            total = (losses * weights).sum()
            # Gradients are later divided by all tokens, or else averaged over CP, where these parts must add up.
            mean = total * group.size / _or_one(whole[2].sum())
            if self.training:
                MTPLossLoggingHelper.save_loss_to_tracker(mean, depth, len(self.layers), avg_group=self.data_group)
            loss = total * per_target if config.calculate_per_token_loss else mean
            hidden_states = MTPLossAutoScaler.apply(
                hidden_states, loss * (config.mtp_loss_scaling_factor / len(self.layers))
            )
        return hidden_states


def _or_one(count: Tensor) -> Tensor:
    return torch.where(count > 0, count, 1)


def _next_in_document(values: Tensor, ends: Tensor | None) -> Tensor:
    """What follows each position of [b, s]: 0 at the end of a sequence, and at the `ends` of documents."""
    following = values.roll(-1, 1)
    following[:, -1:].zero_()
    return following if ends is None else following.masked_fill_(ends, 0)


def _whole_sequences(own: Tensor, group: Group) -> Tensor:
    if group.size == 1:
        return own
    return in_order(collectives.all_gather(own.t().contiguous(), group, "the tokens of MTP").wait(), group.size).t()
