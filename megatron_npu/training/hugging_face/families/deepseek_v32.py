"""DeepSeek-V3.2: V3 with sparse attention."""

from collections.abc import Iterator

from megatron_npu.core.models.sparse_mixer import SparseLatentAttention
from megatron_npu.training.hugging_face.families.deepseek import (
    describe_mlp_types,
    is_listed_as_sparse,
    mlp_type_problems,
)
from megatron_npu.training.hugging_face.families.deepseek_v3 import DEEPSEEK_V3
from megatron_npu.training.hugging_face.families.family import Config
from megatron_npu.training.hugging_face.families.rules import Rule, linear, only_with

_OURS, _THEIRS = "self_attention.indexer", "self_attn.indexer"
_INDEXER = only_with(
    "has_indexer",
    *linear(f"{_OURS}.wq_b", {f"{_THEIRS}.wq_b": "index_width"}, "q_lora_rank"),
    *linear(f"{_OURS}.wk", {f"{_THEIRS}.wk": "index_head_dim"}, "hidden_size"),
    *(Rule(f"{_OURS}.k_norm.{kind}", {f"{_THEIRS}.k_norm.{kind}": "index_head_dim"}) for kind in ("weight", "bias")),
    *linear(f"{_OURS}.weights_proj", {f"{_THEIRS}.weights_proj": "index_n_heads"}, "hidden_size"),
)


def _read(config: Config, options: Config) -> Iterator[str]:
    yield from DEEPSEEK_V3.read_more(config, options)
    if config["q_lora_rank"] is None:
        yield "has no q_lora_rank, which the indexer needs; restore the original"
    yield from mlp_type_problems(config)


def _describe(settings: Config) -> Config:
    return DEEPSEEK_V3.describe_more(settings) | describe_mlp_types(settings) | {"rope_interleave": True}


DEEPSEEK_V32 = DEEPSEEK_V3.variant(
    "deepseek_v32",
    "DeepseekV32ForCausalLM",
    other_names=("deepseek32",),
    settings={key: key for key in ("index_topk", "index_n_heads", "index_head_dim")},
    fixed={"enable_dsa_indexer": True, "apply_rope_no_in_complex": False},
    defaults={"max_position_embeddings": 163840, "index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
    required={"rope_interleave": True, "indexer_rope_interleave": False},
    aliases={"num_experts": "n_routed_experts", "num_local_experts": "n_routed_experts"},
    is_moe_layer=is_listed_as_sparse,
    read_more=_read,
    describe_more=_describe,
    rules={SparseLatentAttention: _INDEXER},
)
