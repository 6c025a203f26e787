"""A model is this rank's list of chunks: one for each virtual pipeline stage."""

from collections.abc import Sequence
from typing import Any

from torch.nn import Module, ModuleList
from torch.nn.parallel import DistributedDataParallel as TorchDDP

from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.lora.transform import Model as Model
from megatron_npu.core.lora.transform import chunks_of
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.optimizer import MegatronOptimizer
from megatron_npu.core.parameters.adapter import Adapter
from megatron_npu.errors import ConfigError


def chunk_list(model: Model) -> list[Any]:
    """The chunks with their wrappers, except for torch's own, which matters only to a backward pass."""
    chunks = list(model) if isinstance(model, list | tuple | ModuleList) else [model]
    if not chunks or not all(isinstance(chunk, Module) for chunk in chunks):
        raise ConfigError(f"the model is a {type(model).__name__}; give what build_model returned, or a GPTModel")
    return [chunk.module if isinstance(chunk, TorchDDP) else chunk for chunk in chunks]


def gpt_models(model: Model) -> list[Any]:
    """The chunks without their wrappers."""
    chunks = chunks_of(chunk_list(model))
    for chunk in chunks:
        if not isinstance(chunk, GPTModel):
            raise ConfigError(f"the model is a {type(chunk).__name__}; give what build_model returned, or a GPTModel")
    return chunks


def trainable_chunks(model: Model) -> list[DistributedDataParallel]:
    chunks = chunk_list(model)
    if not all(isinstance(chunk, DistributedDataParallel) for chunk in chunks):
        raise ConfigError(
            "this model has no gradient buffers; build it with trainable=True, or wrap each chunk in "
            "megatron_npu.core.DistributedDataParallel, and not in torch's"
        )
    return chunks


def optimizers_of(chunks: Sequence[Module]) -> list[MegatronOptimizer]:
    return list({optimizer: None for chunk in chunks for optimizer in getattr(chunk, "attached_optimizers", ())})


def has_adapters_off(chunks: Sequence[Module]) -> bool:
    return any(isinstance(module, Adapter) and not module.is_on for chunk in chunks for module in chunk.modules())
