"""Chooses the engine for a source."""

from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.tools.evaluate.megatron_model import MegatronModel
from megatron_npu.tools.evaluate.model import Model
from megatron_npu.tools.evaluate.sources import Source
from megatron_npu.training.tasks.task import Task


def load_model(source: Source, tokenizer: MegatronTokenizer, task: Task) -> Model:
    """All ranks must call it. The task's data is read first, since a large model takes minutes to load."""
    if source.pretrained is None:
        return MegatronModel(source, tokenizer, task)
    from megatron_npu.tools.evaluate.fsdp2_model import Fsdp2Model  # slow to import

    return Fsdp2Model(source, tokenizer, task)
