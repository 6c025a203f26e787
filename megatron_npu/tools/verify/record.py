"""Trains one rank as `pretrain` does, and records its part of every loss, gradient and weight."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core.parameters.sharding import sharding_of
from megatron_npu.core.runtime.rng import derive_seed
from megatron_npu.core.utils import get_model_config
from megatron_npu.tools.plan.build import named_tensors
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.engines.megatron.reference import reference_of

NORM = "grad norm"
_MOVE = 0.05


class Piece(NamedTuple):
    """A box of a logical tensor. `is_held` is false where another rank has the complete value."""

    name: str
    global_shape: tuple[int, ...]
    region: tuple[slice, ...]
    values: np.ndarray
    is_held: np.ndarray


@dataclasses.dataclass
class Step:
    figures: dict[str, float]  # the losses, and the norm
    expert_load: np.ndarray | None
    gradients: list[Piece]
    weights: list[Piece]  # after the update


@dataclasses.dataclass
class Record:
    initial_weights: list[Piece]
    steps: list[Step]


def _pieces(name: str, tensor: Tensor, values: Tensor, is_held: Tensor) -> Iterator[Piece]:
    record, values = sharding_of(tensor), values.detach().cpu()
    for box in record.boxes:
        yield Piece(name, record.global_shape, box.region, box.view(values).numpy().copy(), box.view(is_held).numpy())


def _weights(engine: MegatronEngine) -> list[Piece]:
    tensors = (pair for chunk in engine.model for pair in named_tensors(chunk))
    return [piece for name, x in tensors for piece in _pieces(name, x, x, torch.ones(x.shape, dtype=torch.bool))]


def _gradients(engine: MegatronEngine) -> Iterator[Piece]:
    param: Any
    for chunk in engine.model:
        for name, param in named_tensors(chunk):
            if param.requires_grad:
                owned, is_held = chunk.owned_grad(param), torch.zeros(param.shape, dtype=torch.bool)
                start = max(owned.storage_offset() - param.main_grad.storage_offset(), 0)
                is_held.view(-1)[start : start + len(owned)] = True
                yield from _pieces(name, param, param.main_grad, is_held)


def start_engine(launch: Launch) -> MegatronEngine:
    return launch.job.build_engine(launch.job.initialize())


def initial_weights(launch: Launch) -> list[Piece]:
    return _weights(start_engine(launch))


@torch.no_grad()
def start_amid_training(launch: Launch) -> MegatronEngine:
    """At a real start, LoRA's B and DPO's margins are zero, which hides faults. So such a run's weights are moved."""
    engine = start_engine(launch)
    if reference := reference_of(engine):
        reference.score_own_model()
    if reference or engine.args.lora_target_modules:
        for name, param in (pair for chunk in engine.model for pair in named_tensors(chunk) if pair[1].requires_grad):
            record, generator = sharding_of(param), torch.Generator().manual_seed(derive_seed(engine.args.seed, name))
            move = _MOVE * torch.randn(record.global_shape, generator=generator)
            for box in record.boxes:
                box.view(param).add_(move[box.region].to(param))
        engine.optimizer.reload_model_params()
    return engine


@torch.no_grad()
def start_from_weights(weights: dict[str, np.ndarray], launch: Launch) -> MegatronEngine:
    """As `start_amid_training`, but the tensors that `weights` names take their parts of these whole values."""
    engine = start_amid_training(launch)
    for name, tensor in (pair for chunk in engine.model for pair in named_tensors(chunk) if pair[0] in weights):
        for box in sharding_of(tensor).boxes:
            box.view(tensor).copy_(torch.as_tensor(weights[name][box.region]))
    engine.optimizer.reload_model_params()
    return engine


def record_training(launch: Launch, start: Callable[[Launch], MegatronEngine] = start_engine) -> Record:
    engine, gradients = start(launch), []
    finalize = engine.config.finalize_model_grads_func

    def finalize_and_record(*args: Any, **kwargs: Any) -> None:
        finalize(*args, **kwargs)
        gradients.append(list(_gradients(engine)))  # now, since clipping overwrites them

    for chunk in engine.model:
        get_model_config(chunk).finalize_model_grads_func = finalize_and_record
    record = Record(_weights(engine), [])
    for _ in range(engine.args.train_iters):
        result = engine.train_step()
        losses, moe = engine.mean_losses([result.losses])
        figures = losses | {NORM: result.grad_norm or 0.0}
        record.steps.append(Step(figures, moe.load if moe else None, gradients.pop(), _weights(engine)))
    return record
