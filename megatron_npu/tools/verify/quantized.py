"""A step of the toy in MXFP8 against one rank's. Weight gradients agree only within the quantisation's error."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from megatron_npu.core.ops.mxfp8 import BLOCK
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.compare import Finding, compare
from megatron_npu.tools.verify.record import Record

_WIDTH = 2 * BLOCK  # a whole block for each of two ranks
_HEAD_WIDTHS = ("qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim")


def quantized(toy: Launch, fp8: str) -> Launch:
    """One step of a toy that is wide enough for its layout to cut no block."""
    args = toy.parsed()
    sizes: dict[str, Any] = dict.fromkeys(_HEAD_WIDTHS if args.multi_latent_attention else ["kv_channels"], BLOCK)
    sizes |= {"hidden_size": _WIDTH, "ffn_hidden_size": _WIDTH}
    if args.num_moe_experts:
        shared = args.moe_shared_expert_intermediate_size and 2 * _WIDTH
        sizes |= {"moe_ffn_hidden_size": _WIDTH, "moe_shared_expert_intermediate_size": shared}
    if args.linear_attention_freq:  # each value head adds two rows to the projection
        sizes |= dict.fromkeys(("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"), BLOCK)
    if args.rope_scaling_type == "longrope":
        pairs = int(BLOCK * args.rotary_percent) // 2
        sizes |= {name: (getattr(args, name) * pairs)[:pairs] for name in ("long_factor", "short_factor")}
    most = {"num_layers_at_start_in_bf16": 1, "num_layers_at_end_in_bf16": 0 if args.noop_layers else 1}
    ends = {name: min(getattr(args, name), count) for name, count in most.items()}  # so that a layer stays quantised
    # Small weights keep a value that rounds the other way from spreading through the layers.
    return toy.changed(fp8=fp8, **sizes, **ends, train_iters=1, init_method_std=0.03)


def compare_quantized(records: Sequence[Record], serial: Record) -> Iterator[Finding]:
    for finding in compare(records, serial):
        if finding.kind in ("figure", "gradient"):
            yield dataclasses.replace(finding, kind=f"MXFP8 {finding.kind}")
