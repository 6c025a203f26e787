"""`pretrain`'s samples for the FSDP2 engine: fixed-length pieces of the concatenated documents."""

import functools
from typing import Any

import numpy as np

from megatron_npu.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron_npu.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron_npu.core.datasets.helpers import require_memory
from megatron_npu.errors import DataError
from megatron_npu.training.data.samples import Samples


class InOrderDataset(GPTDataset):
    """The documents in file order, cut to the sequence length, for whole epochs."""

    def _prepare(self) -> None:
        lengths = self.dataset.sequence_lengths[self.indices].astype(np.int64)
        ends, length = lengths.cumsum(), self.config.sequence_length
        starts = np.arange((ends[-1] - 1) // length) * length
        places = np.searchsorted(ends, starts, side="right")
        self._starts = np.stack([places, starts - (ends - lengths)[places]], axis=1)

    @property
    def document_index(self) -> np.ndarray:
        return np.asarray(self.indices)

    @property
    def sample_index(self) -> np.ndarray:
        return self._starts

    @functools.cached_property
    def shuffle_index(self) -> np.ndarray:
        require_memory(self.num_samples or 1, 8 * (self.num_samples or 1))
        return np.tile(np.arange(len(self._starts)), -(-(self.num_samples or 1) // max(len(self._starts), 1)))

    def fingerprint(self) -> str:
        return f"{super().fingerprint()}-in-order"


class StreamSamples(Samples):
    """The index is built in `resume`, once the run knows how many samples it needs."""

    def __init__(self, config: GPTDatasetConfig, is_shuffled: bool) -> None:
        self.config, self._kind = config, GPTDataset if is_shuffled else InOrderDataset
        super().__init__(None)

    def _build(self, count: int | None) -> Any:
        samples = BlendedMegatronDatasetBuilder(self._kind, [count, 0, 0], lambda: True, self.config).build()[0]
        if samples is None:
            raise DataError(
                f"data.dataset has too few tokens for one sample of {self.config.sequence_length}; "
                "lower data.cutoff_len, give training a larger share in data.split, or use more data"
            )
        return samples

    @functools.cached_property
    def _one_epoch(self) -> Any:
        return self._build(None)

    @functools.cached_property
    def per_epoch(self) -> int:
        return len(self._one_epoch)

    def resume(self, position: dict[str, Any] | None, consumed: int, end: int) -> list[str]:
        assert self.config.blend is not None
        prefixes, weights = self.config.blend
        # A blend by length is built for one epoch, and ResumedDataset appends the later ones.
        self.dataset = self._one_epoch if weights is None and len(prefixes) > 1 else self._build(end)
        if position is not None and "corpora" not in position:  # the checkpoint's run was on records
            position = {"corpora": {}, "blend": {"names": [], "asked_weights": [], "weights": [], "step": 0}}
        return super().resume(position, consumed, end)
