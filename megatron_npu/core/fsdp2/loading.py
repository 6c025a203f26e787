"""A model's starting weights: rank 0's if it was built on the CPU, and each rank's own shard if built on meta."""

import itertools
import re
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from megatron_npu.core import device
from megatron_npu.core.fsdp2.initial_values import InitialValues
from megatron_npu.core.fsdp2.stored_weights import StoredWeights
from megatron_npu.core.fsdp2.structure import parameter_names
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import CheckpointError


@torch.no_grad()
def copy_from_first_rank(model: nn.Module) -> None:
    """Ranks that drew different weights would otherwise stay different for ever. One tensor at a time."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        staged = tensor.detach().to(device.current_device()).contiguous()
        tensor.copy_(collectives.broadcast(staged, collectives.world(), "the first weights").wait())


def first_ranks_seed() -> int:
    seed = torch.tensor([torch.initial_seed() % 2**63], dtype=torch.int64, device=device.current_device())
    return int(collectives.broadcast(seed, collectives.world(), "the seed").wait())


class MetaModel:
    """Create it before the model is sharded, and call `materialize` afterwards."""

    def __init__(self, model: nn.Module, weights_path: str | Path | None) -> None:
        self._model, self._stored = model, None
        if callable(tie := getattr(model, "tie_weights", None)):
            tie()
        if weights_path is not None:
            with fail_together():
                self._stored = StoredWeights(Path(weights_path), model)
                _report_missing(self._stored)
        self._real_buffers = {name: b for name, b in model.named_buffers(remove_duplicate=False) if not b.is_meta}
        for parameter, names in parameter_names(model).items():
            dtype = torch.float32 if parameter.is_floating_point() else parameter.dtype
            master = nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device="meta"), parameter.requires_grad)
            for owner, _, key in (name.rpartition(".") for name in names):
                model.get_submodule(owner).register_parameter(key, master)
        self._initial = InitialValues(model)
        self._built = {name for names in parameter_names(model).values() for name in names}  # adapters come later

    @torch.no_grad()
    def materialize(self) -> None:
        first_seed = first_ranks_seed()
        self._model.to_empty(device=device.current_device())
        with fail_together():
            by_owner: dict[str, dict[str, Tensor]] = {}
            for name, tensor in self._read().items():
                owner, _, key = name.rpartition(".")
                by_owner.setdefault(owner, {})[key] = tensor
            for owner, tensors in by_owner.items():
                self._initial.fill(owner, tensors, first_seed)

    def _read(self) -> dict[str, Tensor]:
        """Fill what the files or the built model have a value for, and return the rest."""
        stored, rest = self._stored, dict[str, Tensor]()
        for parameter, names in parameter_names(self._model).items():
            if names[0] in self._built and (stored is None or not stored.fill(names, parameter)):
                rest[names[0]] = parameter
        for name, buffer in self._model.named_buffers(remove_duplicate=False):
            if stored is not None and stored.fill([name], buffer):
                continue
            if name in self._real_buffers:
                buffer.copy_(self._real_buffers[name])
            else:
                rest[name] = buffer
        return rest


def _report_missing(stored: StoredWeights) -> None:
    """Warn of parameters that the files lack, such as a new head, and refuse those that seem to be only misnamed.

    A parameter seems misnamed if the files have unknown tensors in its layer. For a model that transformers has no
    rules for, it also does if the files have it under another prefix.
    """
    layout, unexpected = stored.layout, stored.layout.unexpected()
    if not layout.sources:
        raise CheckpointError(f"{stored.folder} has none of the model's weights. Check the path and the model.")
    for name in layout.missing:
        layer = re.match(r".*?(\.[0-9]+\.)", name)
        prefixes = tuple(layout.spellings(layer[0])) if layer else ()
        endings = (name[layer.start(1) :],) if layer and not layout.has_rules else ()
        if unknown := sorted(key for key in unexpected if key.startswith(prefixes) or key.endswith(endings)):
            raise CheckpointError(
                f"{stored.folder} lacks {name}, and has {unknown[0]}, which the model lacks. If they are one tensor, "
                "rename it in the file. If not, remove the second from the file."
            )
    if missing := layout.missing:
        listed = ", ".join(missing[:8]) + ", ..." * (len(missing) > 8)
        warnings.warn(f"{stored.folder} lacks {len(missing)} parameters, which start at random: {listed}", stacklevel=4)
