import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core import parallel_state
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.errors import ConfigError
from tests.launcher import run_on_ranks


def test_groups_are_megatrons():
    topology = Topology(16, tp=2, pp=2, ep=2)
    assert topology.groups("tp")[:2] == [[0, 1], [2, 3]]
    assert topology.groups("dp")[:2] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert topology.groups("pp")[1] == [1, 9]
    assert topology.groups("ep")[:3] == [[0, 2], [1, 3], [4, 6]]
    assert topology.groups("edp")[:2] == [[0, 4], [1, 5]]
    assert topology.groups("etp-ep")[1] == [4, 5, 6, 7]


@given(*[st.integers(1, 3)] * 5)
def test_each_kind_of_group_holds_every_rank_once_and_experts_stay_on_their_stage(tp, pp, cp, ep, etp):
    topology = Topology(tp * pp * cp * ep * etp, tp, pp, cp, ep, etp)
    for axes in ("tp", "dp-cp", "tp-pp", "edp", "etp-ep"):
        assert sorted(rank for group in topology.groups(axes) for rank in group) == list(range(topology.world_size))
    assert topology.groups("etp-ep-edp") == topology.groups("tp-cp-dp")


def test_sizes_must_divide_the_world():
    with pytest.raises(ConfigError, match=r"--expert-model-parallel-size 4; start a multiple of 8"):
        Topology(4, tp=2, ep=4)


def getters():
    parallel_state.initialize_model_parallel(2, context_parallel_size=2, expert_model_parallel_size=2)
    ranks = dist.get_process_group_ranks(parallel_state.get_data_parallel_group(with_context_parallel=True))
    places = (parallel_state.get_context_parallel_rank(), parallel_state.get_expert_tensor_parallel_rank())
    return ranks, places, parallel_state.get_data_parallel_world_size()


def test_the_getters_follow_the_topology():
    assert run_on_ranks(4, getters)[1:3] == [([1, 3], (0, 1), 1), ([0, 2], (1, 0), 1)]
