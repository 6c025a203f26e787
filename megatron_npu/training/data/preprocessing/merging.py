"""Concatenates existing indexed datasets."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from megatron_npu.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder, get_bin_path, get_idx_path
from megatron_npu.errors import DataError
from megatron_npu.paths import as_file_name
from megatron_npu.training.data.preprocessing.corpus import Corpus, publishing


def merge_groups(folders: Sequence[str], keys: Sequence[str], output_prefix: str) -> list[Corpus]:
    """For each key, concatenates the datasets whose names contain it into `PREFIX_KEY`, sorted by name."""
    corpora = [Corpus(f"{output_prefix}_{as_file_name(key)}") for key in keys]
    outputs = {os.path.realpath(corpus.prefix) for corpus in corpora}
    indices = (path for folder in folders for path in sorted(Path(folder).glob("*.idx")))
    found = list({os.path.realpath(path): str(path.with_suffix("")) for path in indices}.values())
    with publishing(corpora) as drafts:
        for key, corpus, draft in zip(keys, corpora, drafts, strict=True):
            parts = [part for part in found if key in Path(part).name and os.path.realpath(part) not in outputs]
            if not parts:
                raise DataError(
                    f"{' '.join(folders)} holds no .idx file with {key!r} in its name; give --input the folder of the "
                    "pairs, and --merge-group-keys a part of their names"
                )
            dtype = IndexedDataset(parts[0]).index.dtype
            with contextlib.closing(IndexedDatasetBuilder(get_bin_path(draft), dtype)) as builder:
                for part in parts:
                    builder.add_index(part)
                builder.finalize(get_idx_path(draft))
            merged = IndexedDataset(draft, mmap=False)
            corpus.documents, corpus.tokens = len(merged.document_indices) - 1, int(merged.sequence_lengths.sum())
    return corpora
