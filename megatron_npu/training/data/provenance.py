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
    """A dataset of another kind can give its own with a method `corpora`. Without one, it is a single corpus."""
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
    # Less than one sample's tokens are read more than once, as they are without fixed samples.
    built = (type(part)(part.dataset, part.dataset_path, part.indices, n, part.index_split, config) for n in (None, 1))
    return next(filter(len, built))


def documents_of(dataset: Any, number: int) -> tuple[str, list[int]] | None:
    """The corpus of a sample, and the numbers of its documents there. A dataset can give them by this name too."""
    if isinstance(dataset, ResumedDataset | BlendedDataset):
        return documents_of(*dataset.locate(number))
    return dataset.documents_of(number) if hasattr(dataset, "documents_of") else None
