"""The flags in a checkpoint of Megatron or MindSpeed-LLM, which no user types again and so no parser can refuse."""

import argparse
from pathlib import Path

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import flag_of_name
from megatron_npu.training.flags.routing import routing_in_effect

# Options that we lack, which change a model's function and none of its shapes. Each has its harmless value.
_LACKING = {
    **dict.fromkeys(("add_rmsnorm_offset", "qk_l2_norm", "input_embeds_norm", "use_glm_rope", "no_rope_freq")),
    **dict.fromkeys(("gelu_tanh", "openai_gelu", "quick_geglu", "glu_linear_offset", "swiglu_limit")),
    **dict.fromkeys(("activation_func_clamp_value", "attn_logit_softcapping", "output_logit_softcapping")),
    **dict.fromkeys(("scale_depth", "dim_model_base", "query_pre_attn_scalar", "interleave_sliding_window")),
    **dict.fromkeys(("embedding_multiplier_scale", "output_multiplier_scale", "scale_emb", "cla_share_factor"), 1),
    **dict.fromkeys(("routed_scaling_factor", "topk_group", "dynamic_factor"), 1),
    "softmax_type": "vanilla",
}


def flags_in_effect(run: argparse.Namespace, folder: Path) -> argparse.Namespace:
    """As a run of ours would have stored them. Refuses a model that would compute something else here."""
    values = vars(run)
    raise_config_problems(
        f"{folder} was trained with {flag_of_name(name)}, which is not supported, so its scores would be wrong; "
        "evaluate it with the program that trained it"
        for name, harmless in _LACKING.items()
        if values.get(name) and values[name] != harmless
    )
    width = values.get("moe_intermediate_size")  # MindSpeed-LLM's old spelling, which wins there
    return argparse.Namespace(**values | routing_in_effect(run) | ({"moe_ffn_hidden_size": width} if width else {}))
