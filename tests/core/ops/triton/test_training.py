"""Whole training steps in Triton's kernels against the plain serial model, and what a layer costs in them."""

import pytest
import torch

from megatron_npu.core.ops.counting import counted
from megatron_npu.core.ops.kernels import FLAGS
from tests.core.ops.triton.harness import interpreted, needs_triton
from tests.core.transformer.moe import costs
from tests.core.transformer.moe.layers import check_layer
from tests.equivalence import check_training
from tests.models import MLA, MOE, OVERLAP

pytestmark = needs_triton
FUSED = {**MOE, **dict.fromkeys(FLAGS.values(), True), **costs.FUSED_GRADS}
EVERY_KERNEL = {
    *("add_rms_norm", "add_rms_norm_backward", "norm_rope", "norm_rope_backward", "swiglu", "swiglu_backward"),
    *("count_slots", "sort_slots", "dispatch", "combine", "grouped_matmul", "grouped_weight_grad"),
    *("softmax_statistics", "cross_entropy_gradient", "adamw"),
}


def kernels_of_a_step(settings, micro_batches):
    with counted() as counts:
        check_training({**FUSED, "num_layers": 1, **settings}, global_micro_batches=micro_batches, steps=1)
    return {name.removeprefix("triton ") for name in counts.launches if name.startswith("triton ")}


@pytest.mark.parametrize(
    ("world", "settings", "unused"),
    [
        (1, {}, set()),
        (2, {"ep": 2, **OVERLAP, "n_shared_experts": 1, "moe_shared_expert_overlap": True}, set()),
        (2, {"tp": 2, **MLA, "moe_router_load_balancing_type": "seq_aux_loss"}, {"norm_rope_backward"}),
    ],
    ids=["one rank", "overlap", "latent attention under TP"],
)
def test_a_step_equals_the_serial_one(world, settings, unused):
    assert interpreted(world, kernels_of_a_step, settings, 2) == [EVERY_KERNEL - unused] * world


def test_level_0_runs_no_kernel():
    assert interpreted(1, kernels_of_a_step, {"optimization_level": 0}, 1) == [set()]


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"moe_expert_capacity_factor": 0.7, "ep": 1}, {}),
        ({"moe_expert_capacity_factor": 1.2, "moe_pad_expert_input_to_capacity": True, **OVERLAP}, {"in_flight": 2}),
        ({"moe_token_dispatcher_type": "allgather"}, {"lengths": (0, 3)}),
        ({}, {"starved": (2, 3)}),
    ],
    ids=["dropped tokens", "padded", "allgather", "a rank without rows"],
)
def test_a_layer_on_awkward_routings(settings, options):
    interpreted(2, check_layer, {**FUSED, "ep": 2, **settings}, **options)


def test_a_layer_takes_at_most_45_launches_whatever_the_number_of_experts():
    few, many = (interpreted(1, costs.of_a_pass, torch.float16, {"num_moe_experts": n})[0] for n in (4, 32))
    assert few.launches == many.launches and len(few.launches) <= 45


@pytest.mark.parametrize("name", costs.SYNCS)
def test_host_syncs(name):
    world, settings, syncs = costs.SYNCS[name]
    assert [len(counts.syncs) for counts in interpreted(world, costs.of_a_pass, torch.float16, settings)] == [
        syncs
    ] * world
