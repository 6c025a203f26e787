"""A fork that lives outside the tree: it adds flags, a layer with its own parameter, and a logged loss.

torchrun --nproc-per-node 2 examples/fork/pretrain_gated.py --spec gated_layer layer_spec --gate-init 0.5 FLAGS...
megatron-npu verify examples/fork/pretrain_gated.py --spec gated_layer layer_spec --gate-init 0.5 FLAGS...
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.enums import ModelType
from megatron_npu.training import get_args, gpt, pretrain


def add_flags(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("gated layers")
    group.add_argument("--gate-init", type=float, default=1.0, help="The value at which each layer's gates start.")
    group.add_argument("--hard-token-weight", type=float, default=0.0, help="Weight of the mean squared token loss.")
    return parser


def loss_func(loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Adds a term that weighs hard tokens more. Each key of the report becomes a field of the log line."""
    total, tokens, report = gpt.loss_func(loss_mask, losses)
    squares, _, squares_report = gpt.loss_func(loss_mask, torch.square(losses))
    report["hard token loss"] = squares_report["lm loss"]
    return total + get_args().hard_token_weight * squares, tokens, report


def forward_step(data_iterator: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    batch = gpt.get_batch(data_iterator)
    extras = {"labels": batch["labels"], "packed_seq_params": batch.get("packed_seq_params")}
    losses = model(batch["tokens"], batch["position_ids"], None, loss_mask=batch["loss_mask"], **extras)
    return losses, functools.partial(loss_func, batch["loss_mask"])


if __name__ == "__main__":
    pretrain(
        gpt.datasets_provider,
        gpt.model_provider,
        ModelType.encoder_or_decoder,
        forward_step,
        extra_args_provider=add_flags,
    )
