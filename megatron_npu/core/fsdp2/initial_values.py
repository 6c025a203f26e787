"""A model's own initialisation, one module at a time, with values that do not depend on the layout."""

import copy
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatron_npu.core import device
from megatron_npu.core.fsdp2.config import PlanError
from megatron_npu.core.fsdp2.experts import is_stacked_experts
from megatron_npu.core.fsdp2.tensors import local, local_region
from megatron_npu.core.runtime.rng import derive_seed


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters(recurse=False)), **dict(module.named_buffers(recurse=False))}


def _set(module: nn.Module, key: str, value: Tensor) -> None:
    setattr(module, key, nn.Parameter(value, False) if isinstance(getattr(module, key), nn.Parameter) else value)


class InitialValues:
    """Keeps a copy of the model as it was built, on the meta device, where initialising other modules costs nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._skeleton = copy.deepcopy(model)

    def fill(self, owner: str, targets: dict[str, Tensor], seed: int) -> None:
        """Initialise these tensors of the module `owner`. Each expert has a seed, so a rank draws only its own."""
        if not is_stacked_experts(self._skeleton.get_submodule(owner)):
            whole = self._draw(owner, targets, derive_seed(seed, owner), is_one_expert=False)
            for key, target in targets.items():
                local(target).copy_(whole[key][local_region(target)])
            return
        experts = {key: local_region(target)[0] for key, target in targets.items()}
        for expert in range(min(own.start for own in experts.values()), max(own.stop for own in experts.values())):
            one = self._draw(owner, targets, derive_seed(seed, owner, expert), is_one_expert=True)
            for key, target in targets.items():
                if experts[key].start <= expert < experts[key].stop:
                    local(target)[expert - experts[key].start].copy_(one[key][0][local_region(target)[1:]])

    def _initializers(self, owner: str) -> Iterator[tuple[Any, nn.Module]]:
        """From the module up to the root, as a parent may have a rule for its children."""
        path, steps, model = owner.split(".") if owner else [], [], None
        for depth in range(len(path) + 1):
            module = self._skeleton.get_submodule(".".join(path[:depth]))
            model = module if hasattr(module, "_init_weights") else model
            if model is not None:
                steps.append((model._init_weights, module))
        return reversed(steps)

    def _draw(self, owner: str, wanted: Collection[str], seed: int, is_one_expert: bool) -> dict[str, Tensor]:
        module: Any = self._skeleton.get_submodule(owner)
        before, blank = _own_tensors(module), {}
        for key, tensor in before.items():
            shape = (1, *tensor.shape[1:]) if is_one_expert else tensor.shape
            filling = torch.nan if tensor.is_floating_point() else 0
            _set(module, key, torch.full(shape, filling, dtype=tensor.dtype, device=device.current_device()))
            blank[key] = getattr(module, key), getattr(module, key)._version

        def unset(key: str) -> bool:
            value, (first, version) = getattr(module, key), blank[key]
            return (
                bool(value.isnan().any()) if value.is_floating_point() else value is first and value._version == version
            )

        with device.generator_at(device.seeded_state(seed)):
            for is_second_try in (False, True):
                if is_second_try and hasattr(module, "reset_parameters"):
                    module.reset_parameters()
                for initialize, part in self._initializers(owner):
                    initialize(part)
                if not (left := [key for key in wanted if unset(key)]):
                    break
        values = _own_tensors(module)
        for key, tensor in before.items():
            setattr(module, key, tensor)
        if left:
            raise PlanError(
                f"{owner}.{left[0]} is in no weight file, and neither the model's _init_weights nor the module's "
                "reset_parameters sets it. Set it there, or build the model on the CPU with init_device='cpu'"
            )
        return values
