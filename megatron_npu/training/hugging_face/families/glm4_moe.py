"""GLM-4.5: DeepSeek-V3's experts and MTP, over grouped queries."""

from megatron_npu.training.hugging_face.families.deepseek import describe_experts, read_experts
from megatron_npu.training.hugging_face.families.family import DECODER
from megatron_npu.training.hugging_face.families.rules import MTP_AFTER_LAYERS, moe_rules

GLM4_MOE = DECODER.variant(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    other_names=("glm45", "glm45-moe", "glm45-air"),
    settings={
        "partial_rotary_factor": "rotary_percent",
        "attention_bias": "add_qkv_bias",
        "use_qk_norm": "qk_layernorm",
        "n_routed_experts": "num_moe_experts",
        "num_experts_per_tok": "moe_router_topk",
        "moe_intermediate_size": "moe_ffn_hidden_size",
        "routed_scaling_factor": "moe_router_topk_scaling_factor",
    },
    fixed={"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
    | {"moe_router_group_score_topk": 2, "moe_router_dtype": "fp32"},
    defaults={"rms_norm_eps": 1e-5, "max_position_embeddings": 131072, "num_key_value_heads": 8}
    | {"partial_rotary_factor": 0.5, "attention_bias": False, "use_qk_norm": False}
    | {"num_experts_per_tok": 8, "routed_scaling_factor": 1.0, "n_shared_experts": 1, "first_k_dense_replace": 1},
    required={"norm_topk_prob": True},
    aliases={"num_local_experts": "n_routed_experts"},
    moe_mlp=moe_rules(),
    is_moe_layer=lambda config, layer: layer >= config["first_k_dense_replace"],
    read_more=read_experts,
    describe_more=lambda settings: describe_experts(settings) | {"norm_topk_prob": True},
    mtp=MTP_AFTER_LAYERS,
)
