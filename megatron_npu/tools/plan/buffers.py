"""The device memory that HCCL's communicators hold, outside the allocator. One that is never used holds none."""

import argparse
import functools
from typing import Any

from megatron_npu.core.context_parallel.method import layers_with_own_method, method_in_training
from megatron_npu.core.runtime import hccl
from megatron_npu.core.runtime.groups import communicators_of
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.training.initialize import group_options, world_buffer

_BYTES_PER_MEGABYTE = hccl.BUFFERS_PER_COMMUNICATOR * 2**20
_communicators_of = functools.lru_cache(maxsize=8)(communicators_of)  # each stage asks


def _used_kinds(config: Any, sent: dict[str, int]) -> list[str]:
    has_experts = bool(sent["ep"] or sent["etp"])
    is_used = {
        **{kind: bool(sent[kind]) for kind in ("tp", "cp", "ep", "etp", "edp", "embedding")},
        "dp-cp": True,
        "etp-ep": has_experts,
        "tp-cp": bool(config.num_moe_experts and config.moe_aux_loss_coeff),
        "tp-dp-cp": config.moe_router_enable_expert_bias,
        **dict.fromkeys(("pp", "dp"), config.calculate_per_token_loss),
    }
    return [kind for kind, is_so in is_used.items() if is_so]


def buffer_bytes(
    config: Any, args: argparse.Namespace, layout: Topology, sent: dict[str, int], links: int
) -> dict[str, int]:
    """By communicator, for a rank that sends so many bytes by group, and is an end of so many links of the pipeline."""
    chosen = _communicators_of(layout, group_options(args))
    megabytes = {hccl.WORLD: world_buffer(args)} if layout.world_size > 1 else {}
    for communicator in (chosen[kind] for kind in _used_kinds(config, sent)):
        if len(communicator.members[0]) > 1:
            megabytes[communicator.name] = communicator.megabytes or hccl.default_buffer()
    methods = (method_in_training(config, layout.cp, layer) for layer in layers_with_own_method(config))
    if sent["cp"] and (pairs := max(method.peers for method in methods)):
        megabytes["ring"] = pairs * hccl.link_buffer()
    if links:
        megabytes[hccl.LINKS] = links * (
            hccl.buffer_sizes(args.hccl_group_buffer).get(hccl.LINKS) or hccl.link_buffer()
        )
    return {name: size * _BYTES_PER_MEGABYTE for name, size in megabytes.items()}
