from megatron_npu.training.hugging_face.families.family import DECODER, Config
from megatron_npu.training.hugging_face.families.rules import moe_rules
from megatron_npu.training.hugging_face.families.windows import Windows


def _is_sparse(config: Config, layer: int) -> bool:
    is_listed = layer in (config.get("mlp_only_layers") or ())
    return not is_listed and (layer + 1) % config.get("decoder_sparse_step", 1) == 0


def _describe_dense_layers(settings: Config) -> Config:
    dense = [layer for layer, is_moe in enumerate(settings.get("moe_layer_freq", ())) if not is_moe]
    return {"decoder_sparse_step": 1, "mlp_only_layers": dense}


QWEN3_MOE = DECODER.variant(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    settings={
        "num_experts": "num_moe_experts",
        "num_experts_per_tok": "moe_router_topk",
        "moe_intermediate_size": "moe_ffn_hidden_size",
    },
    opposites={"norm_topk_prob": "moe_router_pre_softmax"},
    fixed={"qk_layernorm": True},
    defaults={"num_experts_per_tok": 8, "norm_topk_prob": False},
    required={"attention_bias": False},
    aliases={"num_local_experts": "num_experts"},
    moe_mlp=moe_rules(),
    is_moe_layer=_is_sparse,
    windows=Windows(reads_types=False, writes_types=False, has_switch=True),
    describe_more=_describe_dense_layers,
)
