"""DeepSeek's sparse attention: latent attention in which each query sees only the keys that an indexer has chosen.

Keys and values are never expanded. Their up-projection moves onto the queries and the output, so that all heads attend
to the latent itself. That is narrow enough for every rank to gather it for the whole sequence.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from megatron_npu.core.context_parallel.ulysses import AllToAll, in_order
from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.ops.sparse_attention import Attending, Index
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.runtime import collectives
from megatron_npu.core.tensor_parallel import mappings
from megatron_npu.core.transformer.auxiliary_loss import MoEAuxLossAutoScaler
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.indexer import Indexer
from megatron_npu.core.transformer.multi_latent_attention import MLASelfAttention, MLASelfAttentionSubmodules
from megatron_npu.core.transformer.sparse_options import choosers
from megatron_npu.core.transformer.transformer_config import MLATransformerConfig
from megatron_npu.core.transformer.visible_keys import VisibleKeys, visible_keys
from megatron_npu.errors import ConfigError


class SparseSelfAttention(MLASelfAttention):
    """Always causal. It has no `core_attention`, so the spec need not name one."""

    is_sparse = True

    def __init__(
        self,
        config: MLATransformerConfig,
        submodules: MLASelfAttentionSubmodules,
        layer_number: int,
        attn_mask_type: AttnMaskType = AttnMaskType.causal,
        cp_comm_type: str | None = None,
    ) -> None:
        super().__init__(config, submodules, layer_number, AttnMaskType.causal, cp_comm_type)
        self.kernels, own, layers = config.kernels(), layer_number - 1, choosers(config)
        self.chooser, self.chooses = layers[own], layers[own] == own
        self.shares_choice = list(layers.values()).count(self.chooser) > 1
        # The TP ranks that each attend for a share of the sequence, with all heads.
        self.sequence_group = self.tensor_group if config.sequence_parallel else collectives.ALONE
        # A stored model has an indexer in each MTP layer, also in one that does not use it.
        is_trained = self.chooses and bool(config.indexer_loss_coeff)
        self.indexer = Indexer(config, is_trained) if self.chooses or own >= config.num_layers else None

    def _build_core(self, spec: Any, **options: Any) -> None:
        return None

    def _whole_sequence(self, x: Tensor) -> Tensor:
        """Gathers the positions of all CP ranks, in order."""
        if (group := self.context_group).size == 1:
            return x
        return in_order(mappings.gather_from_sequence_parallel_region(x, group=group), group.size)

    def _index(self, hidden_states: Tensor, for_query: Tensor, cos: Tensor, sin: Tensor, scale: float) -> Index:
        """This rank's queries, and the keys of the whole sequence."""
        assert self.indexer is not None
        group = self.sequence_group
        cos, sin = (table.chunk(group.size)[group.rank] for table in (cos, sin))
        rotate = functools.partial(self._rotate, cos, sin, scale, is_interleaved=self.config.apply_rope_no_in_complex)
        query, key, weights = self.indexer(hidden_states, for_query, rotate)
        key = mappings.gather_from_sequence_parallel_region(key, group=group)
        return Index(query, self._whole_sequence(key), weights)

    def _choice(self, index: Index | None, visible: VisibleKeys, key_choices: dict[int, Tensor] | None) -> Tensor:
        """A shared choice stays with its micro-batch, so a recomputed layer finds it there too."""
        if key_choices is not None and self.chooser in key_choices:
            return key_choices[self.chooser]
        if index is None:
            raise ConfigError(
                f"layer {self.layer_number - 1} reuses the keys that layer {self.chooser} chooses; run them in one "
                "TransformerBlock, or pass both the same dict as key_choices"
            )
        choice = self.kernels.key_choice(*index, visible.segments, self.config.index_topk)
        if key_choices is not None and self.shares_choice:
            key_choices[self.chooser] = choice
        return choice

    def _up_projections(self, like: Tensor) -> Sequence[Tensor]:
        """The up-projection matrices of the keys and of the values, each [latent, local heads, its width].

        They come from applying the layer to an identity matrix, so they include its adapter and its quantisation.
        """
        width, group = self.config.kv_lora_rank, self.sequence_group
        share = -(-width // group.size)
        rows = torch.arange(group.rank * share, (group.rank + 1) * share, dtype=torch.int32, device=like.device)
        identity = rows[:, None, None] == torch.arange(width, dtype=torch.int32, device=like.device)
        parts = self._project_up("linear_kv_up_proj", identity.to(like.dtype), self.key_value_widths)
        return [part[:width, 0] for part in parts]

    def _exchanged(self, x: Tensor, pattern: str, back: str, what: str) -> Tensor:
        if (group := self.sequence_group).size == 1:
            return x
        blocks = rearrange(x, pattern, rank=group.size).contiguous()
        return rearrange(AllToAll.apply(blocks, group, f"the {what} of attention layer {self.layer_number}"), back)

    def _with_loss(self, context: Tensor, loss: Tensor, tokens: int, loss_count: float | None) -> Tensor:
        """`loss` sums over this rank's part of the micro-batch's `tokens`. It is weighted as the router's are."""
        assert self.indexer is not None
        part, ranks = loss / max(tokens, 1), self.context_group.size
        self.indexer.note_loss(part, ranks * self.sequence_group.size)
        weight: float = ranks  # gradients are averaged over CP, where these parts must add up
        if self.config.calculate_per_token_loss:
            weight = tokens if loss_count is None else loss_count
        return MoEAuxLossAutoScaler.apply(context, part * (self.config.indexer_loss_coeff * weight))

    def _attend_to_choice(
        self, visible: VisibleKeys, loss_count: float | None, query: Tensor, key: Tensor, choice: Tensor, *index: Tensor
    ) -> Tensor:
        """Attends to the chosen keys. If the indexer's outputs are given as `index`, it also adds their loss."""
        attending = Attending(query, key, choice, visible.segments, self.config.kv_lora_rank, self.softmax_scale)
        context, statistics = self.kernels.sparse_attention(attending)
        if not (index and torch.is_grad_enabled()):  # recompute's first pass has no grad, so each is counted once
            return context
        if (group := self.tensor_group).size > self.sequence_group.size:  # the loss needs the other ranks' heads
            query, statistics = (
                collectives.all_gather(x.movedim(axis, 0), group, "the heads of the indexer's loss")
                .wait()
                .movedim(0, axis)
                for x, axis in ((query, 1), (statistics, 2))
            )
        loss = self.kernels.indexer_loss(Index(*index), dataclasses.replace(attending, query=query), statistics)
        return self._with_loss(context, loss, visible.all_queries, loss_count)

    def _absorb_and_attend(
        self,
        rotate: Callable[[Tensor], Tensor],
        visible: VisibleKeys,
        loss_count: float | None,
        for_query: Tensor,
        *others: Tensor,
    ) -> Tensor:
        def absorbed_queries() -> tuple[Tensor, Tensor]:
            query, rotary_query = self._project_up("linear_q_up_proj", for_query, self.query_widths)
            for_keys, for_values = self._up_projections(for_query)
            query = torch.cat([torch.einsum("sbhd,chd->sbhc", query, for_keys), rotate(rotary_query)], -1)
            query = self._exchanged(
                query, "(rank s) b h c -> rank s b h c", "rank s b h c -> s b (rank h) c", "queries"
            )
            return visible.queries(query), for_values

        query, for_values = self.part_policy.run("qkv_linear", absorbed_queries)
        attend = functools.partial(self._attend_to_choice, visible, loss_count)
        context = visible.put_back(self.part_policy.run("core_attn", attend, query, *others))
        context = self._exchanged(context, "s b (rank h) c -> rank s b h c", "rank s b h c -> (rank s) b h c", "output")
        return self.part_policy.run("attn_proj", torch.einsum, "sbhc,chd->sbhd", context, for_values).flatten(2)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        *,
        inference_context: InferenceParams | None = None,
        rotary_pos_emb: Tensor | None = None,
        rotary_scale: float = 1.0,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        key_choices: dict[int, Tensor] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """`key_choices` is one dict for all layers of a forward pass. It holds the choices that layers share."""
        if attention_bias is not None:
            raise ConfigError("attention_bias is not supported; pass an attention_mask")
        run, index = self.part_policy.run, None
        for_query, latent, rotary_key = run("qkv_linear", self._latents, hidden_states)
        tables = self._tables(rotary_pos_emb, rotary_scale, rotary_key, inference_context)
        rotate = functools.partial(self._rotate, *tables)
        key = self._whole_sequence(torch.cat([self._for_local_heads(latent), rotate(rotary_key).squeeze(2)], -1))
        if self.chooses:
            index = run("qkv_linear", self._index, hidden_states, for_query, *tables)
        queries, index_key = len(key), index.key if index else key[..., :0]
        if inference_context is not None:
            key, index_key = inference_context.extend(self.cache_number, key, index_key)
        hiding = packed_seq_params, attention_mask, self.config.features.fix_sub_seq_length
        visible = visible_keys(key, queries, self.sequence_group, self.context_group, *hiding)
        if index is not None:
            index = Index(visible.queries(index.query), visible.keys(index_key), visible.queries(index.weights))
        choice = self._choice(index, visible, key_choices)
        learns = self.training and self.config.indexer_loss_coeff and any(x.requires_grad for x in index or ())
        loss_count = packed_seq_params.loss_count if packed_seq_params else None
        attend = functools.partial(self._absorb_and_attend, rotate, visible, loss_count)
        context = run("mla_up_proj", attend, for_query, visible.keys(key), choice, *(index if index and learns else ()))
        return run("attn_proj", self.linear_proj, context)
