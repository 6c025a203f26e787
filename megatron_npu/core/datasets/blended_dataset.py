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
        length = int(sum(weights) if size is None else size)
        self._cache = IndexCache(
            config.path_to_cache or datasets[0].cache_folder,
            f"{type(self).__name__}-{self.split.name}",
            {"weights": self.weights, "size": length},
            ("dataset_index", "dataset_sample_index"),
            lambda: build_blending_indices(self.weights, length),
        )

    @property
    def dataset_index(self) -> np.ndarray:
        return self._cache.arrays[0]

    @property
    def dataset_sample_index(self) -> np.ndarray:
        return self._cache.arrays[1]

    def __len__(self) -> int:
        return len(self.dataset_index)

    def __getitem__(self, idx: int) -> dict[str, Any]:
        dataset_id = self.dataset_index[idx]
        dataset = self.datasets[dataset_id]
        # In a short blend of many parts, rounding can ask one for more than it was built with; it then starts again.
        return {"dataset_id": dataset_id, **dataset[int(self.dataset_sample_index[idx]) % len(dataset)]}
