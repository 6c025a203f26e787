"""Counting and sorting the slots by expert, and moving rows to their places and back, in one launch each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_npu.core.ops.permute import FusedPermuter, Permutation, Routing
from megatron_npu.core.ops.triton import blocks, is_here, launch, power_of_two, takes

_OP, _SLOTS_AT_A_TIME, _COLUMNS = "The token permutation", 4096, 1024


@triton.jit
def _count_slots(
    experts: tl.tensor, counts: tl.tensor, size: tl.tensor, SLOTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """One program for each expert and sequence."""
    expert, sequence, sequences = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, size // sequences, BLOCK):
        own = first + tl.arange(0, BLOCK)
        slot = (own // SLOTS * sequences + sequence) * SLOTS + own % SLOTS
        found += (tl.load(experts + slot, mask=own < size // sequences, other=-1) == expert).to(tl.int32)
    tl.store(counts + sequence * tl.num_programs(0) + expert, tl.sum(found, 0))


@triton.jit
def _sort_slots(
    experts: tl.tensor,
    weights: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    row_weights: tl.tensor,
    size: tl.tensor,
    capacity: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program for each expert numbers its slots in order. A further one marks the empty slots."""
    expert = tl.program_id(0)
    if capacity is None:
        each = tl.arange(0, BLOCK_EXPERTS)
        next_row = tl.sum(tl.load(counts + each, mask=each < expert, other=0), 0)
    else:
        next_row = expert * capacity
    for first in range(0, size, BLOCK):
        slot = first + tl.arange(0, BLOCK)
        is_own = tl.load(experts + slot, mask=slot < size, other=-1) == expert
        row = next_row + tl.cumsum(is_own.to(tl.int32), 0) - 1
        tl.store(places + slot, tl.where(expert < EXPERTS, row, -1), mask=is_own)
        tl.store(row_weights + row, tl.load(weights + slot, mask=is_own), mask=is_own & (expert < EXPERTS))
        next_row += tl.sum(is_own.to(tl.int32), 0)


@triton.jit
def _dispatch(
    tokens: tl.tensor, places: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """A token is read once, and written to each of its rows."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(tokens + token * WIDTH + column, mask=column < WIDTH)
    for slot in tl.range(0, SLOTS, loop_unroll_factor=8):
        row = tl.load(places + token * SLOTS + slot).to(tl.int64)
        tl.store(rows + row * WIDTH + column, value, mask=(column < WIDTH) & (row >= 0))


@triton.jit
def _combine(
    rows: tl.tensor, places: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.range(0, SLOTS, loop_unroll_factor=8):
        row = tl.load(places + token * SLOTS + slot).to(tl.int64)
        total += tl.load(rows + row * WIDTH + column, mask=(column < WIDTH) & (row >= 0), other=0.0).to(tl.float32)
    tl.store(tokens + token * WIDTH + column, total, mask=column < WIDTH)


def _move(kernel: object, source: Tensor, places: Tensor, target: Tensor) -> Tensor:
    (tokens, slots), width = places.shape, source.shape[1]
    block = power_of_two(width, _COLUMNS)
    launch(kernel, (tokens, blocks(width, block)), source.contiguous(), places, target, width, slots, block)
    return target


class TritonPermuter(FusedPermuter):
    name = "Triton"

    def count(self, experts: Tensor, num_experts: int, sequences: int = 1) -> Tensor:
        if not (is_here(experts) and 0 < experts.numel() < 2**30 and sequences < 2**16):
            return super().count(experts, num_experts, sequences)
        counts, size = experts.new_empty(sequences, num_experts, dtype=torch.int32), experts.numel()
        sizes = size, experts.shape[1], power_of_two(size, _SLOTS_AT_A_TIME, 128)
        launch(_count_slots, (num_experts, sequences), experts.contiguous(), counts, *sizes, num_warps=8)
        return counts

    def sort(self, routing: Routing) -> tuple[Permutation, Tensor]:
        experts, weights, has_gaps = routing.experts.contiguous(), routing.weights.detach(), routing.has_empty_slots
        if not takes(_OP, weights, fewer_than_a_billion_slots=experts.numel() < 2**30):
            return super().sort(routing)
        places, count, size = torch.empty_like(experts, dtype=torch.int32), len(routing.counts), experts.numel()
        row_weights = (weights.new_zeros if has_gaps else weights.new_empty)(routing.most_rows)
        launch(
            _sort_slots,
            (count + has_gaps,),
            *(experts, weights.contiguous(), routing.counts.contiguous(), places, row_weights, size),
            routing.capacity if routing.is_padded else None,
            *(count, power_of_two(count), power_of_two(size, _SLOTS_AT_A_TIME, 128)),
            num_warps=8,
        )
        return Permutation(places, routing.most_rows, has_gaps, has_gaps), row_weights

    def spread(self, tokens: Tensor, permutation: Permutation) -> Tensor:
        if permutation.rows == 0 or not takes(_OP, tokens):
            return super().spread(tokens, permutation)
        rows = (tokens.new_zeros if permutation.has_padding else tokens.new_empty)(permutation.rows, tokens.shape[1])
        return _move(_dispatch, tokens, permutation.places, rows)

    def collect(self, rows: Tensor, permutation: Permutation) -> Tensor:
        if not takes(_OP, rows):
            return super().collect(rows, permutation)
        return _move(_combine, rows, permutation.places, rows.new_empty(len(permutation.places), rows.shape[1]))
