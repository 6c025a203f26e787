"""Small corpora, and the order of samples written as plain loops."""

import math
from types import SimpleNamespace

import numpy as np

from megatron_npu.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron_npu.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron_npu.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

EOD = 0


def write_corpus(prefix, documents, dtype=np.int32):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def read_corpus(prefix):
    return [sequence.tolist() for sequence in IndexedDataset(str(prefix))[:]]


def random_documents(seed, count=40):
    random = np.random.RandomState(seed)
    return [[*random.randint(1, 1000, random.randint(20)).tolist(), EOD] for _ in range(count)]


def build(prefixes, sizes, weights=None, cls=GPTDataset, on_this_rank=True, **settings):
    defaults = {
        "random_seed": 7,
        "sequence_length": 8,
        "blend": prefixes and (prefixes, weights),
        "split": prefixes and "1",
        "tokenizer": SimpleNamespace(eod=EOD, vocab_size=1000),
    }
    return BlendedMegatronDatasetBuilder(
        cls, sizes, lambda: on_this_rank, GPTDatasetConfig(**defaults | settings)
    ).build()


def windows(dataset):
    """Each sample's tokens, followed by its last label."""
    return [[*sample["tokens"].tolist(), int(sample["labels"][-1])] for sample in dataset]


def plain_windows(documents, asked, length, seed):
    tokens, epochs = sum(map(len, documents)), 1
    while asked is not None and epochs * tokens < asked * length + 1:
        epochs += 1
    count, before_last = (epochs * tokens - 1) // length, ((epochs - 1) * tokens - 1) // length
    random = np.random.RandomState(seed)

    def shuffled(items):
        items = list(items)
        random.shuffle(items)
        return items

    if epochs > 1 and asked - before_last < int(0.8 * ((tokens - 1) // length)):
        order = shuffled(documents * (epochs - 1)) + shuffled(documents)
        samples = shuffled(range(before_last)) + shuffled(range(before_last, count))
    else:
        order, samples = shuffled(documents * epochs), shuffled(range(count))
    stream = [token for document in order for token in document]
    return [stream[sample * length : (sample + 1) * length + 1] for sample in samples]


def plain_blend(weights, size):
    taken, order = [0] * len(weights), []
    for step in range(size):
        best, largest = None, -math.inf
        for number, weight in enumerate(weights):
            if (deficit := weight * max(step, 1) - taken[number]) > largest:
                best, largest = number, deficit
        order.append((best, taken[best]))
        taken[best] += 1
    return order
