"""Each corpus goes on from its first unread sample, whatever else changes."""

import itertools
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.datasets.position import ResumedDataset
from megatron_npu.training import gpt
from tests.core.datasets.corpora import build, write_corpus
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import train_with
from tests.training.commands import BASE

EPOCH = 60  # samples of 8 tokens


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    """Three of equal lengths, in which each token occurs once. A token's thousands are its corpus."""
    folder = tmp_path_factory.mktemp("corpora")
    ids = np.arange(1, 8 * EPOCH + 2).reshape(13, 37)
    return [write_corpus(folder / str(number), (1000 * number + ids).tolist()) for number in range(3)]


def training_set(prefixes, weights, size):
    return build(prefixes, [size, 0, 0], weights, vocab_size=3000)[0]


def read(dataset, first, last):
    return [tuple(dataset[index]["tokens"].tolist()) for index in range(first, last)]


def of_corpus(samples, number):
    return [sample for sample in samples if sample[0] // 1000 == number]


weightings = st.lists(st.integers(0, 3), min_size=3, max_size=3).filter(any)


@given(st.lists(st.tuples(weightings, st.integers(1, 70), st.integers(0, 90)), min_size=2, max_size=4))
def test_no_sample_is_skipped_or_repeated_as_the_blend_and_the_length_change(corpora, phases):
    consumed, state, seen, first_orders = 0, None, [], {}
    for weights, count, spare in phases:
        chosen = [number for number in range(3) if weights[number]]
        end = consumed + count + spare
        dataset = training_set([corpora[n] for n in chosen], [weights[n] for n in chosen], end)
        for number, part in zip(chosen, dataset.datasets, strict=True):
            first_orders.setdefault(number, read(part, 0, len(part)))
        resumed = ResumedDataset(dataset, consumed, end, state)
        samples = read(resumed, consumed, end)
        for number in range(3):
            assert abs(len(of_corpus(samples, number)) - len(samples) * weights[number] / sum(weights)) < 3
        consumed, seen = consumed + count, seen + samples[:count]
        state = resumed.state_dict(consumed)
        again = ResumedDataset(dataset, consumed, end, state)
        assert read(again, consumed, end) == samples[count:] and not again.changes
    for number, order in first_orders.items():
        own = of_corpus(seen, number)
        assert own[: len(order)] == order[: len(own)]


def test_a_longer_run_finishes_the_epoch_before_it_starts_another(corpora):
    short = ResumedDataset(training_set(corpora[:1], None, 40), 0, 40)
    long = ResumedDataset(training_set(corpora[:1], None, 150), 40, 150, short.state_dict(40))
    samples = read(short, 0, 40) + read(long, 40, 150)
    assert len(set(itertools.chain(*samples[:EPOCH]))) == 8 * EPOCH
    assert samples[EPOCH : EPOCH + 10] != samples[:10] and "starts again" in long.changes[0]


def test_without_a_state_the_order_is_megatrons(corpora):
    dataset = training_set(corpora, [1, 2, 4], 200)
    assert read(ResumedDataset(dataset, 30, 200), 30, 200) == read(dataset, 30, 200)


def test_a_corpus_added_to_a_blend_by_length_ends_with_the_others(corpora):
    before = ResumedDataset(training_set(corpora[:2], None, 100), 0, 100)
    after = ResumedDataset(training_set(corpora, None, 180), 100, 180, before.state_dict(100))
    assert len(set(read(before, 0, 100) + read(after, 100, 180))) == 3 * EPOCH


def test_a_corpus_is_known_by_its_contents(corpora, tmp_path):
    state = ResumedDataset(dataset := training_set(corpora[:1], None, 40), 0, 40).state_dict(10)
    for suffix in (".bin", ".idx"):
        shutil.copy(corpora[0] + suffix, tmp_path / f"moved{suffix}")
    moved = ResumedDataset(training_set([str(tmp_path / "moved")], None, 40), 10, 40, state)
    assert read(moved, 10, 40) == read(dataset, 10, 40) and not moved.changes
    assert "is new" in ResumedDataset(training_set(corpora[1:2], None, 40), 10, 40, state).changes[0]


def _train_and_record(flags):
    batches = []

    def forward_step(data_iterator, model):
        batches.append(batch := next(data_iterator))
        return gpt.forward_step(iter([batch]), model)

    output, error = train_with(flags, forward_step=forward_step)
    assert error is None, error
    return output, [[tuple(row) for row in batch["tokens"].tolist()] for batch in batches]


def test_training_reads_on_through_new_sizes_and_blends(corpora, tmp_path):
    first, second, third = corpora
    flags = f"{BASE} --seq-length 8 --vocab-size 3000 --split 1 --seed 7 --save {tmp_path}"
    seen, logs = [], []
    for ranks, change in [
        (2, f"--train-iters 2 --data-path 1 {first} 1 {second}"),
        (4, f"--train-iters 3 --data-path 1 {first} 1 {second} --global-batch-size 16"),
        (1, f"--train-iters 6 --data-path 2 {first} 1 {second} --global-batch-size 4"),
        (2, f"--train-iters 99 --exit-interval 9 --data-path 1 {third} 1 {first} 1 {second}"),
    ]:
        outputs, batches = zip(*run_on_ranks(ranks, _train_and_record, f"{flags} {change}"), strict=True)
        seen += [sample for turn in zip(*batches, strict=True) for batch in turn for sample in batch]
        logs.append(outputs[0])
    assert [len(of_corpus(seen, number)) for number in range(3)] == [32, 28, 8]
    for number, count in ((0, 32), (1, 28)):
        assert of_corpus(seen, number) == read(training_set([corpora[number]], None, 8), 0, count)
    assert "data blend" not in logs[1]
    assert f"{first}: weight 0.5 -> 0.6667, goes on from its sample 16" in logs[2] and f"{third} is new" in logs[3]
