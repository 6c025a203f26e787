"""What each part of a GPT model keeps, needs, computes and sends. Tests hold these formulas to real runs."""

import argparse
import functools
import itertools
from typing import Any

import numpy as np

from megatron_npu.core.transformer.moe.overlap_groups import default_group_count, group_cuts
from megatron_npu.tools.plan.cost import Cost, others_share

_FP32, _INDEX = 4, 8
_LOSS_BLOCK = 2**26  # elements that the cross entropy widens at a time


class LayerCosts:
    """Sizes are in bytes. Every expert gets an equal share of the tokens."""

    def __init__(self, config: Any, args: argparse.Namespace) -> None:
        self.config, self.features, self.args = config, config.features, args
        self.tp, self.cp = config.tensor_model_parallel_size, config.context_parallel_size
        self.item, self.hidden = config.params_dtype.itemsize, config.hidden_size
        self.tokens = args.seq_length * args.micro_batch_size // self.cp
        self.is_scattered = config.sequence_parallel and self.tp > 1
        self.own_tokens = self.tokens // self.tp if self.is_scattered else self.tokens
        self.column = self.tokens * self.item  # one channel of every token
        self.stream = self.own_tokens * self.hidden * self.item  # what passes from layer to layer
        self.halves = 2 if config.gated_linear_unit else 1
        self._layers: dict[tuple[bool, str], Cost] = {}

    def _norm(self, rows: float, width: float, kept_input: float | None = None) -> Cost:
        elements = rows * width
        kept = elements * self.item if kept_input is None else kept_input
        if not self.features.fuses_ops and self.config.normalization == "RMSNorm":
            kept = elements * _FP32 + (kept if self.item == _FP32 else elements * _FP32)
        return Cost.of(kept + rows * _FP32, elements * (self.item + _FP32 * (1 if self.item == _FP32 else 3)))

    def _matmul(self, tokens: float, inputs: float, outputs: float, kept: float, extra: float = 0) -> Cost:
        in_place = self.config.gradient_accumulation_fusion and self.item == _FP32
        working = (tokens * (inputs + outputs) + (0 if in_place else inputs * outputs)) * self.item
        return Cost.of(kept, working + extra, 2 * tokens * inputs * outputs)

    def _column_parallel(self, inputs: float, outputs: float, keeps_input: bool = True) -> Cost:
        """`outputs` is this rank's share. Under sequence parallelism the input is gathered again in backward."""
        whole, own = self.column * inputs, self.own_tokens * inputs * self.item
        sent = whole * others_share(self.tp)
        product = self._matmul(self.tokens, inputs, outputs, own * keeps_input, (whole + own) * self.is_scattered)
        if self.is_scattered:
            return (Cost.of(tp=sent) + product).plus_backward(tp=sent)
        return product.plus_backward(tp=2 * sent)

    def _summed_over_tp(self) -> Cost:
        sent = self.column * self.hidden * others_share(self.tp)
        return Cost.of(tp=sent) if self.is_scattered else Cost.of(tp=2 * sent).plus_backward(tp=-2 * sent)

    def _row_parallel(self, inputs: float, keeps_input: bool = True) -> Cost:
        product = self._matmul(self.tokens, inputs, self.hidden, self.column * inputs * keeps_input)
        return product + self._summed_over_tp()

    def _dropout(self) -> Cost:
        return Cost.of(self.stream if self.config.hidden_dropout else 0)

    def _core_attention(self, query: float, key: float, value: float, output: float, kept_inputs: float) -> Cost:
        """The widths are those of all this rank's heads. `kept_inputs` is what only attention holds alive."""
        config, length = self.config, self.args.seq_length
        heads, inputs = config.num_attention_heads / self.tp, self.column * (query + key + value)
        sent = (inputs + self.column * output) * others_share(self.cp)
        # Trading heads for positions, and cutting out documents, each copy the inputs and the output.
        is_copied = self.cp > 1 or (self.args.reset_attention_mask and self.args.micro_batch_size > 1)
        kept = (inputs if is_copied else kept_inputs) + self.tokens * heads * _FP32
        kept += self.column * output * (self.cp > 1 or self.args.reset_attention_mask)
        if self.item < _FP32 and not self.features.use_flash_attn:  # torch's own attention may work on fp32 copies
            kept = (inputs + self.column * output) * _FP32 / self.item
        working = inputs * (3 if self.cp > 1 else 1) + self.column * output * 2
        if (config.attention_dropout or query != output) and not self.features.use_flash_attn:  # scores are written out
            working += (5 if config.attention_dropout else 3) * self.tokens * heads * length * _FP32
        core = Cost.of(kept, working, self.tokens * length * (query + output), cp=sent)
        return core.recomputed(kept_inputs, config.recomputes("core_attn"))

    def _grouped_attention(self) -> Cost:
        config, has_rope = self.config, self.args.position_embedding_type == "rope"
        heads, groups = config.num_attention_heads / self.tp, config.num_query_groups / self.tp
        query, key = heads * config.kv_channels, groups * config.kv_channels
        mixed, copied_query = self.column * (query + 2 * key), self.column * query * (1 < groups < heads)
        cost = self._column_parallel(self.hidden, query + 2 * key)
        if config.qk_layernorm:
            cost += self._norm(self.tokens * heads, config.kv_channels, mixed + copied_query)
            cost += self._norm(self.tokens * groups, config.kv_channels, 0)
        kept = self.column * (query + key) if has_rope or config.qk_layernorm else copied_query
        kept += 0 if config.qk_layernorm else mixed  # the values are a view of it
        return cost + self._core_attention(query, key, key, query, kept) + self._row_parallel(query)

    def _latent_attention(self) -> Cost:
        config, heads = self.config, self.config.num_attention_heads / self.tp
        query, value = heads * (config.qk_head_dim + config.qk_pos_emb_head_dim), heads * config.v_head_dim
        expanded = heads * config.qk_head_dim + value

        def through_latent(rank: int, outputs: float) -> Cost:
            down = self._matmul(self.own_tokens, self.hidden, rank, 0)
            norm = self._norm(self.own_tokens, rank) if config.qk_layernorm else Cost()
            return down + norm + self._column_parallel(rank, outputs)

        cost = Cost.of(self.stream)
        if config.q_lora_rank:
            cost += through_latent(config.q_lora_rank, query)
        else:
            cost += self._column_parallel(self.hidden, query, keeps_input=False)
        cost += through_latent(config.kv_lora_rank, expanded)
        core = self._core_attention(query, query, value, value, self.column * (2 * query + value))
        return cost + core.recomputed(0, config.recomputes("mla_up_proj")) + self._row_parallel(value)

    def _activation(self, rows: float, width: float) -> Cost:
        size = rows * width * self.item
        is_plain_gate = self.halves == 2 and not self.features.fuses_ops
        return Cost.of(size * (self.halves + is_plain_gate), size * (2 * self.halves))

    def _mlp(self, width: float, keeps_input: bool = True) -> Cost:
        width /= self.tp
        expand = self._column_parallel(self.hidden, self.halves * width, keeps_input)
        contract = self._row_parallel(width, keeps_input=not self.features.recompute_activation_function)
        return expand + self._activation(self.tokens, width) + contract

    def _router(self) -> Cost:
        config = self.config
        scores, wide = self.own_tokens * config.num_moe_experts * _FP32, config.moe_router_dtype and self.item < _FP32
        kept = self.stream * _FP32 / self.item if wide else self.stream
        kept += scores * (2 + bool(config.moe_z_loss_coeff))
        return Cost.of(kept, 2 * scores + self.stream, 2 * self.own_tokens * self.hidden * config.num_moe_experts)

    def _routed_experts(self, zero_memory: str) -> Cost:
        config, features = self.config, self.features
        owners, shards = config.expert_model_parallel_size, config.expert_tensor_parallel_size
        if features.moe_tp_extend_ep:
            owners, shards = owners * shards, 1
        factor = config.moe_expert_capacity_factor or 1
        sent_rows = self.own_tokens * config.moe_router_topk
        sent_rows *= factor if config.moe_pad_expert_input_to_capacity else min(factor, 1)
        rows, width = sent_rows * shards, config.moe_ffn_hidden_size / shards
        message, wide, inner = (n * self.item for n in (sent_rows * self.hidden, rows * self.hidden, rows * width))
        local_experts = max(config.num_moe_experts // owners, 1)
        matrices = local_experts * self.hidden * width * (self.halves + 1) * self.item
        flops = 2 * rows * self.hidden * width * (self.halves + 1)

        kept = 6 * sent_rows * _INDEX + wide * (zero_memory == "disable")
        kept += self.halves * inner * (zero_memory != "level1")
        working = 2 * wide + (self.halves + 1) * inner
        if features.moe_alltoall_overlap_comm:
            groups = features.moe_overlap_groups or default_group_count(int(message) // owners)
            working += self.halves * inner * (zero_memory == "level1")
            working *= float(np.diff(group_cuts(local_experts, groups)).max()) / local_experts  # the largest group's
            working += (wide + message) * (1 if zero_memory == "disable" else 1.5)
        if not config.moe_grouped_gemm:
            kept += inner * (not (features.recompute_activation_function or config.recomputes("moe_act")))
            working = 2 * wide
        elif not features.gemm_gradient_accumulation_fusion:
            working += matrices
        if config.moe_token_dispatcher_type == "allgather":
            working += self.stream * owners * shards
            return Cost.of(kept, working, flops, ep=2 * self.stream * (owners * shards - 1))
        trip = {"ep": message * others_share(owners), "etp": message * (shards - 1)}
        cost = Cost.of(kept, working, flops, **{group: 2 * size for group, size in trip.items()})
        if zero_memory == "disable":
            return cost
        return cost.plus_backward(flops=flops * self.halves / (self.halves + 1) * (zero_memory == "level1"), **trip)

    def _moe(self, zero_memory: str) -> Cost:
        config, cost = self.config, self._router() + self._routed_experts(zero_memory)
        if width := config.moe_shared_expert_intermediate_size:
            is_router_wide = bool(config.moe_router_dtype) and self.item < _FP32
            cost += self._mlp(width, keeps_input=is_router_wide).recomputed(0, zero_memory == "level1")
        return cost.recomputed(self.stream, config.recomputes("moe"))

    @functools.cached_property
    def _attention(self) -> Cost:
        core = self._latent_attention() if self.config.multi_latent_attention else self._grouped_attention()
        return self._norm(self.own_tokens, self.hidden) + core + self._dropout()

    def _layer(self, is_moe: bool, zero_memory: str) -> Cost:
        if (is_moe, zero_memory) not in self._layers:
            config = self.config
            if is_moe:
                mlp = self._moe(zero_memory)
            else:
                mlp = self._mlp(config.ffn_hidden_size).recomputed(self.stream, config.recomputes("mlp"))
            norm = self._norm(self.own_tokens, self.hidden)
            self._layers[is_moe, zero_memory] = self._attention + norm + mlp + self._dropout()
        return self._layers[is_moe, zero_memory]

    def _zero_memory(self, place: int) -> str:
        level, count = self.features.moe_zero_memory, self.features.moe_zero_memory_num_layers
        return "level0" if level == "level1" and count is not None and place >= count else level

    def _layer_run(self, kinds: list[tuple[bool, str] | None]) -> Cost:
        runs = ((kind, len(list(run))) for kind, run in itertools.groupby(kinds))
        return sum((self._layer(*kind) * count for kind, count in runs if kind), Cost())

    def _block(self, layers: range, chunk: int) -> Cost:
        config, chunks = self.config, self.config.virtual_pipeline_model_parallel_size or 1
        kinds = [
            None if config.is_noop(index) else (config.is_moe_layer(index), self._zero_memory(local * chunks + chunk))
            for local, index in enumerate(layers)
        ]
        if config.recompute_granularity != "full":
            return self._layer_run(kinds)
        count = config.recompute_num_layers
        size, end = (count, len(kinds)) if config.recompute_method == "uniform" else (1, min(count, len(kinds)))
        cost = Cost()
        for run, repeats in itertools.groupby(kinds[first : first + size] for first in range(0, end, size)):
            cost += self._layer_run(run).recomputed(self.stream * any(run)) * len(list(repeats))
        return cost + self._layer_run(kinds[end:])

    def _embedding(self) -> Cost:
        table = self.args.padded_vocab_size / self.tp * self.hidden * self.item
        working = self.column * self.hidden + (0 if self.config.gradient_accumulation_fusion else table)
        return Cost.of(4 * self.tokens * _INDEX, working) + self._summed_over_tp() + self._dropout()

    def _loss(self, is_chunked: bool) -> Cost:
        """The output layer with its cross entropy."""
        words = self.args.padded_vocab_size / self.tp
        alive = words * (min(self.features.loss_chunk_size, self.tokens) if is_chunked else self.tokens)
        product = self._column_parallel(self.hidden, words)
        # The logits turn into their own gradient, so only that of the input is new in backward.
        working = product.peak - product.kept - self.column * words
        if self.item < _FP32:
            working = max(working, min(alive, _LOSS_BLOCK) * _FP32)
        kept = product.kept + (0 if is_chunked else alive * self.item)
        cost = Cost(kept, product.kept + alive * self.item + working, product.forward, product.backward)
        return cost.plus_backward(flops=2 * self.tokens * self.hidden * words * is_chunked)

    def _head(self) -> Cost:
        config, norm = self.config, self._norm(self.own_tokens, self.hidden)
        is_chunked = self.features.loss_compute_mode == "chunk"
        if not config.mtp_num_layers:
            return norm + self._loss(is_chunked)
        join = norm * 2 + self._column_parallel(2 * self.hidden, self.hidden / self.tp)
        layer = self._layer(config.is_moe_layer(config.num_layers), self._zero_memory(config.num_layers))
        is_recomputed = (config.recompute_granularity, config.recompute_method) == ("full", "uniform")
        depth = self._embedding() + (join + layer + norm).recomputed(self.stream, is_recomputed)
        depth += self._loss(is_chunked or config.mtp_mem_efficient_logits)
        return norm + depth * config.mtp_num_layers + self._loss(is_chunked)

    def stage(self, layers: range, chunk: int, is_first: bool, is_last: bool) -> Cost:
        """One of a rank's chunks. The gradient of the residual stream is alive throughout its backward pass."""
        cost = (self._embedding() if is_first else Cost()) + self._block(layers, chunk)
        cost += self._head() if is_last else Cost()
        return Cost(cost.kept, cost.peak + self.stream, cost.forward, cost.backward)
