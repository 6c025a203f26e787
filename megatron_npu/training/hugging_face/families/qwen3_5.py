"""The text model of Qwen3.5 is Qwen3-Next with other names. On text alone, its RoPE of three axes is the plain one."""

import dataclasses

from megatron_npu.core.models.delta_net import DeltaNet
from megatron_npu.training.hugging_face.families.qwen3_next import (
    GROUPS,
    HEADS,
    MTP,
    QKV,
    QWEN3_NEXT,
    describe_layer_types,
)
from megatron_npu.training.hugging_face.families.rules import STACKED_MOE_MLP, Fused, Size, linear

_PROJECTIONS: dict[str, Size | Fused] = {
    "linear_attn.in_proj_qkv": QKV,
    "linear_attn.in_proj_z": "value_width",
    "linear_attn.in_proj_b": HEADS,
    "linear_attn.in_proj_a": HEADS,
}
_MTP = dataclasses.replace(MTP, key="mtp_num_hidden_layers")
_BESIDE_VISION = {"renames": QWEN3_NEXT.renames | {"model": "model.language_model"}}
# The published files stack the experts of the decoder, and list those of the MTP layer.
_LISTED_IN_MTP = {"mtp": dataclasses.replace(_MTP, moe_mlp=QWEN3_NEXT.moe_mlp)}

_TEXT = QWEN3_NEXT.variant(
    "",
    "",
    without=("norm_topk_prob",),
    nullable=(),
    is_moe_layer=lambda config, layer: True,
    describe_more=describe_layer_types,
    rules={DeltaNet: linear("self_attention.in_proj", _PROJECTIONS, "hidden_size", groups=GROUPS)},
    mtp=_MTP,
    dropped=("model.visual.",),
)
QWEN3_5_MOE = _TEXT.variant(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    without=("intermediate_size",),
    defaults={"num_experts_per_tok": 8},
    wrappers=("qwen3_5_moe",),
    peft_spelling={"moe_mlp": STACKED_MOE_MLP},
    other_spellings=(_BESIDE_VISION, _LISTED_IN_MTP, _BESIDE_VISION | _LISTED_IN_MTP),
)
QWEN3_5 = _TEXT.variant(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    without=(
        *("num_experts", "num_experts_per_tok", "moe_intermediate_size"),
        *("shared_expert_intermediate_size", "shared_expert_gate"),
    ),
    moe_mlp=(),
    wrappers=("qwen3_5",),
    other_spellings=(_BESIDE_VISION,),
)
