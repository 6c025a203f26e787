"""Finds our models' tensors in the `torch_dist` checkpoints of Megatron Core."""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from megatron_npu.core.dist_checkpointing.boxes import Index

# Upstream stores a norm under the linear layer after it, into which Transformer Engine fuses it.
_FUSED_NORMS = {
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
}
_STACKED = re.compile(r"((?:.*\.)?layers\.)(\D.*)")


class Source(NamedTuple):
    """A stored tensor. If `layer` holds an index, only that slice of its first axis."""

    key: str
    layer: Index = ()


def translate(stored_shapes: Mapping[str, Index]) -> Iterator[tuple[str, Source]]:
    """Our name for each stored tensor, or for each layer of a stacked one."""
    for key, shape in stored_shapes.items():
        name = key
        for fused, plain in _FUSED_NORMS.items():
            name = name.replace(fused, plain)
        if shape and (stacked := _STACKED.fullmatch(name)):
            for layer in range(shape[0]):
                yield f"{stacked[1]}{layer}.{stacked[2]}", Source(key, (layer,))
        else:
            yield name, Source(key)


def implied_zeros(names: Collection[str]) -> set[str]:
    """Megatron Core 0.12 gives a router no bias even if its experts have some, which is the same as a bias of 0."""
    return {f"{name.removesuffix('weight')}bias" for name in names if name.endswith(".router.weight")}.difference(names)


def is_extra_state(key: str) -> bool:
    """Upstream's linear layers each store an object that ours have no use for."""
    return "._extra_state" in key
