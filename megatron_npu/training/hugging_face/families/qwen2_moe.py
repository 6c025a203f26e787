from megatron_npu.training.hugging_face.families.qwen3_moe import QWEN3_MOE
from megatron_npu.training.hugging_face.families.windows import Windows

QWEN2_MOE = QWEN3_MOE.variant(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    without=("qk_layernorm", "attention_bias"),
    settings={"shared_expert_intermediate_size": "moe_shared_expert_intermediate_size", "qkv_bias": "add_qkv_bias"},
    fixed={"shared_expert_gate": True},
    defaults={"num_experts_per_tok": 4, "qkv_bias": True},
    windows=Windows(
        in_layer=lambda config, layer: layer % 2 == 0 and layer < config.get("max_window_layers", 28), has_switch=True
    ),
    renames={"shared_experts": "shared_expert"},
)
