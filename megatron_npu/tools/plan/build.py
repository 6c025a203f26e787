"""Builds one rank of a launch as training does, on `meta` tensors and torch's fake process group, and counts bytes."""

import contextlib
import dataclasses
import functools
import importlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.lora import lora_config_of
from megatron_npu.core.lora.transform import weighted_modules
from megatron_npu.core.optimizer import MegatronOptimizer
from megatron_npu.core.optimizer.muon import MuonCost
from megatron_npu.core.parameters.sharding import global_name, sharding_of
from megatron_npu.core.tensor_parallel.fp8 import bytes_of_copies
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.plan.optimizer_state import fullest_state_bytes
from megatron_npu.tools.plan.script import explaining_failure
from megatron_npu.training.engines.megatron.model_setup import ModelProvider, build_model, build_optimizer


class Weight(NamedTuple):
    """A logical tensor of the whole model."""

    elements: int
    is_expert: bool
    is_split: bool


@dataclasses.dataclass(frozen=True)
class Holdings:
    """What a rank holds between steps: parameters by count, the rest in bytes."""

    dense_parameters: int
    expert_parameters: int
    weights: int
    gradients: int
    optimizer: int
    optimizer_on_host: int
    frozen_dense_parameters: int = 0
    frozen_expert_parameters: int = 0
    quantized_weights: int = 0  # only during the passes of a step
    muon: MuonCost = dataclasses.field(default_factory=lambda: MuonCost(0, 0, {}), kw_only=True)


def _all_on_meta(model_provider: ModelProvider, **stage: bool) -> torch.nn.Module:
    """A user's layer may name a device for its parameters. `Module.to` would drop their attributes."""
    model = model_provider(**stage)
    for param in model.parameters():
        if not param.is_meta:
            empty = torch.nn.Parameter(torch.empty_like(param, device="meta"), param.requires_grad)
            vars(empty).update(vars(param))
            torch.utils.swap_tensors(param, empty)
    return model


@contextlib.contextmanager
def built_on_meta(launch: Launch, rank: int) -> Iterator[tuple[list[DistributedDataParallel], MegatronOptimizer]]:
    """The chunks and the optimizer of one rank of a detached launch. This process must be in no process group."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # registers the backend
    assert launch.world_size is not None
    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=launch.world_size)
    try:
        args, fix = launch.job.initialize(), "it must be possible to build it on meta tensors, which have no values"
        is_users = launch.has_users_layers(args)
        torch.set_default_device("meta")  # on torch 2.7, get_default_device does not see `with torch.device(...)`
        try:
            with explaining_failure("your model", fix) if is_users else contextlib.nullcontext():
                model = build_model(functools.partial(_all_on_meta, launch.job.model_provider), args)
            optimizer = build_optimizer(model, args)
        finally:
            # On torch 2.7, get_default_device fails from then on if this is set to None.
            torch.set_default_device("cpu" if torch.__version__ < "2.8" else None)
        yield model, optimizer
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def named_tensors(chunk: DistributedDataParallel) -> Iterator[tuple[str, torch.Tensor]]:
    """A chunk's parameters and stored buffers, under the names that they have on every layout."""
    model = chunk.module
    while hasattr(model, "module"):
        model = model.module
    stored = chunk.state_dict()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in stored:
            yield global_name(model, name), tensor


def weigh_stages(launch: Launch, stages: int) -> tuple[list[Holdings], dict[str, Weight]]:
    """The holdings of each pipeline stage's first rank, and the model's logical tensors by name."""
    assert launch.world_size is not None
    holdings, weights, modules, lora = [], {}, {}, None
    for rank in range(0, launch.world_size, launch.world_size // stages):
        with built_on_meta(launch, rank) as (model, optimizer):
            local, frozen_local, lora = [0, 0], [0, 0], lora_config_of(model)
            modules.update(weighted_modules(model) if lora else {})
            for name, tensor in (pair for chunk in model for pair in named_tensors(chunk)):
                if isinstance(tensor, torch.nn.Parameter):
                    record = sharding_of(tensor)
                    local[record.is_expert] += tensor.numel()
                    frozen_local[record.is_expert] += 0 if tensor.requires_grad else tensor.numel()
                    weights[name] = Weight(math.prod(record.global_shape), record.is_expert, record.is_split)
            buffers = [buffer for chunk in model for buffer in chunk.flat_buffers]
            frozen = sum(param.nbytes for chunk in model for param in chunk.parameters() if not param.requires_grad)
            weight_bytes = frozen + sum(buffer.weights.nbytes for buffer in buffers)
            gradient_bytes = sum(buffer.grads.nbytes for buffer in buffers)
            sizes = *local, weight_bytes, gradient_bytes, *fullest_state_bytes(optimizer), *frozen_local
            held = dataclasses.replace(Holdings(*sizes), quantized_weights=sum(map(bytes_of_copies, model)))
            holdings.append(dataclasses.replace(held, muon=optimizer.muon.cost()) if optimizer.muon else held)
    if lora:
        lora.check_targets(modules)
    return holdings, weights
