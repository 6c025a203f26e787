import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_npu.core.dist_checkpointing import ShardedObject, ShardedTensor
from megatron_npu.core.dist_checkpointing.boxes import boxes_of, find_miscovered
from megatron_npu.core.dist_checkpointing.mapping import is_main_replica
from tests.core.dist_checkpointing.helpers import box, refusal

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def region(offset, shape):
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))


def tiling(random, offset, shape, depth=4):
    cuttable = [axis for axis, size in enumerate(shape) if size > 1]
    if not cuttable or not depth:
        return [(tuple(offset), tuple(shape))]
    axis = random.choice(cuttable)
    cut = random.randrange(1, shape[axis])
    first, second, moved = list(shape), list(shape), list(offset)
    first[axis], second[axis], moved[axis] = cut, shape[axis] - cut, offset[axis] + cut
    return tiling(random, offset, first, depth - 1) + tiling(random, moved, second, depth - 1)


@settings(max_examples=150)
@given(shapes, st.randoms(use_true_random=True), st.integers(0, 2), st.integers(0, 2))
def test_the_coverage_check_agrees_with_counting_each_element(shape, random, dropped, added):
    origin = (0,) * len(shape)
    parts = tiling(random, origin, shape)
    random.shuffle(parts)
    parts = parts[dropped:] + [random.choice(tiling(random, origin, shape)) for _ in range(added)]
    counts = torch.zeros(shape, dtype=torch.int64)
    for part in parts:
        counts[region(*part)] += 1
    wrong = [tuple(index) for index in (counts != 1).nonzero().tolist()]
    assert find_miscovered((origin, shape), parts) == ((wrong[0], counts[wrong[0]]) if wrong else None)


@given(shapes, st.data())
def test_a_flat_range_becomes_few_views_of_the_right_elements(shape, data):
    total = math.prod(shape)
    start = data.draw(st.integers(0, total))
    stop = data.draw(st.integers(start, total))
    flat = torch.arange(start, stop)
    shard = ShardedTensor.from_rank_offsets_flat(
        "w", flat, shape, (0, 1, 2), prepend_axis_num=1, flattened_range=slice(start, stop)
    )
    boxes = boxes_of(shard)
    numbered = torch.arange(-total, total).view(2, *shape)
    for each in boxes:
        assert torch.equal(each.data, numbered[region(each.offset, each.data.shape)])
        each.data.fill_(-1)
    assert (flat == -1).all()
    assert len(boxes) <= max(1, 2 * len(shape) - 1)


def test_rank_offsets_give_the_global_place():
    shard = ShardedTensor.from_rank_offsets("w", torch.ones(2, 3), (0, 2, 5), (2, 1, 4), prepend_axis_num=1)
    assert (shard.global_shape, shard.global_offset, shard.axis_fragmentations) == ((5, 2, 12), (2, 0, 3), (5, 1, 4))
    assert shard.global_slice() == (2, slice(0, 2), slice(3, 6))
    assert ShardedObject("rng", None, (2, 4), (0, 3)).unique_key == "rng/shard_0.3_2.4"
    assert [is_main_replica(each) for each in (0, (0, 0, 0), 1, (0, 0, 1))] == [True, True, False, False]


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: box("w", torch.ones(2), [3], [2]), "outside"),
        (lambda: box("w", torch.ones(2), [2, 1], [0, 0]), "number of axes"),
        (lambda: ShardedTensor("w", torch.ones(2), torch.int64, (2,), (2,), (0,), None), "does not fit"),
        (lambda: ShardedTensor.from_rank_offsets("w", torch.ones(2), (0, 2, 2)), "rank offset"),
        (lambda: box("w", torch.ones(2), [2], [0], flattened_range=slice(1, 3)), "flattened_range"),
        (lambda: ShardedObject("o", 1, (2,), (2,)), "outside"),
    ],
)
def test_an_inconsistent_record_is_refused(build, cause):
    assert cause in refusal(build)
