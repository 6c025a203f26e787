import math
import os
import pickle
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_npu.core.datasets import blended_megatron_dataset_builder
from megatron_npu.core.datasets.gpt_dataset import GPTDatasetConfig, MockGPTDataset
from megatron_npu.core.datasets.helpers import build_blending_indices
from megatron_npu.core.datasets.utils import Split, get_blend_from_list, normalize
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.training.tokenizer.tokenizer import NullTokenizer
from tests.core.datasets.corpora import EOD, build, plain_blend, plain_windows, random_documents, windows, write_corpus
from tests.launcher import run_on_ranks


@pytest.fixture
def prefix(tmp_path):
    return write_corpus(tmp_path / "a", random_documents(0))


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=12).filter(lambda lengths: sum(lengths) > 12),
    st.none() | st.integers(0, 80),
    st.integers(1, 12),
    st.integers(0, 2**32 - 1),
)
def test_samples_follow_the_plain_reference(tmp_path, lengths, asked, length, seed):
    documents = [list(range(40 * number, 40 * number + size)) for number, size in enumerate(lengths)]
    prefix = write_corpus(tmp_path / "a", documents)
    train, _, _ = build([prefix], [asked, 0, 0], sequence_length=length, random_seed=seed)
    assert windows(train) == plain_windows(documents, asked, length, seed)


def test_splits_own_their_share_of_the_sequences(prefix):
    documents = random_documents(0)
    train, valid, test = build([prefix], [70, None, 5], split="7,3,0")
    assert windows(train) == plain_windows(documents[:28], 70, 8, 7)
    assert windows(valid) == plain_windows(documents[28:], None, 8, 7)
    assert test is None


def test_split_with_no_sequences_is_none_but_training_needs_some(prefix, caplog):
    assert build([prefix], [10, 10, 10], split="949,50,1")[2] is None
    assert "test split gets 0 of the 40 sequences" in caplog.text
    with pytest.raises(DataError, match=r"train split gets 0 .*--split"):
        build([prefix], [10, 10, 10], split="1,999")


@pytest.mark.parametrize("switch", [None, "eod_mask_loss", "reset_position_ids", "reset_attention_mask"])
def test_end_of_document_options(tmp_path, switch):
    prefix = write_corpus(tmp_path / "a", [[5, EOD, EOD, 6, 7, EOD, 8]])
    (sample,) = build([prefix], [None, 0, 0], sequence_length=6, **({switch: True} if switch else {}))[0]
    assert sample["loss_mask"].tolist() == ([1, 0, 0, 1, 1, 0] if switch == "eod_mask_loss" else [1] * 6)
    assert sample["position_ids"].tolist() == ([0, 1, 0, 0, 1, 2] if switch == "reset_position_ids" else [*range(6)])
    blocks = (2, 1, 3) if switch == "reset_attention_mask" else (6,)
    visible = torch.block_diag(*(torch.ones(size, size).tril() for size in blocks))
    assert torch.equal(sample["attention_mask"], visible[None] == 0)


def test_padding_takes_no_loss(tmp_path):
    prefix = write_corpus(tmp_path / "a", [[5, 9, 6, 7]])
    tokenizer = SimpleNamespace(pad=9, vocab_size=10)
    options = {"split": "0,1", "drop_last_partial_validation_sequence": False, "tokenizer": tokenizer}
    valid = build([prefix], [0, None, 0], sequence_length=5, **options)[1]
    assert windows(valid) == [[5, 0, 6, 7, 0, 0]]
    assert valid[0]["loss_mask"].tolist() == [0, 1, 1, 0, 0]
    assert not valid[None]["loss_mask"].any()


def test_without_the_extra_token_samples_do_not_overlap(tmp_path):
    prefix = write_corpus(tmp_path / "a", [[1, 2, 3, 4]])
    train = build([prefix], [None, 0, 0], sequence_length=2, add_extra_token_to_sequence=False)[0]
    assert sorted(windows(train)) == [[1, 2, 0], [3, 4, 0]]
    assert train[0]["loss_mask"].tolist() == [1, 0]


@pytest.mark.parametrize(("token", "vocab_size"), [(1000, None), (-1, None), (500, 500)])
def test_id_outside_the_vocabulary_is_named(tmp_path, token, vocab_size):
    train = build([write_corpus(tmp_path / "a", [[1] * 8 + [token]])], [1, 0, 0], vocab_size=vocab_size)[0]
    with pytest.raises(DataError, match=rf"a\.bin holds the token id {token}, .* of {vocab_size or 1000} .*tokenizer"):
        train[0]


@settings(max_examples=60)
@given(
    st.lists(st.integers(1, 4) | st.floats(-14, 3).map(math.exp), min_size=1, max_size=12),
    st.integers(0, 40) | st.integers(1000, 6000),
)
def test_blend_order_follows_the_plain_reference(weights, size):
    datasets, numbers = build_blending_indices(normalize(weights), size)
    assert list(zip(datasets.tolist(), numbers.tolist(), strict=True)) == plain_blend(normalize(weights), size)


def test_weighted_blend_takes_each_part_in_its_own_order(tmp_path):
    corpora = [random_documents(seed) for seed in range(2)]
    prefixes = [write_corpus(tmp_path / str(number), corpus) for number, corpus in enumerate(corpora)]
    train = build(prefixes, [101, 0, 0], weights=[1, 3], num_dataset_builder_threads=2)[0]
    parts = [plain_windows(corpus, asked, 8, 7) for corpus, asked in zip(corpora, (27, 77), strict=True)]
    order = plain_blend([0.25, 0.75], 26 + 76)
    assert windows(train) == [parts[dataset][number] for dataset, number in order]
    assert [sample["dataset_id"] for sample in train] == [dataset for dataset, _ in order]


@pytest.mark.parametrize("asked", [None, 10**6])
def test_unweighted_blend_holds_each_sample_once(tmp_path, asked):
    corpora = [random_documents(seed, 5 + 20 * seed) for seed in range(3)]
    prefixes = [write_corpus(tmp_path / str(number), corpus) for number, corpus in enumerate(corpora)]
    expected = [window for corpus in corpora for window in plain_windows(corpus, None, 8, 7)]
    assert sorted(windows(build(prefixes, [asked, 0, 0])[0])) == sorted(expected)


def test_blend_per_split_uses_whole_corpora(tmp_path, prefix):
    other = write_corpus(tmp_path / "b", random_documents(1))
    train, valid, test = build(None, [9, None, 9], blend_per_split=[([prefix], None), ([other], None), None])
    assert windows(train) == plain_windows(random_documents(0), 9, 8, 7)
    assert windows(valid) == plain_windows(random_documents(1), None, 8, 7)
    assert test is None


def test_blend_lists_are_read_with_and_without_weights():
    assert get_blend_from_list(["30", "a", "70", "b"]) == (["a", "b"], [30, 70])
    assert get_blend_from_list(["a", "b"]) == (["a", "b"], None)
    assert get_blend_from_list(None) is None
    with pytest.raises(ConfigError, match="only some"):
        get_blend_from_list(["30", "a", "b"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": None}, "needs --split"),
        ({"split": "0,0"}, "--split is"),
        ({"split": "-1,2"}, "--split is"),
        ({"split": "1,1,1,1"}, "--split is"),
        ({"weights": [0]}, "weight of"),
        ({"weights": [1, 2]}, "one weight for each"),
        ({"blend_per_split": [(["a"], None), None, None]}, "one way or the other"),
        ({"blend": None}, "no data is given"),
        ({"tokenizer": None, "eod_mask_loss": True}, "end-of-document"),
    ],
)
def test_bad_setting_is_named(prefix, options, message):
    with pytest.raises(ConfigError, match=message):
        build([prefix], [1, 0, 0], **options)


def test_cache_is_reused_and_stays_out_of_pickles(tmp_path):
    prefix = write_corpus(tmp_path / "a", random_documents(0, 2000))
    first = build([prefix, prefix], [9000, 0, 0], weights=[1, 2])[0]
    files = {path: path.stat().st_ino for path in (tmp_path / "a").rglob("*.npy")}
    pickled = pickle.dumps(build([prefix, prefix], [9000, 0, 0], weights=[1, 2])[0])
    assert len(files) == 8
    assert files == {path: path.stat().st_ino for path in (tmp_path / "a").rglob("*.npy")}
    assert len(pickled) < 4000
    assert torch.equal(pickle.loads(pickled)[8000]["tokens"], first[8000]["tokens"])


def test_remade_corpus_does_not_meet_the_old_cache(prefix):
    build([prefix], [60, 0, 0])
    same_sizes_on_disk = random_documents(0)[::-1]
    write_corpus(prefix, same_sizes_on_disk)
    assert windows(build([prefix], [60, 0, 0])[0]) == plain_windows(same_sizes_on_disk, 60, 8, 7)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-4]),
        lambda path: path.write_bytes((data := path.read_bytes())[:-4] + data[-8:-4]),
        lambda path: np.save(path, np.array([{}], object)),
    ],
)
def test_damaged_cache_is_built_again(tmp_path, prefix, damage, caplog):
    build([prefix], [60, 0, 0])
    damage(*tmp_path.rglob("*shuffle_index.npy"))
    assert windows(build([prefix], [60, 0, 0])[0]) == plain_windows(random_documents(0), 60, 8, 7)
    assert "is damaged" in caplog.text


def test_unwritable_cache_folder_warns_and_works(prefix, caplog):
    train = build([prefix], [60, 0, 0], path_to_cache=f"{prefix}.bin/cache")[0]
    assert "--data-cache-path" in caplog.text
    assert windows(pickle.loads(pickle.dumps(train))) == plain_windows(random_documents(0), 60, 8, 7)


@pytest.mark.parametrize("vocab_size", [None, 10, 64])
def test_mock_samples_are_repeatable_and_inside_the_vocabulary(vocab_size):
    def mock(asked, **options):
        tokenizer = SimpleNamespace(eod=10, vocab_size=11)
        options |= {"cls": MockGPTDataset, "tokenizer": tokenizer, "vocab_size": vocab_size}
        return build(None, [asked, None, 0], **options)

    def first(dataset):
        return windows(dataset[number] for number in range(50))

    train, valid, _ = mock(10**12)
    assert len(train) == 10**12
    assert train[10**12 - 1]["tokens"].shape == (8,)
    assert set(np.ravel(first(train))) == set(range(min(11, vocab_size or 11)))
    assert first(train) == first(mock(3)[0])
    assert first(valid) != first(train) != first(mock(3, random_seed=8)[0])


def build_on_rank(prefixes, caches, builders=(0, 1)):
    rank = dist.get_rank()
    try:
        train = build([prefixes[rank]], [60, 0, 0], path_to_cache=caches[rank], on_this_rank=rank in builders)[0]
    except DataError as error:
        return str(error)
    return None if train is None else windows(train)


@pytest.mark.parametrize("folders", ["xx", "xy"])
def test_ranks_agree_with_or_without_shared_storage(tmp_path, prefix, folders):
    caches, expected = [str(tmp_path / name) for name in folders], plain_windows(random_documents(0), 60, 8, 7)
    assert run_on_ranks(2, build_on_rank, [prefix] * 2, caches) == [expected] * 2
    assert run_on_ranks(2, build_on_rank, [prefix] * 2, caches, builders=[1]) == [None, expected]


def warnings_of_an_empty_split(prefix):
    with mock.patch.object(blended_megatron_dataset_builder, "logger") as logger:
        build([prefix], [10, 10, 10], split="949,50,1")
    return logger.warning.call_count


def test_one_rank_warns_of_an_empty_split(prefix):
    assert run_on_ranks(2, warnings_of_an_empty_split, prefix) == [1, 0]


@pytest.mark.parametrize("failing", [0, 1])
def test_file_missing_on_one_rank_stops_all(tmp_path, prefix, failing):
    prefixes = [str(tmp_path / "absent") if rank == failing else prefix for rank in range(2)]
    first, second = run_on_ranks(2, build_on_rank, prefixes, [None] * 2, timeout=60)
    assert first == second
    assert "absent.bin" in first


def test_mock_data_takes_its_arguments_under_either_name():
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=4,
        tokenizer=NullTokenizer(9),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    rest = {"dataset_path": None, "num_samples": 2, "index_split": Split.train, "config": config}
    first = MockGPTDataset(dataset=range(9), indices=np.arange(9), **rest)
    second = MockGPTDataset(indexed_dataset=range(9), indexed_indices=np.arange(9), **rest)
    assert first[1]["tokens"].tolist() == second[1]["tokens"].tolist()


@pytest.mark.parametrize(("pattern", "mmap"), [("a.bin", True), ("a.bin", False), ("a.idx", True), ("**/*.npy", True)])
def test_a_file_that_shrinks_under_a_run_is_named(tmp_path, pattern, mmap):
    samples = build([write_corpus(tmp_path / "a", random_documents(0, 4000))], [9, 0, 0], mmap_bin_files=mmap)[0]
    samples[0]
    path = min(tmp_path.glob(pattern))
    os.truncate(path, 200)
    with pytest.raises(DataError, match=rf"{path.name} \w+ from \d+ to 200 bytes while it was in use"):
        samples[1]


def test_a_pair_that_is_replaced_by_renaming_goes_on_being_read(tmp_path):
    samples = build([write_corpus(tmp_path / "a", random_documents(0))], [9, 0, 0])[0]
    before = windows(samples)
    write_corpus(tmp_path / "b", [[1]])
    for extension in ("bin", "idx"):
        os.replace(tmp_path / f"b.{extension}", tmp_path / f"a.{extension}")
    assert windows(samples) == before
