"""What a pipeline stage of a GPT model keeps, needs, computes and sends. Tests hold these formulas to real runs."""

import argparse
import dataclasses
import functools
import itertools
from typing import NamedTuple

from megatron_npu.core.context_parallel.method import Method, method_in_training
from megatron_npu.core.models.architecture import Architecture, LayerKind
from megatron_npu.core.models.cost import FP32, INDEX, Cost, OpCosts, others_share, totals
from megatron_npu.core.pipeline_parallel.early_recompute import recomputes_ahead
from megatron_npu.core.tensor_parallel.output_loss import KEPT_CHUNK
from megatron_npu.core.transformer.activation_policy import PartChoices, layer_place
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.training.flags.stage import rows_per_sample

_LOSS_BLOCK = 2**26  # elements that the cross entropy widens at a time


class _Slot(NamedTuple):
    kind: LayerKind | None  # None for a no-op layer
    zero_memory: str
    choices: PartChoices
    method: Method


class LayerCosts(OpCosts):
    def __init__(self, config: TransformerConfig, args: argparse.Namespace) -> None:
        has_rope = args.position_embedding_type == "rope"
        rows, is_packed = args.micro_batch_size * rows_per_sample(args), args.reset_attention_mask or args.neat_pack
        super().__init__(config, args.seq_length, rows, has_rope, is_packed)
        self.args, self.model = args, Architecture.of(config)
        self._layers: dict[tuple[LayerKind, str, PartChoices, Method], Cost] = {}
        self._method_at = functools.cache(functools.partial(method_in_training, config, self.cp))
        self._choices_at = functools.cache(functools.partial(PartChoices.of, config))
        self.is_frozen = bool(args.lora_target_modules)

    def matmul(self, tokens: float, inputs: float, outputs: float, kept: float, extra: float = 0) -> Cost:
        """Under LoRA it counts as having an adapter, which keeps the input too, and adds little else."""
        if not self.is_frozen:
            return super().matmul(tokens, inputs, outputs, kept, extra)
        cost = Cost.of(kept, tokens * (inputs + outputs) * self.item + extra, 2 * tokens * inputs * outputs)
        return dataclasses.replace(
            cost, backward=cost.forward + totals(deferred=tokens * (inputs + outputs) * self.item)
        )

    def column_parallel(self, inputs: float, outputs: float, keeps_input: bool = True) -> Cost:
        """Backward does not gather the input of a frozen weight again. An adapter's narrow product travels instead."""
        cost = super().column_parallel(inputs, outputs, keeps_input)
        if not self.is_frozen:
            return cost
        whole, narrow = (self.column * width * others_share(self.tp) for width in (inputs, self.args.lora_r))
        if self.is_scattered:
            return (cost + Cost(forward=totals(tp=narrow))).plus_backward(tp=narrow - whole)
        return cost.plus_backward(tp=2 * narrow)

    def _layer(self, kind: LayerKind, zero_memory: str, choices: PartChoices, method: Method) -> Cost:
        """A shortcut's experts work while the later sublayers keep their activations, so those are counted first."""
        return sum((self._sublayer(each, zero_memory, choices, method) for each in reversed(kind.sublayers)), Cost())

    def _sublayer(self, kind: LayerKind, zero_memory: str, choices: PartChoices, method: Method) -> Cost:
        if (key := (kind, zero_memory, choices, method)) not in self._layers:
            self.choices, self.method = choices, method
            norm, dropout = self.norm(self.own_tokens, self.hidden), self.dropout()
            after = norm * self.config.our_view().norm_after_sublayers
            cost = self.part("attn_norm", norm) + self.part("self_attention", kind.mixer.cost(self, zero_memory))
            cost += self.part("attn_norm", after)
            cost += dropout + self.part("mlp_norm", norm) + self.part("feed_forward", kind.mlp.cost(self, zero_memory))
            self._layers[key] = cost + self.part("mlp_norm", after) + dropout
        return self._layers[key]

    def _zero_memory(self, place: int) -> str:
        level, count = self.features.moe_zero_memory, self.features.moe_zero_memory_num_layers
        return "level0" if level == "level1" and count is not None and place >= count else level

    def _recomputed(self, layers: Cost, choices: PartChoices, inputs: float) -> Cost:
        self.choices = choices
        return self.part("layer", layers.recomputed(inputs))

    def _run(self, run: list[_Slot], is_recomputed: bool) -> Cost:
        """One layer, or several that are recomputed as one."""
        cost = sum((self._layer(slot.kind, *slot[1:]) for slot in run if slot.kind), Cost())
        if is_recomputed:
            cost = self._recomputed(cost, run[0].choices, self.stream * any(slot.kind for slot in run))
        return cost.offloaded()

    def _block(self, layers: range, chunk: int, recomputes_all: bool, is_ahead: bool) -> tuple[Cost, float]:
        """Its cost, and what is on the device beside that."""
        config, chunks = self.config, self.config.stage_placement().chunks
        slots = [
            _Slot(
                self.model.layer_at(index),
                self._zero_memory(local * chunks + chunk),
                self._choices_at(layer_place(config, local, chunk, chunks)),
                self._method_at(index),
            )
            for local, index in enumerate(layers)
        ]
        is_uniform = (config.recompute_granularity, config.recompute_method) == ("full", "uniform")
        size = (len(slots) if recomputes_all else config.recompute_num_layers if is_uniform else 1) or 1
        cost, travelling, has_second_pass, last_peak = Cost(), 0.0, False, 0.0
        for run, repeats in itertools.groupby(slots[first : first + size] for first in range(0, len(slots), size)):
            each = self._run(run, recomputes_all or "layer" in run[0].choices.recomputed)
            cost += each * len(list(repeats))
            travelling = max(travelling, each.host)  # of the neighbouring layer, on its way out or back
            if has_second_pass := recomputes_all or run[0].choices.has_second_pass:
                last_peak = each.peak
        # What has been recomputed ahead waits while later layers run backward.
        return cost, travelling + last_peak * (is_ahead and not has_second_pass)

    def _embedding(self) -> Cost:
        table = self.args.padded_vocab_size / self.tp * self.hidden * self.item
        working = self.column * self.hidden + (0 if self.config.gradient_accumulation_fusion else table)
        if self.is_frozen:  # it has no backward pass
            forward = self.summed_over_tp().forward
            return Cost(0, self.column * self.hidden, forward)
        return Cost.of(4 * self.tokens * INDEX, working) + self.summed_over_tp() + self.dropout()

    def _loss(self, is_chunked: bool) -> Cost:
        """The output layer with its cross entropy."""
        words = self.args.padded_vocab_size / self.tp
        alive = words * (min(self.features.loss_chunk_size, self.tokens) if is_chunked else self.tokens)
        product = self.column_parallel(self.hidden, words)
        # The logits turn into their own gradient, so only that of the input is new in backward.
        working = product.peak - product.kept - self.column * words
        if self.item < FP32:
            working = max(working, min(alive, _LOSS_BLOCK) * FP32)
        if self.config.our_view().output_logit_softcapping:  # the slopes of one chunk, and two widened blocks
            chunk = min(alive, words * KEPT_CHUNK)
            working = max(working, chunk * self.item + 2 * min(chunk, _LOSS_BLOCK) * FP32 * (self.item < FP32))
        kept = product.kept + (0 if is_chunked else alive * self.item)
        cost = Cost(kept, product.kept + alive * self.item + working, product.forward, product.backward)
        if self.features.fuses_ops or self.is_frozen:  # the fused loss defers nothing
            cost = cost.plus_backward(deferred=-self.column * (self.hidden + words))
        return cost.plus_recompute(2 * self.tokens * self.hidden * words * is_chunked)

    def _head(self) -> Cost:
        config, norm = self.config, self.norm(self.own_tokens, self.hidden)
        is_chunked = self.features.loss_compute_mode == "chunk"
        if not config.mtp_num_layers:
            return norm + self._loss(is_chunked)
        join = norm * 2 + self.column_parallel(2 * self.hidden, self.hidden / self.tp)
        choices, method = self._choices_at(None), self._method_at(config.num_layers)
        depth = join + self._layer(self.model.mtp_layer, self._zero_memory(config.num_layers), choices, method) + norm
        if "layer" in choices.recomputed:
            depth = self._recomputed(depth, choices, self.stream)
        depth = self._embedding() + depth.offloaded()
        depth += self._loss(is_chunked or config.mtp_mem_efficient_logits)
        return norm + depth * config.mtp_num_layers + self._loss(is_chunked)

    def stage(self, layers: range, chunk: int, is_first: bool, is_last: bool, recomputes_all: bool = False) -> Cost:
        """One of a rank's chunks. The gradient of the residual stream is alive throughout its backward pass."""
        block, beside = self._block(layers, chunk, recomputes_all, recomputes_ahead(self.config) and not is_last)
        first = self._choices_at(layer_place(self.config, 0, chunk, self.config.stage_placement().chunks))
        first_part = "layer" if recomputes_all or "layer" in first.recomputed else "attn_norm"
        if not is_first and first_part in first.offloaded and block.host >= self.stream:  # the stage's input stays
            block = dataclasses.replace(Cost.of(self.stream) + block, host=block.host - self.stream)
        cost = (self._embedding() if is_first else Cost()) + block
        # The first layer sums no gradient of its input. Nor does any whose queries come from a latent.
        if is_first and self.is_frozen and not getattr(self.config, "q_lora_rank", None):
            cost = dataclasses.replace(cost, backward=cost.backward - self.summed_over_tp().forward)
        cost += self._head() if is_last else Cost()
        return dataclasses.replace(cost, peak=cost.peak + self.stream + beside)
