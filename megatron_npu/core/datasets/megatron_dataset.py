"""What BlendedMegatronDatasetBuilder needs of a dataset class."""

import os
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch

from megatron_npu.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron_npu.core.datasets.utils import Split

LowLevelDataset = Any


class MegatronDataset(ABC, torch.utils.data.Dataset[dict[str, Any]]):
    """At least `num_samples` samples (one epoch if None), made of the items `indices` of a low-level dataset."""

    def __init__(
        self,
        dataset: LowLevelDataset,
        dataset_path: str | None,
        indices: np.ndarray,
        num_samples: int | None,
        index_split: Split,
        config: BlendedMegatronDatasetConfig,
    ) -> None:
        self.dataset = dataset
        self.dataset_path = dataset_path
        self.indices = indices
        self.num_samples = num_samples
        self.index_split = index_split
        self.config = config

    @property
    def cache_folder(self) -> str | None:
        if self.config.path_to_cache is not None or self.dataset_path is None:
            return self.config.path_to_cache
        return os.path.join(self.dataset_path, "cache", f"{type(self).__name__}_indices")

    @staticmethod
    def numel_low_level_dataset(low_level_dataset: LowLevelDataset) -> int:
        """The number of items to divide among the splits."""
        return len(low_level_dataset)

    @staticmethod
    @abstractmethod
    def build_low_level_dataset(dataset_path: str | None, config: Any) -> LowLevelDataset: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, idx: int) -> dict[str, Any]: ...

    # A split's indices are consecutive, so they are pickled for the loader's workers as a range.
    def __getstate__(self) -> dict[str, Any]:
        if isinstance(self.indices, np.ndarray) and len(self.indices) and (np.diff(self.indices) == 1).all():
            return {**vars(self), "indices": range(int(self.indices[0]), int(self.indices[-1]) + 1)}
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(run := state["indices"], range):
            self.indices = np.arange(run.start, run.stop, run.step, dtype=np.int32)
