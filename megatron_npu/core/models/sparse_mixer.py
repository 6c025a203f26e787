"""Sparse attention as a kind of block: latent attention over the keys that an indexer chooses."""

import dataclasses
from types import SimpleNamespace

from megatron_npu.core.models.block_kind import BlockKind, from_options
from megatron_npu.core.models.cost import FP32, Cost, OpCosts, others_share
from megatron_npu.core.models.mixers import LatentAttention
from megatron_npu.core.ops.sparse_attention import strip_elements
from megatron_npu.core.transformer.sparse_attention import SparseSelfAttention
from megatron_npu.core.transformer.sparse_options import CHOOSES, SHARES, has_indexer
from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_config import TransformerConfig

_INT32 = 4  # bytes


@dataclasses.dataclass(frozen=True)
class SparseLatentAttention(LatentAttention):
    """DeepSeek's sparse attention (DSA)."""

    enable_dsa_indexer: bool
    index_topk: int
    index_n_heads: int
    index_head_dim: int
    apply_rope_no_in_complex: bool
    index_topk_pattern: str  # this layer's letter

    @property
    def has_indexer(self) -> bool:
        return self.index_topk_pattern == CHOOSES

    @property
    def index_width(self) -> int:
        return self.index_n_heads * self.index_head_dim

    def in_mtp(self) -> "SparseLatentAttention":
        return dataclasses.replace(self, index_topk_pattern=CHOOSES)

    def spec(self, config: TransformerConfig) -> ModuleSpec:
        return dataclasses.replace(super().spec(config), module=SparseSelfAttention)

    def _mean_keys(self, seq_length: int) -> float:
        count = min(self.index_topk, seq_length)
        return count - count**2 / max(2 * seq_length, 1)

    def _attention_products(self, seq_length: int) -> float:
        return self.num_attention_heads * (self.compressed_width + self.kv_lora_rank) * self._mean_keys(seq_length)

    def _scoring_products(self, seq_length: int) -> float:
        return self.index_width * seq_length / 2

    def _loss_products(self, seq_length: int) -> float:
        """The loss with its gradients: attention's scores again, and three products of the indexer's."""
        return (self.num_attention_heads * self.compressed_width + 3 * self.index_width) * self._mean_keys(seq_length)

    def products(self, seq_length: int) -> float:
        indexer = (self.q_lora_rank or 0) * self.index_width
        indexer += self.hidden_size * (self.index_head_dim + self.index_n_heads)
        once = (self._scoring_products(seq_length) + self._loss_products(seq_length)) / 3  # these have no backward pass
        return super().products(0) + self._attention_products(seq_length) + (indexer + once) * self.has_indexer

    def _gathered(self, ops: OpCosts, width: int) -> Cost:
        sent = ops.column * width
        return Cost.of(tp=sent * others_share(ops.tp) * ops.is_scattered, cp=sent * (ops.cp - 1))

    def _indexer_cost(self, ops: OpCosts, learns: bool) -> Cost:
        own, width = ops.own_tokens, self.index_head_dim
        cost = ops.matmul(own, self.q_lora_rank or 0, self.index_width, 0)
        cost += ops.matmul(own, ops.hidden, width + self.index_n_heads, own * (width * ops.item + 2 * FP32) * learns)
        flops = 2 * own * self._scoring_products(ops.seq_length)
        return cost + self._gathered(ops, width) + Cost.of(flops=flops).plus_backward(flops=-2 * flops)

    def _core_cost(self, ops: OpCosts, learns: bool) -> tuple[Cost, float]:
        """The cost of attending, and the bytes of its inputs other than the queries."""
        own, keys, heads = ops.own_tokens, ops.seq_length * ops.micro_batch_size, self.num_attention_heads / ops.tp
        inputs = keys * self.compressed_width * ops.item + own * self.index_topk * _INT32 * self.has_indexer
        inputs += (own * (self.index_width + self.index_n_heads) + keys * self.index_head_dim) * ops.item * learns
        queries, context = (ops.column * heads * width for width in (self.compressed_width, self.kv_lora_rank))
        working = queries + context + keys * self.compressed_width * FP32
        if not (ops.features.use_sparse_flash_attn and ops.features.use_fused_lightning_indexer_loss):
            chosen = min(self.index_topk, ops.seq_length) * max(self.compressed_width, self.num_attention_heads)
            working += 3 * FP32 * strip_elements(own, chosen)
        kept, loss = (
            inputs + queries + context + 2 * ops.tokens * heads * FP32,
            2 * own * self._loss_products(ops.seq_length),
        )
        core = Cost.of(
            kept, working, 2 * ops.tokens * self._attention_products(ops.seq_length) / ops.tp + loss * learns
        )
        return ops.part("core_attn", core.plus_backward(flops=-2 * loss * learns), inputs + queries), inputs

    def cost(self, ops: OpCosts, zero_memory: str) -> Cost:
        q_rank, rank, heads = self.q_lora_rank or 0, self.kv_lora_rank, self.num_attention_heads / ops.tp
        learns = self.has_indexer and not ops.is_frozen and bool(getattr(ops.config, "indexer_loss_coeff", 0))
        before = Cost.of(ops.normed("attn_norm") + ops.own_tokens * q_rank * ops.item)
        for width in (q_rank, rank):
            before += ops.matmul(ops.own_tokens, ops.hidden, width, 0)
            before += ops.norm(ops.own_tokens, width) if self.qk_layernorm else Cost()
        before += self._gathered(ops, self.compressed_width)
        before += self._indexer_cost(ops, learns) if self.has_indexer else Cost()

        sent = ops.column * heads * (self.compressed_width + rank) * others_share(ops.tp) * ops.is_scattered
        expanded, widths = self.expanded_width / ops.tp, [self.qk_head_dim + self.qk_pos_emb_head_dim]
        if getattr(ops.config, "mla_mm_split", False):
            widths = [self.qk_head_dim, self.qk_pos_emb_head_dim]
        absorb = sum((ops.column_parallel(q_rank, heads * width, keeps_input=False) for width in widths), Cost())
        absorb += ops.matmul(rank, rank, expanded, rank * (rank + expanded) * ops.item)  # of the identity matrix
        absorb += Cost.of(ops.column * heads * widths[0], flops=2 * ops.tokens * rank * expanded, tp=sent)
        core, inputs = self._core_cost(ops, learns)
        is_copied = ops.is_scattered or ops.micro_batch_size > 1 or not ops.keeps("core_attn")
        core += ops.part("attn_proj", Cost.of(ops.column * heads * rank * is_copied))
        middle = ops.part("mla_up_proj", ops.part("qkv_linear", absorb) + core, inputs)
        after = ops.part("attn_proj", ops.row_parallel(self.value_width / ops.tp))
        return ops.part("qkv_linear", before) + middle + after


def with_indexer(mixer: BlockKind, options: SimpleNamespace, number: int) -> BlockKind:
    if not (isinstance(mixer, LatentAttention) and options.enable_dsa_indexer):
        return mixer
    letter = CHOOSES if has_indexer(options, number) else SHARES
    return from_options(SparseLatentAttention, options, **vars(mixer), index_topk_pattern=letter)
