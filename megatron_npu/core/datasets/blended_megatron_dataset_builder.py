"""Builds the training, validation and test datasets that a config describes."""

import contextlib
import contextvars
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch.distributed as dist

from megatron_npu.core.datasets.blended_dataset import BlendedDataset
from megatron_npu.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron_npu.core.datasets.index_cache import build_in_turns
from megatron_npu.core.datasets.megatron_dataset import LowLevelDataset, MegatronDataset
from megatron_npu.core.datasets.utils import Split, normalize
from megatron_npu.errors import ConfigError, DataError, named

logger = logging.getLogger(__name__)

TopLevelDataset = BlendedDataset | MegatronDataset
_is_built_everywhere = contextvars.ContextVar("is_built_everywhere", default=False)


@contextlib.contextmanager
def built_on_every_rank() -> Iterator[None]:
    """Overrules `is_built_on_rank`, for a loop in which each rank reads its own samples."""
    token = _is_built_everywhere.set(True)
    try:
        yield
    finally:
        _is_built_everywhere.reset(token)


class BlendedMegatronDatasetBuilder:
    """`sizes` holds the least number of samples for each split; None asks for one epoch."""

    def __init__(
        self,
        cls: type[MegatronDataset],
        sizes: Sequence[int | None],
        is_built_on_rank: Callable[[], bool],
        config: BlendedMegatronDatasetConfig,
    ) -> None:
        if len(sizes) != len(Split) or any(size is not None and size < 0 for size in sizes):
            raise ConfigError(f"sizes is {sizes}; give a count or None each for training, validation and test")
        self.cls = cls
        self.sizes = sizes
        self.is_built_on_rank = is_built_on_rank
        self.config = config

    def build(self) -> list[TopLevelDataset | None]:
        """A dataset for each split, or None where it has no data or this rank builds none. All ranks must call it."""
        if not (dist.is_available() and dist.is_initialized()):
            return self._build_splits()
        is_built = _is_built_everywhere.get() or self.is_built_on_rank()
        return build_in_turns(lambda: self._build_splits() if is_built else [None] * len(Split))

    def _build_splits(self) -> list[TopLevelDataset | None]:
        self._corpora: dict[str | None, LowLevelDataset] = {}
        return [self._build_split(split) for split in Split]

    def _build_split(self, split: Split) -> TopLevelDataset | None:
        config, size = self.config, self.sizes[split.value]
        share = config.split_matrix[split.value] if config.split_matrix else (0.0, 1.0)
        blend = config.blend_per_split[split.value] if config.blend_per_split else config.blend
        if share is None or not (blend or config.mock):
            return None
        if blend is None:
            return self._build_part(None, share, size, split)
        prefixes, weights = blend
        if len(prefixes) == 1 and (weights is None or config.blend_per_split):
            return self._build_part(prefixes[0], share, size, split)

        part_sizes: Sequence[int | None] = [None] * len(prefixes)
        if weights is not None:
            if size is None:
                raise ConfigError(f"a weighted blend needs a size for the {split.name} split; give one, or no weights")
            weights = normalize(weights)
            targets = [math.ceil(size * weight) for weight in weights]
            part_sizes = [math.ceil(target * (1 + config.mid_level_dataset_surplus)) for target in targets]
            size = sum(targets)
        with ThreadPoolExecutor(max(1, config.num_dataset_builder_threads)) as threads:
            parts = threads.map(
                lambda prefix, count: self._build_part(prefix, share, count, split), prefixes, part_sizes
            )
            filled = {number: part for number, part in enumerate(parts) if part is not None}
        if not filled:
            return None
        datasets = list(filled.values())
        if weights is not None:
            return BlendedDataset(datasets, [weights[number] for number in filled], size, config)
        lengths = [len(dataset) for dataset in datasets]
        return BlendedDataset(datasets, lengths, None if size is None else min(size, sum(lengths)), config)

    def _build_part(
        self, prefix: str | None, share: tuple[float, float], size: int | None, split: Split
    ) -> MegatronDataset | None:
        if prefix not in self._corpora:
            self._corpora[prefix] = self.cls.build_low_level_dataset(prefix, self.config)
        corpus = self._corpora[prefix]
        count = self.cls.numel_low_level_dataset(corpus)
        indices = np.arange(round(share[0] * count), round(share[1] * count), dtype=np.int32)
        if len(indices) and len(dataset := self.cls(corpus, prefix, indices, size, split, self.config)):
            return dataset
        problem = (
            f"the {split.name} split gets {len(indices)} of the {count} sequences of {prefix}, too few for a sample"
        )
        fix = f"give it a larger share with {named('--split')}, or use more data"
        if split is Split.train and size:
            raise DataError(f"{problem}; {fix}")
        if self.sizes[split.value] != 0 and not (dist.is_initialized() and dist.get_rank()):  # once, on rank 0
            logger.warning(f"{problem}, and goes without that dataset; {fix}")
        return None
