"""Fixed-length samples for next-token prediction, in Megatron's order."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from megatron_npu.core.datasets.blended_megatron_dataset_config import BlendedMegatronDatasetConfig
from megatron_npu.core.datasets.helpers import build_sample_indices
from megatron_npu.core.datasets.index_cache import IndexCache
from megatron_npu.core.datasets.indexed_dataset import IndexedDataset, get_bin_path
from megatron_npu.core.datasets.megatron_dataset import LowLevelDataset, MegatronDataset
from megatron_npu.core.datasets.utils import Split
from megatron_npu.errors import ConfigError, DataError, named

_NO_TOKEN = -1
_MOCK_EPOCH = 100_000


@dataclass
class GPTDatasetConfig(BlendedMegatronDatasetConfig):
    reset_position_ids: bool | None = None
    """Count positions from 0 again after each end-of-document token."""
    reset_attention_mask: bool | None = None
    """Hide earlier documents in the attention mask."""
    eod_mask_loss: bool | None = None
    """Take no loss where the input is the end-of-document token."""
    create_attention_mask: bool = True
    drop_last_partial_validation_sequence: bool = True
    """If False, the last validation sample is padded instead."""
    add_extra_token_to_sequence: bool = True
    """Read one more token than the sequence length, so that the last position has a label too."""
    s3_cache_path: str | None = None
    vocab_size: int | None = None
    """The rows of the embedding, which every id must stay below. By default, the tokenizer's size."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vocab_size is None:
            self.vocab_size = _optional_id(self.tokenizer, "vocab_size")

    @property
    def uses_eod(self) -> bool:
        return bool(self.reset_position_ids or self.reset_attention_mask or self.eod_mask_loss)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if self.s3_cache_path is not None:
            yield "s3_cache_path is set, but object storage is not supported; copy the data to a mounted folder"
        if self.uses_eod and _optional_id(self.tokenizer, "eod") is None:
            yield (
                "--reset-position-ids, --reset-attention-mask and --eod-mask-loss need a tokenizer with an "
                "end-of-document token; give one, or remove them"
            )


def _optional_id(tokenizer: Any, name: str) -> int | None:
    try:
        return getattr(tokenizer, name, None)
    except (NotImplementedError, DataError):  # A tokenizer's property raises when it has no such token.
        return None


class GPTDataset(MegatronDataset):
    """The sequences `indexed_indices`, shuffled, joined, cut to the sequence length and shuffled again."""

    config: GPTDatasetConfig

    def __init__(
        self,
        indexed_dataset: IndexedDataset,
        dataset_path: str | None,
        indexed_indices: np.ndarray,
        num_samples: int | None,
        index_split: Split,
        config: GPTDatasetConfig,
    ) -> None:
        super().__init__(indexed_dataset, dataset_path, indexed_indices, num_samples, index_split, config)
        self._span = config.sequence_length + config.add_extra_token_to_sequence
        self._eod = _optional_id(config.tokenizer, "eod")
        pad = _optional_id(config.tokenizer, "pad")
        self._pad = _NO_TOKEN if pad is None else pad
        self._prepare()

    @staticmethod
    def build_low_level_dataset(dataset_path: str | None, config: GPTDatasetConfig) -> LowLevelDataset:
        if dataset_path is None:
            raise ConfigError("no data is given; set --data-path (blend), or use --mock-data (MockGPTDataset)")
        return IndexedDataset(dataset_path, mmap=config.mmap_bin_files)

    @property
    def document_index(self) -> np.ndarray:
        """The sequences in the order in which they are joined."""
        return self._cache.arrays[0]

    @property
    def sample_index(self) -> np.ndarray:
        """For each sample, the place in the document index and the offset at which it starts."""
        return self._cache.arrays[1]

    @property
    def shuffle_index(self) -> np.ndarray:
        return self._cache.arrays[2]

    def __len__(self) -> int:
        return len(self.shuffle_index)

    def __getitem__(self, idx: int | None) -> dict[str, torch.Tensor]:
        """A sample. None gives one with no loss, to fill up a batch."""
        config, length = self.config, self.config.sequence_length
        ids = self._read(0 if idx is None else range(len(self))[idx])
        window = np.full(length + 1, self._pad, np.int64)
        window[: len(ids)] = ids
        padding = window == self._pad
        loss_mask = np.zeros(length, bool) if idx is None else ~padding[1:]
        position_ids = np.arange(length, dtype=np.int64)
        document_starts = np.zeros(length, np.int64)
        if config.uses_eod:
            is_eod = window[:-1] == self._eod
            document_starts[1:] = np.maximum.accumulate(is_eod[:-1] * position_ids[1:])
            if config.eod_mask_loss:
                loss_mask &= ~is_eod
        window[padding] = 0
        sample: dict[str, np.ndarray] = {"tokens": window[:-1], "labels": window[1:].copy()}
        if config.create_attention_mask:
            hidden = position_ids > position_ids[:, None]  # [query, key]
            if config.reset_attention_mask:
                hidden |= position_ids < document_starts[:, None]
            sample["attention_mask"] = hidden[None]
        sample["loss_mask"] = loss_mask.astype(np.float32)
        sample["position_ids"] = position_ids - document_starts if config.reset_position_ids else position_ids
        return {name: torch.from_numpy(values) for name, values in sample.items()}

    def fingerprint(self) -> str:
        """A hash of the contents, so that a corpus may move. Checkpoints store it, so it must never change."""
        config, sequences = self.config, np.asarray(self.indices)
        digest = hashlib.sha256(self.dataset.sequence_lengths[sequences].astype("<i4").data)
        digest.update(f"{int(config.random_seed)} {int(config.sequence_length)} {int(self._span)}".encode())
        for sequence in sequences[:: max(1, len(sequences) // 16)].tolist():
            digest.update(np.asarray(self.dataset.get(sequence)[:256]).astype("<i8").data)
        return digest.hexdigest()[:32]

    def _prepare(self) -> None:
        sequences = np.ascontiguousarray(self.indices, np.int32)
        lengths = self.dataset.sequence_lengths[sequences]
        if self.num_samples and not lengths.any():
            raise DataError(
                f"the {self.index_split.name} split of {self.dataset_path} has no tokens; "
                f"give it a larger share with {named('--split')}, or use more data"
            )
        keep_partial = self.index_split is Split.valid and not self.config.drop_last_partial_validation_sequence
        settings: dict[str, Any] = {
            "num_samples": None if self.num_samples is None else int(self.num_samples),
            "sequence_length": int(self.config.sequence_length),
            "extra_tokens": int(self.config.add_extra_token_to_sequence),
            "keep_partial": keep_partial,
            "seed": int(self.config.random_seed),
        }
        # The key is the content, not the path or date, so that a remade corpus never gets a stale index.
        digest = hashlib.sha256(sequences.data)
        digest.update(lengths.data)
        self._cache = IndexCache(
            self.cache_folder,
            f"{type(self).__name__}-{self.index_split.name}",
            {**settings, "sequences": digest.hexdigest()},
            ("document_index", "sample_index", "shuffle_index"),
            lambda: build_sample_indices(self.dataset.sequence_lengths, sequences, **settings),
        )

    def _pieces(self, idx: int) -> Iterator[tuple[int, int, int]]:
        """Each sequence that a sample is cut from, with the offset and the length of its piece."""
        place, offset = self.sample_index[self.shuffle_index[idx]].tolist()
        documents, lengths, missing = self.document_index, self.dataset.sequence_lengths, self._span
        while missing and place < len(documents):
            length = min(missing, int(lengths[documents[place]]) - offset)
            yield int(documents[place]), offset, length
            place, offset, missing = place + 1, 0, missing - length

    def documents_of(self, idx: int) -> tuple[str, list[int]] | None:
        """The corpus, and the numbers there of the documents that a sample is cut from. None for made-up data."""
        if self.dataset_path is None:
            return None
        sequences = [sequence for sequence, _, length in self._pieces(idx) if length]
        return self.dataset_path, (np.searchsorted(self.dataset.document_indices, sequences, "right") - 1).tolist()

    def _read(self, idx: int) -> np.ndarray:
        ids = np.concatenate([self.dataset.get(*piece) for piece in self._pieces(idx)])
        self._check_vocabulary(ids)
        return ids

    def _check_vocabulary(self, ids: np.ndarray) -> None:
        # On a device, such an id gives an obscure fault or, with a split embedding, silently a zero vector.
        if ids.dtype.kind == "f" and not (np.isfinite(ids) & (ids == ids.round())).all():
            raise DataError(
                f"{get_bin_path(self.dataset.path_prefix)} holds token ids that are no whole numbers, so its index "
                "gives the wrong type; copy both files again"
            )
        size, lowest, highest = self.config.vocab_size, int(ids.min()), int(ids.max())
        if lowest < 0 or (size is not None and highest >= size):
            vocabulary = "vocabulary" if size is None else f"vocabulary of {size} (ids 0 to {size - 1})"
            raise DataError(
                f"{get_bin_path(self.dataset.path_prefix)} holds the token id {lowest if lowest < 0 else highest}, "
                f"outside the model's {vocabulary}; train with the tokenizer and vocabulary that made the data, "
                "or preprocess it again with this model's tokenizer"
            )


class MockGPTDataset(GPTDataset):
    """Made-up documents that count upwards from a random id, so that a model can learn them.

    A sample depends only on the seed, the split and its number, and not on how many were asked for.
    """

    def __init__(
        self,
        dataset: Any = None,
        dataset_path: str | None = None,
        indices: Any = None,
        num_samples: int | None = None,
        index_split: Any = None,
        config: Any = None,
        *,
        indexed_dataset: Any = None,
        indexed_indices: Any = None,
    ) -> None:
        """`dataset` and `indices` may be given under GPTDataset's names too."""
        dataset = indexed_dataset if dataset is None else dataset
        indices = indexed_indices if indices is None else indices
        super().__init__(dataset, dataset_path, indices, num_samples, index_split, config)

    @staticmethod
    def build_low_level_dataset(dataset_path: str | None, config: GPTDatasetConfig) -> LowLevelDataset:
        return range(_MOCK_EPOCH)

    def __len__(self) -> int:
        return max(self.num_samples or 0, _MOCK_EPOCH)

    def _prepare(self) -> None:
        sizes = [size for size in (self.config.vocab_size, _optional_id(self.config.tokenizer, "vocab_size")) if size]
        if not sizes:
            raise ConfigError("mock data needs a vocabulary; add --tokenizer-type NullTokenizer --vocab-size N")
        self._id_count = min(sizes)

    def _read(self, idx: int) -> np.ndarray:
        random = np.random.RandomState([self.config.random_seed, self.index_split.value, *divmod(idx, 2**32)])
        is_last = random.random_sample(self._span) < 1 / max(self._span, 16)
        first_ids = random.randint(self._id_count, size=is_last.sum() + 1, dtype=np.int64)
        ids = (first_ids[is_last.cumsum()] + np.arange(self._span)) % self._id_count
        if self._eod is not None and self._eod < self._id_count:
            ids[is_last] = self._eod
        return ids
