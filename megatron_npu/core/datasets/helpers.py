"""The order of samples and of blends, as pure numpy functions. Both orders are Megatron's, exactly."""

from collections.abc import Sequence

import numpy as np

from megatron_npu.errors import DataError
from megatron_npu.limits import memory_bytes

_CHUNK = 1 << 20
_LANE_ELEMENTS = 24_000  # Lanes x datasets: fits the CPU's cache, and amortises numpy's overhead per call.


def require_memory(samples: int, index_bytes: int) -> None:
    if index_bytes > (memory := memory_bytes()):
        raise DataError(
            f"the order of {samples:,} samples takes {index_bytes / 2**30:,.0f} GiB, past the limit of this machine's "
            f"{memory / 2**30:,.0f} GiB of memory; ask for fewer steps, or a smaller batch"
        )


def build_sample_indices(
    sequence_lengths: np.ndarray,
    sequences: np.ndarray,
    num_samples: int | None,
    sequence_length: int,
    extra_tokens: int,
    keep_partial: bool,
    seed: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The document, sample and shuffle indices of a GPTDataset over the items `sequences`."""
    tokens = int(sequence_lengths[sequences].sum(dtype=np.int64))

    def samples_in(epochs: int) -> int:
        return max(0, (epochs * tokens - extra_tokens) // sequence_length)

    epochs = -(-(num_samples * sequence_length + extra_tokens) // tokens) if num_samples else 1
    length = samples_in(epochs)
    if keep_partial and length * sequence_length + extra_tokens < epochs * tokens:
        length += 1
    # If little of the last epoch is used, it is shuffled separately, so that the earlier epochs are read in full.
    last_apart = epochs > 1 and (num_samples or 0) - samples_in(epochs - 1) < int(0.8 * samples_in(1))

    # 24 bytes per document (its number, its length as int32 and int64, its start), and three int32 per sample.
    require_memory(length, 24 * epochs * len(sequences) + 12 * length)
    random = np.random.RandomState(seed)
    document_index = np.tile(sequences, epochs)
    shuffle_index = np.arange(length, dtype=np.uint32 if length < 2**32 - 2 else np.int64)
    for index, cut in ((document_index, (epochs - 1) * len(sequences)), (shuffle_index, samples_in(epochs - 1))):
        for part in (index[:cut], index[cut:]) if last_apart else (index,):
            random.shuffle(part)

    starts = np.zeros(len(document_index) + 1, np.int64)
    np.cumsum(sequence_lengths[document_index], dtype=np.int64, out=starts[1:])
    sample_index = np.empty((length + 1, 2), np.int32 if len(document_index) < 2**31 else np.int64)
    for first in range(0, length + 1, _CHUNK):
        rows = sample_index[first : first + _CHUNK]
        positions = np.minimum(np.arange(first, first + len(rows)) * sequence_length, max(0, epochs * tokens - 1))
        rows[:, 0] = places = np.searchsorted(starts, positions, side="right") - 1
        rows[:, 1] = positions - starts[places]
    return document_index, sample_index, shuffle_index


def build_blending_indices(weights: Sequence[float], size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each item of a blend with these normalised weights, its dataset and its number in that dataset.

    Step i picks the dataset with the largest `weight * max(i, 1) - taken`, where `taken` counts each dataset's items so
    far. The rule is sequential, but a slightly wrong `taken` soon converges to the right one, which lets us vectorise
    it. Many "lanes" start at different blocks of the blend, each from an estimate of `taken`. A lane advances block by
    block, overwriting the results of the lane ahead. It stops at a block that was last computed from the same `taken`.

    At the end, every block has been computed from the result of the block before it, and the first from zero. The
    estimates therefore affect only the running time, never the result.
    """
    require_memory(size, 6 * size)
    shares = np.array(weights, np.float64)
    block_size = int(np.clip(size**0.5 / 4, 1, 4096))
    block_count = -(-size // block_size)
    choices = np.empty((block_count, block_size), np.int16)
    numbers = np.empty((block_count, block_size), np.uint32 if size < 2**32 - block_size else np.int64)
    taken_before = np.full((block_count, len(shares)), -1.0)
    blocks = np.arange(0, block_count, max(8, block_count * len(shares) // _LANE_ELEMENTS))
    taken_before[blocks] = _estimate_taken(shares, blocks * block_size)
    while len(blocks):
        taken = taken_before[blocks]
        choices[blocks], numbers[blocks] = _run_lanes(shares, taken, blocks * block_size, block_size)
        inside = blocks + 1 < block_count
        blocks, taken = blocks[inside] + 1, taken[inside]
        differs = (taken != taken_before[blocks]).any(axis=1)
        blocks = blocks[differs]
        taken_before[blocks] = taken[differs]
    return choices.reshape(-1)[:size], numbers.reshape(-1)[:size]


def _estimate_taken(shares: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Share out each number of steps by largest remainder. [lanes, datasets]"""
    remainders, taken = np.modf(steps[:, None] * shares)
    ranks = np.argsort(np.argsort(-remainders, axis=1, kind="stable"), axis=1)
    return taken + (ranks < (steps - taken.sum(axis=1))[:, None])


def _run_lanes(shares: np.ndarray, taken: np.ndarray, first: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Take `count` steps in every lane, updating `taken`. Returns datasets and numbers, each [lanes, count]."""
    steps = np.maximum(first + np.arange(count)[:, None], 1).astype(np.float64)[..., None]
    choices, numbers = np.empty((count, len(first)), np.intp), np.empty((count, len(first)))
    deficits, flat_taken, rows = np.empty_like(taken), taken.reshape(-1), np.arange(len(first)) * len(shares)
    for step, choice, number in zip(steps, choices, numbers, strict=True):
        np.multiply(step, shares, out=deficits)
        deficits -= taken
        chosen = deficits.argmax(axis=1, out=choice) + rows
        flat_taken[chosen] = flat_taken.take(chosen, out=number, mode="clip") + 1
    return choices.T, numbers.T
