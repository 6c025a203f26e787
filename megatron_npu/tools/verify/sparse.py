"""Sparse attention in a toy: few enough keys that the choice matters, and shared choices that stay within a stage."""

import argparse
from collections.abc import Collection, Iterable
from typing import Any

from megatron_npu.core.transformer.sparse_options import CHOOSES, SHARES

_SIZES = {"index_topk": 7, "index_n_heads": 3, "index_head_dim": 8}


def sparse_options(args: argparse.Namespace, stages: Iterable[range], noops: Collection[int] | None) -> dict[str, Any]:
    """If the launch shares choices, each of the toy's `stages` has one indexer."""
    if not args.enable_dsa_indexer:
        return {}
    counts = (sum(index not in (noops or ()) for index in stage) for stage in stages)
    pattern = "".join(CHOOSES + SHARES * (count - 1) for count in counts if count)
    shares = args.index_topk_freq > 1 or SHARES in (args.index_topk_pattern or "")
    return _SIZES | {"index_topk_freq": None, "index_topk_pattern": pattern if shares else None}
