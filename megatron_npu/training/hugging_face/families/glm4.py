from megatron_npu.core.models.architecture import LayerKind
from megatron_npu.core.models.mlps import DenseMLP
from megatron_npu.training.hugging_face.families.family import DECODER
from megatron_npu.training.hugging_face.families.rules import Fused, layer_norms, linear

_GATE_AND_UP = {"mlp.gate_up_proj": Fused(("ffn_hidden_size", "ffn_hidden_size"))}

# The first GLM-4-9B.
GLM = DECODER.variant(
    "glm",
    "GlmForCausalLM",
    settings={"attention_bias": "add_qkv_bias", "partial_rotary_factor": "rotary_percent"},
    fixed={"rotary_interleaved": True},
    defaults={"attention_bias": True, "partial_rotary_factor": 0.5, "head_dim": 128, "num_key_value_heads": 2}
    | {"rms_norm_eps": 1.5625e-07, "max_position_embeddings": 131072},
    describe_more=lambda settings: {"pad_token_id": None},  # the default lies outside a smaller vocabulary
    rules={DenseMLP: linear("mlp.linear_fc1", _GATE_AND_UP, "hidden_size")},
)
# GLM-4-0414 and GLM-Z1.
GLM4 = GLM.variant(
    "glm4",
    "Glm4ForCausalLM",
    fixed={"norm_after_sublayers": True},
    rules={LayerKind: layer_norms(post_attn_norm="post_self_attn_layernorm", post_mlp_layernorm="post_mlp_layernorm")},
)
