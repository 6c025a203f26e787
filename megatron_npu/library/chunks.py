"""A model is this rank's list of chunks: one for each virtual pipeline stage."""

from collections.abc import Sequence
from typing import Any

from torch.nn import Module, ModuleList

from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.errors import ConfigError

Model = Module | Sequence[Module]  # a lone module counts as a list of one


def chunk_list(model: Model) -> list[Any]:
    """The chunks with their wrappers."""
    chunks = list(model) if isinstance(model, list | tuple | ModuleList) else [model]
    if not chunks or not all(isinstance(chunk, Module) for chunk in chunks):
        raise ConfigError(f"the model is a {type(model).__name__}; give what build_model returned, or a GPTModel")
    return chunks


def trainable_chunks(model: Model) -> list[DistributedDataParallel]:
    if not all(isinstance(chunk, DistributedDataParallel) for chunk in chunk_list(model)):
        raise ConfigError(
            "this model has no gradient buffers; build it with trainable=True, or wrap each chunk in "
            "megatron_npu.core.DistributedDataParallel"
        )
    return chunk_list(model)
