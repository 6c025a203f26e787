"""Packs a rank's sequences into rows: equally many on all ranks, since those of one expert group run in step."""

import bisect
import dataclasses
import hashlib
import heapq
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import parallel_state
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.errors import DataError, VocabularyError
from megatron_npu.training.data.batches import Batch, Padding, pad_rows

Sequences = Sequence[Tensor | Sequence[int]]
PromptLengths = int | Sequence[int] | Tensor
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.int16, torch.uint8)


@dataclasses.dataclass(frozen=True)
class MicroBatch:
    indices: list[int]  # of its sequences, in the order of their tokens
    scored: list[int]  # the number of tokens that are scored in each
    row: Batch


@dataclasses.dataclass(frozen=True)
class Packed:
    micro_batches: list[MicroBatch]
    total_tokens: int  # that are scored, on all data-parallel ranks together
    total_sequences: int


def checked_sequences(sequences: Sequences, vocab_size: int) -> list[Tensor]:
    found = []
    for index, sequence in enumerate(sequences.cpu() if isinstance(sequences, Tensor) else sequences):
        try:
            ids = torch.as_tensor(sequence, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise DataError(
                f"sequence {index} is not a list or a tensor of token ids ({error}); tokenize it"
            ) from error
        if ids.dim() != 1 or not len(ids) or ids.dtype not in _WHOLE_NUMBERS:
            raise DataError(
                f"sequence {index} has the shape {list(ids.shape)} and the type {ids.dtype}; give a list of sequences, "
                "each with one or more token ids along one axis"
            )
        if (least := int(ids.min())) < 0 or int(ids.max()) >= vocab_size:
            raise VocabularyError(
                f"sequence {index} has the token {least if least < 0 else int(ids.max())}, outside the vocabulary of "
                f"{vocab_size}; use the model's tokenizer, and leave out any padding"
            )
        found.append(ids.long())
    return found


def checked_prompts(given: PromptLengths, sequences: list[Tensor]) -> list[int]:
    try:
        lengths: Any = torch.as_tensor(given).tolist()
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(f"prompt_lengths is {given!r:.200}; give a whole number, or one for each sequence") from error
    lengths = lengths if isinstance(lengths, list) else [lengths] * len(sequences)
    if len(lengths) != len(sequences):
        raise DataError(f"there are {len(lengths)} prompt_lengths for {len(sequences)} sequences; give one for each")
    for index, (length, ids) in enumerate(zip(lengths, sequences, strict=True)):
        if type(length) is not int or not 1 <= length <= len(ids):
            raise DataError(
                f"the prompt length of sequence {index} is {length}; use a whole number from 1, since the first token "
                f"has no probability, to the sequence's length of {len(ids)}"
            )
    return lengths


def balanced(lengths: Sequence[int], count: int) -> list[list[int]]:
    """The indices of `lengths` in `count` rows. The longest goes first, and each goes into the emptiest row."""
    rows: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, row) for row in range(count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        load, row = loads[0]
        heapq.heapreplace(loads, (load + lengths[index], row))
        rows[row].append(index)
    return rows


def _longest_row(lengths: Sequence[int], count: int) -> int:
    return max(sum(lengths[index] for index in row) for row in balanced(lengths, count))


def rows_needed(lengths: Sequence[int], capacity: int) -> int:
    """The fewest with which `balanced` stays within the capacity. More rows never make the longest one longer."""
    low, high = max(math.ceil(sum(lengths) / capacity), 1), max(len(lengths), 1)
    return bisect.bisect_left(range(high), True, low, key=lambda count: _longest_row(lengths, count) <= capacity)


def _row(sequences: list[Tensor], prompts: list[int], padding: Padding) -> Batch:
    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat([torch.zeros(0, dtype=torch.int64), *parts])

    positions = [torch.arange(len(ids) - 1) for ids in sequences]
    row = {
        "tokens": joined([ids[:-1] for ids in sequences]),
        "labels": joined([ids[1:] for ids in sequences]),
        "position_ids": joined(positions),
        "loss_mask": joined([own >= prompt - 1 for own, prompt in zip(positions, prompts, strict=True)]),
        "segment_ids": joined([torch.full_like(own, number) for number, own in enumerate(positions, 1)]),
    }
    return pad_rows([row], padding)


def pack(sequences: list[Tensor], prompts: list[int], capacity: int, temperature: float, config: Any) -> Packed:
    """All ranks must call it. Those that share a copy of the model must give the same arguments."""
    lengths = [len(ids) - 1 for ids in sequences]
    scored = [len(ids) - prompt for ids, prompt in zip(sequences, prompts, strict=True)]
    capacity = max([capacity, *lengths])
    digest = hashlib.sha256(repr((lengths, prompts, capacity, float(temperature))).encode())
    for ids in sequences:
        digest.update(ids.numpy().tobytes())
    own = digest.digest(), rows_needed(lengths, capacity), sum(scored), len(sequences)
    replicas = set(ranks.gather_on_all((parallel_state.get_group("dp").rank, *own)))
    if len(replicas) != len({replica[0] for replica in replicas}):
        raise DataError(
            "ranks that share one copy of the model were given different sequences, prompt_lengths, temperature or "
            "micro_batch_tokens; choose a rank's input by parallel_state.get_data_parallel_rank(), and not by its "
            "global rank"
        )
    *_, counts, tokens, sequence_counts = zip(*replicas, strict=True)

    # An interleaved pipeline runs its micro-batches in groups.
    is_interleaved = (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1) > 1
    group = config.microbatch_group_size_per_vp_stage or parallel_state.get_group("pp").size if is_interleaved else 1
    count = math.ceil(max(counts) / group) * group
    tp, cp = (parallel_state.get_group(axes).size for axes in ("tp", "cp"))
    padding = Padding(math.lcm(8, 2 * tp * cp))
    if not config.variable_seq_lengths:  # then all rows of all ranks have one length
        padding = Padding(padding.length_for(max(ranks.gather_on_all(_longest_row(lengths, count)))))
    micro_batches = [
        MicroBatch(row, [scored[i] for i in row], _row([sequences[i] for i in row], [prompts[i] for i in row], padding))
        for row in balanced(lengths, count)
    ]
    return Packed(micro_batches, sum(tokens), sum(sequence_counts))
