"""Finds latent attention's matrices in rank files, which Megatron and MindSpeed-LLM split and name differently."""

import argparse
import re
from typing import NamedTuple

from torch import Tensor

from megatron_npu.errors import CheckpointError

_WEIGHT = re.compile(r"(.*\.self_attention\.)(\w+)\.weight")


class Part(NamedTuple):
    key: str
    shape: tuple[int, ...]  # of the whole tensor
    offset: tuple[int, ...]
    data: Tensor


class _Run(NamedTuple):
    """Consecutive rows of a stored matrix. They start at row `first` of our `module`, which has `total` rows."""

    module: str
    total: int
    first: int
    rows: int


def _runs(module: str, args: argparse.Namespace) -> list[_Run]:
    def size(name: str) -> int:
        return getattr(args, name, None) or 0

    def whole(name: str, rows: int) -> _Run:
        return _Run(name, rows, 0, rows)

    def per_head(name: str, width: int, first: int, rows: int) -> list[_Run]:
        return [_Run(name, heads * width, head * width + first, rows) for head in range(heads)]

    heads, q_rank, value = size("num_attention_heads"), size("q_lora_rank"), size("v_head_dim")
    plain, rotary = size("qk_head_dim"), size("qk_pos_emb_head_dim")
    query = whole("linear_q_down_proj", q_rank) if q_rank else whole("linear_q_proj", heads * (plain + rotary))
    latent = whole("linear_kv_down_proj", size("kv_lora_rank") + rotary)
    return {
        "linear_q_down_proj": [query],
        "linear_kv_down_proj": [latent],
        "linear_qkv": [query, latent],
        "linear_qk_nope": per_head("linear_q_up_proj", plain + rotary, 0, plain),
        "linear_qk_rope": per_head("linear_q_up_proj", plain + rotary, plain, rotary),
        "linear_kv_nope": per_head("linear_kv_up_proj", plain + value, 0, plain),
        "linear_v": per_head("linear_kv_up_proj", plain + value, plain, value),
    }.get(module, [])


def parts(name: str, tensor: Tensor, tensor_rank: int, args: argparse.Namespace) -> list[Part]:
    """Where a rank's tensor lies in our tensors. Empty if it needs no special rule. Its rows show if TP split it."""
    if not (match := _WEIGHT.fullmatch(name)):
        return []
    if match[2] == "k_layernorm":
        return [Part(f"{match[1]}kv_layernorm.weight", tuple(tensor.shape), (0,), tensor)]
    if not (runs := _runs(match[2], args)):
        return []
    rows, ranks = sum(run.rows for run in runs), getattr(args, "tensor_model_parallel_size", None) or 1
    if rows not in (len(tensor), len(tensor) * ranks):
        raise CheckpointError(
            f"'{name}' has {len(tensor)} rows on each of {ranks} TP ranks, but the stored flags of latent attention "
            f"make {rows}. Convert it to a Hugging Face folder with the tools that wrote it, and load that."
        )
    found, start = [], 0 if rows == len(tensor) else -tensor_rank * len(tensor)  # of each run, within `tensor`
    for run in runs:
        if (low := max(start, 0)) < (high := min(start + run.rows, len(tensor))):
            shape, offset = (run.total, tensor.shape[1]), (run.first + low - start, 0)
            found.append(Part(f"{match[1]}{run.module}.weight", shape, offset, tensor[low:high]))
        start += run.rows
    return found
