"""LongCat-Flash: shortcut layers with latent attention, and zero experts."""

from megatron_npu.core.models.architecture import LayerKind
from megatron_npu.training.hugging_face.families.deepseek import DEEPSEEK
from megatron_npu.training.hugging_face.families.family import Config
from megatron_npu.training.hugging_face.families.rules import AROUND_MTP_LAYER, MtpNames, Part

# transformers takes these for granted. Other readers need them in the config.
_ASSUMED = {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity"}
_ASSUMED |= {"attention_method": "MLA"}
_NUMBERED = ("input_layernorm", "post_attention_layernorm", "self_attn")


def _parts(layer: LayerKind) -> tuple[Part, ...]:
    first, second = ({name: f"{name}.{half}" for name in _NUMBERED} | {"mlp": f"mlps.{half}"} for half in (0, 1))
    later = {name: f"second.{name}" for name in ("input_layernorm", "pre_mlp_layernorm", "self_attention", "mlp")}
    parts = [Part(layer, theirs=first), Part(layer.mixer, theirs=first), Part(layer.mlp)]
    for dense in layer.mlp.later_mlps:
        parts += [
            Part(dense, {"mlp": "dense_mlp"}, first),
            *(Part(x, later, second) for x in (layer, layer.mixer, dense)),
        ]
    return tuple(parts)


def _describe(settings: Config) -> Config:
    factor = float(settings.get("moe_router_topk_scaling_factor") or 1)
    return {"head_dim": settings.get("qk_pos_emb_head_dim"), "routed_scaling_factor": factor} | _ASSUMED


LONGCAT_FLASH = DEEPSEEK.variant(
    "longcat_flash",
    "LongcatFlashForCausalLM",
    without=("num_hidden_layers", "intermediate_size", "num_experts_per_tok", "moe_intermediate_size"),
    settings={
        "num_layers": "num_layers",
        "ffn_hidden_size": "ffn_hidden_size",
        "expert_ffn_hidden_size": "moe_ffn_hidden_size",
        "moe_topk": "moe_router_topk",
        "zero_expert_num": "num_zero_experts",
        "q_lora_rank": "q_lora_rank",
    },
    fixed=dict.fromkeys(("moe_shortcut", "moe_router_pre_softmax", "moe_router_enable_expert_bias"), True)
    | dict.fromkeys(("enable_mla_scale_q_lora", "enable_mla_scale_kv_lora"), True),
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e7, "max_position_embeddings": 131072}
    | {"moe_topk": 12, "zero_expert_num": 256, "routed_scaling_factor": 6.0},
    # The last two are the sizes of hashed n-gram embeddings, which later LongCat models add.
    required=_ASSUMED
    | {"router_bias": False, "norm_topk_prob": False, "ngram_vocab_size_ratio": None, "oe_vocab_size_ratio": None},
    nullable=("zero_expert_num",),
    is_moe_layer=lambda config, layer: True,
    describe_more=_describe,
    parts=_parts,
    renames={"mlp.gate.weight": "mlp.router.classifier.weight", "mlp.gate": "mlp.router"},
    # The published MTP layer is a dense one with its own embedding, which we do not read. Ours is a shortcut layer, so
    # it gets a name that the published files lack.
    mtp=MtpNames(None, "model.mtp.layers.{depth}.", "model.mtp.layers.{depth}.shortcut_layer.", AROUND_MTP_LAYER, {}),
    dropped=("model.mtp.",),
)
