import dataclasses
from typing import Any

from megatron_npu.core.ops.activations import QUICK_GELU_SLOPE
from megatron_npu.training.hugging_face.families.family import DECODER, Config
from megatron_npu.training.hugging_face.families.rules import Fused, Rule, linear
from megatron_npu.training.hugging_face.families.windows import IN_EVEN_LAYERS

_WIDTH, _HIDDEN = "moe_ffn_hidden_size", "hidden_size"
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


def _stacked(ours: str, theirs: str, rows: str | Fused, inputs: str) -> tuple[Rule, Rule]:
    ours, theirs = f"mlp.experts.experts.{ours}", f"mlp.experts.{theirs}"
    return (
        Rule(f"{ours}.weight", {theirs: rows}, (inputs,), is_stacked=True, is_transposed=True),
        Rule(f"{ours}.bias", {f"{theirs}_bias": rows}, is_stacked=True),
    )


def _describe(settings: dict[str, Any]) -> Config:
    """A config that says nothing of RoPE's scaling would get YaRN."""
    is_scaled = settings.get("rope_scaling_type") or settings.get("rotary_seq_len_interpolation_factor")
    return {} if is_scaled else {"rope_scaling": {"rope_type": "default"}}


GPT_OSS = DECODER.variant(
    "gpt_oss",
    "GptOssForCausalLM",
    without=("hidden_act",),  # transformers does not read it
    settings={
        "num_local_experts": "num_moe_experts",
        "num_experts_per_tok": "moe_router_topk",
        "swiglu_limit": "activation_func_clamp_value",
    },
    fixed={
        "swiglu": False,
        "quick_geglu": True,
        "glu_linear_offset": 1.0,
        "add_bias_linear": True,
        "softmax_type": "learnable",
    },
    defaults={
        "head_dim": 64,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
        "rope_scaling": _YARN,
        "max_position_embeddings": 131072,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "swiglu_limit": 7.0,
    },
    required={"attention_bias": True, "swiglu_alpha": QUICK_GELU_SLOPE},
    aliases={"num_experts": "num_local_experts"},
    windows=dataclasses.replace(IN_EVEN_LAYERS, default_width=128),
    moe_mlp=(
        *linear("mlp.router", {"mlp.router": "num_moe_experts"}, _HIDDEN, "add_bias_linear"),
        *_stacked("linear_fc1", "gate_up_proj", Fused((_WIDTH, _WIDTH), _WIDTH), _HIDDEN),  # gate and up alternate
        *_stacked("linear_fc2", "down_proj", _HIDDEN, _WIDTH),
    ),
    describe_more=_describe,
)
