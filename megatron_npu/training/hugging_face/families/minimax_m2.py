from collections.abc import Iterator

from megatron_npu.core.models.mlps import MoE
from megatron_npu.training.hugging_face.families.family import Config
from megatron_npu.training.hugging_face.families.mixtral import MIXTRAL
from megatron_npu.training.hugging_face.families.rules import Rule


def _read(config: Config, options: Config) -> Iterator[str]:
    """Published configs count RoPE's channels, and transformers saves their share of a head."""
    head = options["kv_channels"]
    options["rotary_percent"] = share = options["rotary_percent"] or config.get("rotary_dim", head) / head
    if not 0 < share <= 1:
        yield f"has RoPE on {share * head:g} of a head's {head} channels; restore the original"


def _describe(settings: Config) -> Config:
    channels = int(settings.get("kv_channels", 0) * settings.get("rotary_percent", 1))
    return {"rotary_dim": channels}


MINIMAX_M2 = MIXTRAL.variant(
    "minimax_m2",
    "MiniMaxM2ForCausalLM",
    settings={"partial_rotary_factor": "rotary_percent"},
    fixed={"qk_layernorm": True, "qk_norm_over_all_heads": True}
    | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
    defaults={"rms_norm_eps": 1e-6, "rope_theta": 5e6, "max_position_embeddings": 196608, "head_dim": 128}
    | {"num_key_value_heads": 8, "num_experts_per_tok": 8},
    # Only the code that is published with the weights reads these.
    required={"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "qk_norm_type": "per_layer"}
    | {"shared_intermediate_size": 0},
    aliases={"num_experts": "num_local_experts"},
    nullable=("partial_rotary_factor",),
    windows=None,
    read_more=_read,
    describe_more=_describe,
    rules={MoE: (Rule("mlp.router.expert_bias", {"block_sparse_moe.e_score_correction_bias": "num_moe_experts"}),)},
    memory_spelling={"renames": {"block_sparse_moe": "mlp"}},
)
