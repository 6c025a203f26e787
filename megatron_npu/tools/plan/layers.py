"""What a pipeline stage of a GPT model keeps, needs, computes and sends. Tests hold these formulas to real runs."""

import argparse
import dataclasses
import itertools

from megatron_npu.core.models.architecture import Architecture, LayerKind
from megatron_npu.core.models.cost import FP32, INDEX, Cost, OpCosts, others_share, totals
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.training.flags.stage import rows_per_sample

_LOSS_BLOCK = 2**26  # elements that the cross entropy widens at a time


class LayerCosts(OpCosts):
    def __init__(self, config: TransformerConfig, args: argparse.Namespace) -> None:
        has_rope = args.position_embedding_type == "rope"
        rows, is_packed = args.micro_batch_size * rows_per_sample(args), args.reset_attention_mask or args.neat_pack
        super().__init__(config, args.seq_length, rows, has_rope, is_packed)
        self.args, self.model = args, Architecture.of(config)
        self._layers: dict[tuple[LayerKind, str], Cost] = {}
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

    def _layer(self, kind: LayerKind, zero_memory: str) -> Cost:
        if (kind, zero_memory) not in self._layers:
            norm, dropout = self.norm(self.own_tokens, self.hidden), self.dropout()
            mixer, mlp = kind.mixer.cost(self, zero_memory), kind.mlp.cost(self, zero_memory)
            self._layers[kind, zero_memory] = norm + mixer + dropout + norm + mlp + dropout
        return self._layers[kind, zero_memory]

    def _zero_memory(self, place: int) -> str:
        level, count = self.features.moe_zero_memory, self.features.moe_zero_memory_num_layers
        return "level0" if level == "level1" and count is not None and place >= count else level

    def _layer_run(self, kinds: list[tuple[LayerKind, str] | None]) -> Cost:
        runs = ((kind, len(list(run))) for kind, run in itertools.groupby(kinds))
        return sum((self._layer(*kind) * count for kind, count in runs if kind), Cost())

    def _block(self, layers: range, chunk: int) -> Cost:
        config, chunks = self.config, self.config.virtual_pipeline_model_parallel_size or 1
        kinds = [
            (kind, self._zero_memory(local * chunks + chunk)) if (kind := self.model.layer_at(index)) else None
            for local, index in enumerate(layers)
        ]
        if config.recompute_granularity != "full":
            return self._layer_run(kinds)
        count = config.recompute_num_layers or 0
        size, end = (count, len(kinds)) if config.recompute_method == "uniform" else (1, min(count, len(kinds)))
        cost = Cost()
        for run, repeats in itertools.groupby(kinds[first : first + size] for first in range(0, end, size)):
            cost += self._layer_run(run).recomputed(self.stream * any(run)) * len(list(repeats))
        return cost + self._layer_run(kinds[end:])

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
        kept = product.kept + (0 if is_chunked else alive * self.item)
        cost = Cost(kept, product.kept + alive * self.item + working, product.forward, product.backward)
        if self.features.fuses_ops or self.is_frozen:  # the fused loss defers nothing
            cost = cost.plus_backward(deferred=-self.column * (self.hidden + words))
        return cost.plus_backward(flops=2 * self.tokens * self.hidden * words * is_chunked)

    def _head(self) -> Cost:
        config, norm = self.config, self.norm(self.own_tokens, self.hidden)
        is_chunked = self.features.loss_compute_mode == "chunk"
        if not config.mtp_num_layers:
            return norm + self._loss(is_chunked)
        join = norm * 2 + self.column_parallel(2 * self.hidden, self.hidden / self.tp)
        layer = self._layer(self.model.mtp_layer, self._zero_memory(config.num_layers))
        is_recomputed = (config.recompute_granularity, config.recompute_method) == ("full", "uniform")
        depth = self._embedding() + (join + layer + norm).recomputed(self.stream, is_recomputed)
        depth += self._loss(is_chunked or config.mtp_mem_efficient_logits)
        return norm + depth * config.mtp_num_layers + self._loss(is_chunked)

    def stage(self, layers: range, chunk: int, is_first: bool, is_last: bool) -> Cost:
        """One of a rank's chunks. The gradient of the residual stream is alive throughout its backward pass."""
        cost = (self._embedding() if is_first else Cost()) + self._block(layers, chunk)
        # The first layer sums no gradient of its input. Nor does any whose queries come from a latent.
        if is_first and self.is_frozen and not getattr(self.config, "q_lora_rank", None):
            cost = dataclasses.replace(cost, backward=cost.backward - self.summed_over_tp().forward)
        cost += self._head() if is_last else Cost()
        return Cost(cost.kept, cost.peak + self.stream, cost.forward, cost.backward)
