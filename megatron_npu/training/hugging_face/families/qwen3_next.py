from collections.abc import Iterator

from megatron_npu.core.models.delta_net import DeltaNet
from megatron_npu.training.hugging_face.families.family import Config
from megatron_npu.training.hugging_face.families.qwen3_moe import QWEN3_MOE
from megatron_npu.training.hugging_face.families.rules import Fused, MtpNames, Rule, layer_norms, linear

_LINEAR, _FULL = "linear_attention", "full_attention"
_SIZES = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
_SIZES |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
GROUPS, HEADS, QKV = "linear_num_key_heads", "linear_num_value_heads", Fused(("key_width", "key_width", "value_width"))

_PROJECTIONS = {
    "linear_attn.in_proj_qkvz": Fused((*QKV.sections, "value_width"), GROUPS),
    "linear_attn.in_proj_ba": Fused((HEADS, HEADS), GROUPS),
}
_DELTA_NET = (
    *linear("self_attention.in_proj", _PROJECTIONS, "hidden_size", groups=GROUPS),
    Rule("self_attention.conv1d.weight", {"linear_attn.conv1d.weight": QKV}, (1, "linear_conv_kernel_dim"), GROUPS),
    Rule("self_attention.A_log", {"linear_attn.A_log": HEADS}),
    Rule("self_attention.dt_bias", {"linear_attn.dt_bias": HEADS}),
    Rule("self_attention.out_norm.weight", {"linear_attn.norm.weight": "linear_value_head_dim"}),
    *linear("self_attention.out_proj", {"linear_attn.out_proj": "hidden_size"}, "value_width"),
)
_AROUND_MTP = (
    *layer_norms(enorm="pre_fc_norm_embedding", hnorm="pre_fc_norm_hidden", final_layernorm="norm"),
    *linear("eh_proj", {"fc": "hidden_size"}, "twice_hidden_size"),
)
MTP = MtpNames(None, "mtp.", "mtp.layers.{depth}.", _AROUND_MTP, copies={}, most=1)


def _read(config: Config, options: Config) -> Iterator[str]:
    count, interval = options["num_layers"], config["full_attention_interval"]
    types = config.get("layer_types") or [_LINEAR if (layer + 1) % interval else _FULL for layer in range(count)]
    if len(types) != count or not set(types) <= {_LINEAR, _FULL}:
        yield f"has layer_types that are not {count} of {_LINEAR} and {_FULL}; restore the original"
    options["linear_attention_freq"] = [int(kind == _LINEAR) for kind in types]
    if config.get("output_gate_type", "silu") not in ("silu", "swish"):
        yield f"has output_gate_type {config['output_gate_type']!r}, and only 'swish' is supported"
    if options.get("num_moe_experts", 1) in (0, None):  # a dense model
        options.update(num_moe_experts=None, moe_shared_expert_intermediate_size=None, shared_expert_gate=False)


def describe_layer_types(settings: Config) -> Config:
    return {"layer_types": [_LINEAR if isinstance(layer.mixer, DeltaNet) else _FULL for layer in settings["layers"]]}


QWEN3_NEXT = QWEN3_MOE.variant(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    settings={name: name for name in _SIZES}
    | {"partial_rotary_factor": "rotary_percent"}
    | {"shared_expert_intermediate_size": "moe_shared_expert_intermediate_size"},
    fixed={"layernorm_zero_centered_gamma": True, "attention_output_gate": True, "shared_expert_gate": True},
    defaults=_SIZES
    | {"head_dim": 256, "partial_rotary_factor": 0.25, "full_attention_interval": 4}
    | {"num_experts_per_tok": 10, "norm_topk_prob": True},
    required={"attn_output_gate": True, "mtp_use_dedicated_embeddings": False},
    nullable=("num_experts",),
    windows=None,
    read_more=_read,
    describe_more=lambda settings: QWEN3_MOE.describe_more(settings) | describe_layer_types(settings),
    rules={DeltaNet: _DELTA_NET},
    renames={"shared_experts": "shared_expert"},
    mtp=MTP,
)
