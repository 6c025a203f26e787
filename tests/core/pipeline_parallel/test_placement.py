"""Which rank holds which stage and which layers. No process is started."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.runtime.groups import GroupOptions, communicators_of
from megatron_npu.core.runtime.stage_placement import StagePlacement, VShapedPlacement
from megatron_npu.core.runtime.topology import Topology


@given(st.sampled_from([StagePlacement, VShapedPlacement]), st.integers(2, 16), st.integers(1, 5), st.integers(1, 3))
def test_each_stage_has_one_holder_and_each_layer_one_stage(kind, ranks, chunks, depth):
    placement = kind(ranks, chunks)
    stages = range(placement.last_stage + 1)
    assert sorted(stage for rank in range(ranks) for stage in placement.stages_of(rank)) == list(stages)
    assert all(placement.stage(placement.rank_of(stage), placement.chunk_of(stage)) == stage for stage in stages)
    assert placement.split_layers(ranks * chunks * depth) == [range(n * depth, (n + 1) * depth) for n in stages]


@pytest.mark.parametrize(
    ("kind", "stages", "layers", "embedding_groups"),
    [
        (StagePlacement, [[0, 3], [1, 4], [2, 5]], [1, 2, 3, 1, 2, 3], [(0, 2)]),
        (VShapedPlacement, [[0, 5], [1, 4], [2, 3]], [1, 2, 3, 3, 2, 1], [(0,)]),
    ],
)
def test_layers_and_the_embedding_group_follow_the_placement(kind, stages, layers, embedding_groups):
    placement = kind(ranks=3, chunks=2)
    assert [placement.stages_of(rank) for rank in range(3)] == stages
    assert list(map(len, placement.split_layers(12, first=2, last=6))) == layers
    members = communicators_of(Topology(3, pp=3), GroupOptions(), placement)["embedding"].members
    assert list(members) == embedding_groups
