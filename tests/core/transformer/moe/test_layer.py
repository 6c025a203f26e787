"""Dispatchers, overlap, shared experts and routers, each against the serial layer."""

import pytest
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.core.transformer.moe.layers import check_layer
from tests.launcher import run_on_ranks
from tests.models import OVERLAP

pytestmark = pytest.mark.filterwarnings("ignore:.*turns on --moe-shared-expert-overlap")

LAYOUTS = {"EP=2": (2, {"ep": 2}), "EP=4": (4, {"ep": 4}), "TP=2, EP=2": (4, {"tp": 2, "ep": 2})}
SEQ = {"moe_token_dispatcher_type": "alltoall_seq", "moe_permutation_async_comm": True}
PATHS = {
    "allgather": {"moe_token_dispatcher_type": "allgather"},
    "allgather, sequential": {"moe_token_dispatcher_type": "allgather", "moe_grouped_gemm": False},
    "alltoall": {},
    "alltoall, sequential": {"moe_grouped_gemm": False},
    "alltoall, overlap": OVERLAP,
    "alltoall_seq": SEQ,
    "alltoall_seq, extended": {**SEQ, "moe_tp_extend_ep": True},
    "alltoall_seq, overlap": {**SEQ, **OVERLAP, "moe_tp_extend_ep": True},
}
SHARED = {"moe_shared_expert_intermediate_size": 12, "shared_expert_gate": True}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dispatcher_also_when_experts_or_ranks_get_no_tokens(layout, path):
    world, sizes = LAYOUTS[layout]
    chosen = {**sizes, **PATHS[path]}
    run_on_ranks(world, check_layer, {**chosen, **SHARED, "num_moe_experts": 8})
    run_on_ranks(world, check_layer, {**chosen, "num_moe_experts": sizes["ep"] * sizes.get("tp", 1)})
    run_on_ranks(world, check_layer, {**chosen, "num_moe_experts": 8}, starved=[5])
    run_on_ranks(world, check_layer, {**chosen, "num_moe_experts": 8}, starved=range(4))
    run_on_ranks(world, check_layer, {**chosen, **SHARED}, lengths=(0, 3))


@pytest.mark.parametrize("level", ["disable", "level0", "level1"])
@pytest.mark.parametrize(
    "use",
    [
        {"in_flight": 3},
        {"frozen": ["experts"]},
        {"frozen": ["experts.weight1"]},
        {"frozen": ["router"], "input_grad": False},
        {"frozen": ["experts", "router"], "input_grad": False},
        {"input_grad": False},
    ],
    ids=str,
)
def test_overlap_with_frozen_parts_and_several_passes_in_flight(use, level):
    chosen = {**OVERLAP, **SHARED, "ep": 2, "moe_zero_memory": level, "gemm_gradient_accumulation_fusion": True}
    run_on_ranks(2, check_layer, chosen, **use)


@pytest.mark.parametrize(
    "router",
    [
        {"moe_router_pre_softmax": True},
        {"moe_router_pre_softmax": True, "norm_topk_prob": True, "moe_router_topk_scaling_factor": 2.5},
        {"moe_router_pre_softmax": True, "moe_router_topk": 1, "moe_apply_probs_on_input": True},
        {"moe_router_score_function": "sigmoid", "moe_router_topk": 1},
        {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True, "moe_router_dtype": "fp32"},
        {"moe_router_num_groups": 4, "moe_router_group_topk": 2, "moe_router_topk": 3, "moe_router_dtype": "fp64"},
        {"moe_router_load_balancing_type": "none"},
        {"moe_expert_capacity_factor": 0.7, "moe_router_load_balancing_type": "seq_aux_loss"},
        {"moe_expert_capacity_factor": 0.7, "moe_token_drop_policy": "position"},
        {"moe_expert_capacity_factor": 1.2, "moe_pad_expert_input_to_capacity": True},
        {"moe_expert_capacity_factor": 50.0, "moe_pad_expert_input_to_capacity": True},
        {"activation_func": F.gelu},
        {"activation_func": F.gelu, "gated_linear_unit": False},
    ],
    ids=lambda router: ",".join(f"{name.removeprefix('moe_')}" for name in router),
)
def test_routers_and_activations(router):
    for path in ("allgather", "alltoall, sequential", "alltoall, overlap"):
        run_on_ranks(2, check_layer, {**router, **PATHS[path], "ep": 2, "num_moe_experts": 8}, lengths=(6,))


def test_alltoall_seq_shares_its_capacity_over_the_tensor_ranks():
    run_on_ranks(4, check_layer, {**SEQ, "tp": 2, "ep": 2, "moe_expert_capacity_factor": 0.6})


@st.composite
def layers(draw):
    (world, sizes), path = LAYOUTS[draw(st.sampled_from(list(LAYOUTS)))], draw(st.sampled_from(list(PATHS)))
    experts = 4 * draw(st.integers(1, 3))
    topk = draw(st.integers(2, 4))
    chosen = {
        **sizes,
        **PATHS[path],
        **draw(st.sampled_from([{}, SHARED])),
        "num_moe_experts": experts,
        "moe_router_topk": topk,
        "hidden_size": 4 * draw(st.integers(2, 5)),
        "moe_ffn_hidden_size": 2 * draw(st.integers(1, 7)),
        "moe_layer_recompute": draw(st.booleans()),
        "gemm_gradient_accumulation_fusion": "sequential" not in path and draw(st.booleans()),
    }
    if "overlap" in path:
        chosen["moe_overlap_groups"] = draw(st.none() | st.integers(1, 9))
        chosen["moe_zero_memory"] = draw(st.sampled_from(["disable", "level0", "level1"]))
    lengths = [draw(st.integers(1, 9)), *draw(st.lists(st.integers(0, 9), max_size=3))]
    starved = draw(st.sets(st.integers(0, experts - 1), max_size=experts - topk))
    return world, chosen, lengths, starved, (), draw(st.integers(0, 1000))


@settings(max_examples=60)
@given(layers())
def test_drawn_shapes_and_routings(case):
    run_on_ranks(case[0], check_layer, *case[1:])
