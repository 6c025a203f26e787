"""Checks the flags in a checkpoint of Megatron or MindSpeed-LLM. They are not typed, so the parser misses them."""

import argparse
from pathlib import Path

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import flag_of_name
from megatron_npu.training.flags.routing import routing_in_effect

# Old names of routing options. In training the user gives the new flags, but an evaluation has only the stored ones.
_OLD_ROUTING = ("routed_scaling_factor", "topk_group")


def flags_in_effect(run: argparse.Namespace, folder: Path) -> argparse.Namespace:
    """The flags as our run would store them. Refuses a model that would compute something else here."""
    values = vars(run)
    raise_config_problems(
        f"{folder} was trained with {flag_of_name(name)}, which is not supported, so its scores would be wrong; "
        "add --skip-train to a `pretrain` launch that gives today's routing flags"
        for name in _OLD_ROUTING
        if (values.get(name) or 1) != 1
    )
    width = values.get("moe_intermediate_size")  # MindSpeed-LLM's old spelling, which wins there
    return argparse.Namespace(**values | routing_in_effect(run) | ({"moe_ffn_hidden_size": width} if width else {}))
