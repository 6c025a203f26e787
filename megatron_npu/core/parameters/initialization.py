"""Creating parameters, with initial values that do not depend on the layout."""

import contextlib
import contextvars
from collections.abc import Iterator

import torch
from torch.nn import Parameter

from megatron_npu.core import device, parallel_state
from megatron_npu.core.model_parallel_config import ModelParallelConfig
from megatron_npu.core.parameters.sharding import (
    Initializer,
    Sharding,
    describe,
    global_name,
    set_sharding,
    sharding_of,
)
from megatron_npu.core.runtime.rng import derive_seed, get_cuda_rng_tracker

_deferred = contextvars.ContextVar("initialization_deferred", default=False)


def parameter_device(config: ModelParallelConfig) -> torch.device:
    if torch.empty(0).is_meta:  # on torch 2.7, get_default_device does not see `with torch.device(...)`
        return torch.device("meta")
    return torch.device("cpu") if config.use_cpu_initialization else device.current_device()


def new_parameter(config: ModelParallelConfig, shape: tuple[int, ...], sharding: Sharding) -> Parameter:
    """A parameter with its record: zero, unless the record has an initializer."""
    param = Parameter(torch.zeros(shape, dtype=config.params_dtype, device=parameter_device(config)))
    set_sharding(param, sharding)
    if config.perform_initialization and sharding.initializer is not None and not _deferred.get():
        # A layer built alone has no name. The seed is the same on every rank; only experts need telling apart.
        owner = parallel_state.get_group("ep").rank if sharding.is_expert and not sharding.is_stacked else 0
        _initialize(param, derive_seed(get_cuda_rng_tracker().next_parameter_seed(), owner))
    return param


def replicated_parameter(config: ModelParallelConfig, shape: tuple[int, ...], init: Initializer | None) -> Parameter:
    """Whole on every TP rank. Under sequence parallelism each rank sees only its tokens' part of the gradient."""
    return new_parameter(config, shape, describe(shape, has_partial_grad=config.sequence_parallel, initializer=init))


@contextlib.contextmanager
def initialized_by_name(model: torch.nn.Module, config: ModelParallelConfig) -> Iterator[None]:
    """Build a model's layers inside this. On exit each logical tensor is drawn from a seed made of its global name."""
    token = _deferred.set(True)
    try:
        yield
    finally:
        _deferred.reset(token)
    if config.perform_initialization:
        for name, param in model.named_parameters():
            # A user's layer may have given one of our parameters values of its own.
            if param._version == 0 and not param.is_meta and not param.any():
                initialize_by_name(param, global_name(model, name))


def initialize_by_name(param: Parameter, name: str) -> None:
    _initialize(param, derive_seed(get_cuda_rng_tracker().base_seed, name))


def _initialize(param: Parameter, seed: int) -> None:
    sharding = sharding_of(param)
    if sharding.initializer is None or param.is_meta:
        return

    def draw(shape: tuple[int, ...], expert: int) -> torch.Tensor:
        assert sharding.initializer is not None
        whole, kind = torch.empty(shape, dtype=torch.float32, device=param.device), param.device.type
        with device.generator_at(device.seeded_state(derive_seed(seed, expert), kind), kind):
            sharding.initializer(whole)
        return whole

    if not sharding.is_stacked:
        whole = draw(sharding.global_shape, 0)
        for box in sharding.boxes:
            box.view(param).copy_(whole[box.region])
        return
    first, count = sharding.boxes[0].offset[0], sharding.boxes[0].shape[0]
    for local in range(count):
        whole = draw(sharding.global_shape[1:], first + local)
        for box in sharding.boxes:
            box.view(param)[local].copy_(whole[box.region[1:]])
