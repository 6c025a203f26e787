"""Runs the micro-batches of one step."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from megatron_npu.core import device, parallel_state
from megatron_npu.core.transformer.moe.losses import router_losses_scaled_by
from megatron_npu.core.utils import get_model_config
from megatron_npu.errors import ConfigError


def get_forward_backward_func() -> Callable[..., list[Any]]:
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        raise ConfigError("there is no pipeline schedule; use --pipeline-model-parallel-size 1")
    return forward_backward_no_pipelining


def forward_backward_no_pipelining(
    *,
    forward_step_func: Callable[..., Any],
    data_iterator: Any,
    model: Any,
    num_microbatches: int,
    seq_length: int | None = None,
    micro_batch_size: int | None = None,
    decoder_seq_length: int | None = None,
    forward_only: bool = False,
    collect_non_loss_data: bool = False,
    first_val_step: bool | None = None,
) -> list[Any]:
    """Returns what the loss function reported for each micro-batch."""
    (model,) = model if isinstance(model, list) else [model]
    (data_iterator,) = data_iterator if isinstance(data_iterator, list) else [data_iterator]
    config, reports = get_model_config(model), []
    scale_loss = config.grad_scale_func or (lambda loss: loss)
    no_sync = config.no_sync_func or getattr(model, "no_sync", contextlib.nullcontext)
    tokens = torch.zeros((), dtype=torch.int64, device=device.current_device())
    share = 1.0 if config.calculate_per_token_loss else 1 / num_microbatches

    with router_losses_scaled_by(scale_loss(torch.ones((), device=tokens.device)) * share):
        for index in range(num_microbatches):
            with contextlib.nullcontext() if index == num_microbatches - 1 else no_sync():
                output, loss_func = forward_step_func(data_iterator, model)
                if collect_non_loss_data:
                    reports.append(loss_func(output, non_loss_data=True))
                    continue
                loss, *count, report = loss_func(output)
                reports.append(report)
                if config.calculate_per_token_loss and not count:
                    raise ConfigError("calculate_per_token_loss needs a loss function that also returns its tokens")
                if config.calculate_per_token_loss:
                    tokens += count[0].to(tokens.dtype)
                elif count:
                    loss = loss / torch.as_tensor(count[0]).clamp(min=1)
                if not forward_only:
                    scale_loss(loss * share).backward()
    if not forward_only and config.finalize_model_grads_func is not None:
        config.finalize_model_grads_func([model], tokens if config.calculate_per_token_loss else None)
    return reports
