"""Several datasets, interleaved by weight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from megatron_npu.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron_npu.core.datasets.helpers import build_blending_indices
from megatron_npu.core.datasets.index_cache import IndexCache
from megatron_npu.core.datasets.megatron_dataset import MegatronDataset
from megatron_npu.core.datasets.utils import normalize
from megatron_npu.errors import ConfigError

_MOST_DATASETS = np.iinfo(np.int16).max


class BlendedDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """`size` items in the proportions `weights`. With no size, each weight is a number of items."""

    def __init__(
        self,
        datasets: Sequence[MegatronDataset],
        weights: Sequence[float],
        size: int | None,
        config: BlendedMegatronDatasetConfig,
    ) -> None:
        if not 0 < len(datasets) == len(weights) <= _MOST_DATASETS or not all(weight > 0 for weight in weights):
            raise ConfigError(
                f"a blend of {len(datasets)} datasets has the weights {list(weights)}; "
                f"give 1 to {_MOST_DATASETS} datasets, each with a weight above 0"
            )
        self.datasets = list(datasets)
        self.split = datasets[0].index_split
        self.weights = normalize(weights)
        self.size = size
        self.config = config
        self._cache = self._build_index(self.weights, int(sum(weights) if size is None else size))

    def _build_index(self, weights: list[float], length: int) -> IndexCache:
        return IndexCache(
            self.config.path_to_cache or self.datasets[0].cache_folder,
            f"{type(self).__name__}-{self.split.name}",
            {"weights": weights, "size": length},
            ("dataset_index", "dataset_sample_index"),
            lambda: build_blending_indices(weights, length),
        )

    def index_for(self, weights: list[float], least_length: int) -> IndexCache:
        """The dataset index and the sample index for a blend of the same datasets with other normalised weights."""
        is_own = weights == self.weights and least_length <= len(self)
        return self._cache if is_own else self._build_index(weights, max(least_length, len(self)))

    @property
    def dataset_index(self) -> np.ndarray:
        return self._cache.arrays[0]

    @property
    def dataset_sample_index(self) -> np.ndarray:
        return self._cache.arrays[1]

    def __len__(self) -> int:
        return len(self.dataset_index)

    def locate(self, idx: int) -> tuple[MegatronDataset, int]:
        """The dataset that gives an item, and its number there."""
        dataset = self.datasets[self.dataset_index[idx]]
        # In a short blend, rounding can request more samples than a dataset has. The dataset then wraps around.
        return dataset, int(self.dataset_sample_index[idx]) % len(dataset)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        dataset, number = self.locate(idx)
        return {"dataset_id": self.dataset_index[idx], **dataset[number]}
