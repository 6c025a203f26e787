from megatron_npu.core.models.architecture import LayerKind
from megatron_npu.training.hugging_face.families.family import DECODER, Config
from megatron_npu.training.hugging_face.families.rules import layer_norms
from megatron_npu.training.hugging_face.families.windows import IN_EVEN_LAYERS

_CAPS = {"attn_logit_softcapping": "attn_logit_softcapping", "final_logit_softcapping": "output_logit_softcapping"}


def _describe(settings: Config) -> Config:
    return {"query_pre_attn_scalar": settings.get("query_pre_attn_scalar") or settings.get("kv_channels")}


GEMMA2 = DECODER.variant(
    "gemma2",
    "Gemma2ForCausalLM",
    without=("hidden_act",),  # published configs have that key too, but only `hidden_activation` is read
    settings={"query_pre_attn_scalar": "query_pre_attn_scalar", **_CAPS},
    fixed={"swiglu": False, "gelu_tanh": True, "norm_after_sublayers": True}
    | {"layernorm_zero_centered_gamma": True, "input_embeds_norm": True},
    defaults={"tie_word_embeddings": True, "max_position_embeddings": 8192, "head_dim": 256, "num_key_value_heads": 4}
    | {"query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    required={"hidden_activation": "gelu_pytorch_tanh", "attention_bias": False, "use_bidirectional_attention": False},
    nullable=tuple(_CAPS),
    windows=IN_EVEN_LAYERS,
    describe_more=_describe,
    rules={
        LayerKind: layer_norms(
            post_attn_norm="post_attention_layernorm",
            pre_mlp_layernorm="pre_feedforward_layernorm",
            post_mlp_layernorm="post_feedforward_layernorm",
        )
    },
)
