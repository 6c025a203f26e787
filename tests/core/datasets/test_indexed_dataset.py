import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.datasets.indexed_dataset import DType, IndexedDataset, IndexedDatasetBuilder
from megatron_npu.errors import DataError
from tests.core.datasets.corpora import random_documents, read_corpus, write_corpus


def test_files_have_the_documented_layout(tmp_path):
    builder = IndexedDatasetBuilder(tmp_path / "a.bin", np.uint16)
    builder.add_item(torch.tensor([1, 2, 3]))
    builder.add_item(torch.tensor([4]))
    builder.end_document()
    builder.add_document([65535, 6], [2])
    builder.finalize(tmp_path / "a.idx")
    assert (tmp_path / "a.bin").read_bytes() == struct.pack("<6H", 1, 2, 3, 4, 65535, 6)
    index = struct.pack("<QBQQ3i3q3q", 1, 8, 3, 3, 3, 1, 2, 0, 6, 8, 0, 2, 3)
    assert (tmp_path / "a.idx").read_bytes() == b"MMIDIDX\0\0" + index


@given(st.lists(st.lists(st.integers(0, 127), max_size=5), max_size=6), st.sampled_from(DType), st.booleans())
def test_any_documents_read_back(tmp_path, documents, code, mmap):
    prefix = write_corpus(tmp_path / "a", documents, DType.dtype_from_code(code.value))
    dataset = IndexedDataset(prefix, mmap=mmap)
    assert [sequence.tolist() for sequence in dataset] == documents
    for number, document in enumerate(documents):
        if len(document) > 2:
            assert dataset.get(number, 1, len(document) - 2).tolist() == document[1:-1]


def test_joined_files_equal_one_written_whole(tmp_path):
    documents = random_documents(0)
    builder = IndexedDatasetBuilder(tmp_path / "joined.bin")
    for name, part in (("a", documents[:7]), ("b", documents[7:])):
        builder.add_index(write_corpus(tmp_path / name, part))
    with pytest.raises(DataError, match="stores uint16"):
        builder.add_index(write_corpus(tmp_path / "c", documents, np.uint16))
    builder.finalize(tmp_path / "joined.idx")
    write_corpus(tmp_path / "whole", documents)
    for extension in ("bin", "idx"):
        assert (tmp_path / f"joined.{extension}").read_bytes() == (tmp_path / f"whole.{extension}").read_bytes()


def test_sequence_modes_read_back(tmp_path):
    builder = IndexedDatasetBuilder(tmp_path / "a.bin", multimodal=True)
    builder.add_document([1, 2, 3], [2, 1], [0, 4])
    builder.finalize(tmp_path / "a.idx")
    tokens, mode = IndexedDataset(tmp_path / "a", multimodal=True)[1]
    assert (tokens.tolist(), mode) == ([3], 4)


@pytest.mark.parametrize(
    ("ids", "lengths", "message"),
    [([1, 65536], [2], "id 65536"), ([-1], [1], "id -1"), ([1.5], [1], "id 1.5"), ([1, 2], [1], "count every token")],
)
def test_builder_refuses_what_would_not_read_back(tmp_path, ids, lengths, message):
    builder = IndexedDatasetBuilder(tmp_path / "a.bin", np.uint16)
    with pytest.raises(DataError, match=message):
        builder.add_document(ids, lengths)
    builder.add_document([5], [1])
    builder.finalize(tmp_path / "a.idx")
    assert read_corpus(tmp_path / "a") == [[5]]


@pytest.mark.parametrize(
    ("extension", "change", "message"),
    [
        ("bin", None, "is missing"),
        ("idx", None, "is missing"),
        ("bin", lambda data: data[:-1], "is truncated"),
        ("bin", lambda data: b"", "is truncated"),
        ("bin", lambda data: data + bytes(4), "belongs to another index"),
        ("idx", lambda data: data[:-1], "is truncated"),
        ("idx", lambda data: b"", "is truncated"),
        ("idx", lambda data: b"version 1" + data[9:], "is not a Megatron index"),
        ("idx", lambda data: data[:17] + b"\x09" + data[18:], "is damaged or of an unknown format"),
        ("idx", lambda data: data[:34] + b"\x63" + data[35:], "is damaged: its sequence lengths"),
        ("idx", lambda data: data[:-8] + bytes(8), "is damaged: its document bounds"),
    ],
)
def test_damaged_file_is_named_at_open(tmp_path, extension, change, message):
    prefix = write_corpus(tmp_path / "a", random_documents(0))
    path = Path(f"{prefix}.{extension}")
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(DataError, match=f"{path} {message}.*preprocess"):
        IndexedDataset(prefix)


@pytest.mark.parametrize("name", ["a_text_document.bin", "a_text_document.idx", "a"])
def test_near_miss_of_the_prefix_is_corrected(tmp_path, name):
    prefix = write_corpus(tmp_path / "a_text_document", [[1]])
    with pytest.raises(DataError, match=f"{prefix}$"):
        IndexedDataset(tmp_path / name)


def test_dataset_pickles_as_its_path(tmp_path):
    documents = random_documents(0, 1000)
    pickled = pickle.dumps(IndexedDataset(write_corpus(tmp_path / "a", documents)))
    assert len(pickled) < 500
    assert pickle.loads(pickled)[-1].tolist() == documents[-1]
