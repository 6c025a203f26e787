"""Megatron's three schedules, as entries to one executor."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel as TorchDDP

from megatron_npu.core import parallel_state
from megatron_npu.core.compat.schedule_steps import *  # noqa: F403
from megatron_npu.core.features import features_of
from megatron_npu.core.pipeline_parallel.choice import schedule_for
from megatron_npu.core.pipeline_parallel.executor import Executor
from megatron_npu.core.pipeline_parallel.orders import Schedule, get_schedule_table  # noqa: F401
from megatron_npu.core.runtime.stage_placement import StagePlacement, VShapedPlacement
from megatron_npu.core.utils import get_model_config
from megatron_npu.errors import ConfigError

_NOT_V_SHAPED = (
    "schedules_method dualpipev runs as 1F1B here; for DualPipeV call initialize_model_parallel with 2 or more "
    "pipeline ranks, 2 virtual stages and v_shaped_pipeline=True"
)


def _one_per_chunk(name: str, value: Any, chunks: int) -> list[Any]:
    entries = list(value) if isinstance(value, list | tuple) else [value] * (chunks if value is None else 1)
    if len(entries) != chunks:
        raise ConfigError(f"`{name}` must be a list of {chunks}, one for each chunk of this rank, not {len(entries)}")
    return entries


def _entry(name: str, is_pipelined: bool, is_interleaved: bool) -> Callable[..., list[Any]]:
    def forward_backward(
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
        """Run a step's micro-batches. Returns, on the last stage, what the loss function reported for each.

        The lengths and the batch size are not needed: stages learn the shapes from each other.
        """
        ranks = parallel_state.get_pipeline_model_parallel_world_size() if is_pipelined else 1
        count = (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1) if ranks > 1 else 1
        if count > 1 and not is_interleaved:
            raise ConfigError(f"{name} cannot run virtual stages; use what get_forward_backward_func() returns")
        chunks, iterators = _one_per_chunk("model", model, count), _one_per_chunk("data_iterator", data_iterator, count)
        config = get_model_config(chunks[0])
        placement = parallel_state.get_stage_placement() if ranks > 1 else StagePlacement(1)
        schedule = schedule_for(placement, config, num_microbatches, forward_only)
        if isinstance(chunks[0], TorchDDP):  # it reduces in whichever backward pass follows the last forward pass
            schedule = dataclasses.replace(schedule, paired=False)
        if features_of(config).schedules_method and not isinstance(placement, VShapedPlacement):
            warnings.warn(_NOT_V_SHAPED, stacklevel=2)
        return Executor(schedule, forward_step_func, iterators, chunks, collect_non_loss_data).run()

    forward_backward.__name__ = forward_backward.__qualname__ = name
    return forward_backward


forward_backward_no_pipelining = _entry("forward_backward_no_pipelining", is_pipelined=False, is_interleaved=False)
forward_backward_pipelining_without_interleaving = _entry(
    "forward_backward_pipelining_without_interleaving", is_pipelined=True, is_interleaved=False
)
forward_backward_pipelining_with_interleaving = _entry(
    "forward_backward_pipelining_with_interleaving", is_pipelined=True, is_interleaved=True
)


def get_forward_backward_func() -> Callable[..., list[Any]]:
    if parallel_state.get_pipeline_model_parallel_world_size() == 1:
        return forward_backward_no_pipelining
    if parallel_state.get_virtual_pipeline_model_parallel_world_size() is None:
        return forward_backward_pipelining_without_interleaving
    return forward_backward_pipelining_with_interleaving
