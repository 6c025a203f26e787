"""Which corpora a dataset has, and which documents a sample comes from."""

import copy
from typing import Any, NamedTuple

from megatron_npu.core.datasets.blended_dataset import BlendedDataset
from megatron_npu.core.datasets.gpt_dataset import GPTDataset
from megatron_npu.core.datasets.position import ResumedDataset

_FIXED_SEED = 1234


class Corpus(NamedTuple):
    name: str
    dataset: Any  # each sample once, in an order that no flag changes
    weight: float


def corpora_of(dataset: Any) -> list[Corpus]:
    """The corpora of a dataset. A custom dataset may define a method `corpora`; otherwise it is a single corpus."""
    if hasattr(dataset, "corpora"):
        return dataset.corpora()
    parts, weights = (dataset.datasets, dataset.weights) if isinstance(dataset, BlendedDataset) else ([dataset], [1])
    found: dict[str, Corpus] = {}
    for part, weight in zip(parts, weights, strict=True):
        name = str(getattr(part, "dataset_path", None) or "data")
        earlier = found.get(name) or Corpus(name, _one_epoch(part), 0)  # a blend may name a corpus twice
        found[name] = earlier._replace(weight=earlier.weight + weight)
    return list(found.values())


def _one_epoch(part: Any) -> Any:
    if not isinstance(part, GPTDataset):
        return part
    config = copy.copy(part.config)
    config.random_seed = _FIXED_SEED
    # A split that is shorter than one sample is repeated to fill one, as in ordinary validation.
    built = (type(part)(part.dataset, part.dataset_path, part.indices, n, part.index_split, config) for n in (None, 1))
    return next(filter(len, built))


def documents_of(dataset: Any, number: int) -> tuple[str, list[int]] | None:
    """A sample's corpus and its document numbers there. A custom dataset may define a method of this name."""
    if isinstance(dataset, ResumedDataset | BlendedDataset):
        return documents_of(*dataset.locate(number))
    return dataset.documents_of(number) if hasattr(dataset, "documents_of") else None
