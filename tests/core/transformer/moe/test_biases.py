"""Biases in the router and the experts, with GPT-OSS's activation, against the plain reference."""

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core.transformer.moe.experts import GroupedMLP
from tests.core.ops.npu.harness import needs_wheel, stand_in_npu
from tests.core.ops.npu.test_training import ALL_KERNELS, train_step
from tests.core.transformer.moe.layers import check_layer
from tests.core.transformer.moe.test_counts import one_pass
from tests.core.transformer.moe.test_layer import LAYOUTS, PATHS, SHARED
from tests.device.vector_cores import VectorCoresOnly
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import BIASED, MOE, OVERLAP, assert_close, randomize, tiny_config, use_layout
from tests.training.fp8.test_layers import FP8, ReferenceLinear

pytestmark = pytest.mark.filterwarnings("ignore:.*turns on --moe-shared-expert-overlap")
slow = pytest.mark.slow
FUSED = {"gemm_gradient_accumulation_fusion": True}
SEQUENTIAL = {"moe_grouped_gemm": False}
UNGATED = {"quick_geglu": False, "glu_linear_offset": 0.0, "activation_func_clamp_value": None}


def check_layers(cases):
    for settings, options in cases:
        check_layer(BIASED | settings, **options)


@pytest.mark.parametrize("layout", [pytest.param(x, marks=[slow] * (x != "TP=2, EP=2")) for x in LAYOUTS])
def test_every_dispatcher_also_when_experts_or_ranks_get_no_tokens(layout):
    world, sizes = LAYOUTS[layout]
    uses = {"starved": range(4)}, {"starved": [5], "lengths": (0, 3)}
    cases = [(sizes | path | SHARED | {"num_moe_experts": 8}, use) for path in PATHS.values() for use in uses]
    run_on_ranks(world, check_layers, cases)


def test_expert_tp_without_sequence_parallelism():
    run_on_ranks(2, check_layers, [({"etp": 2} | path, {}) for path in ({}, SEQUENTIAL)])


def test_zero_memory_frozen_parts_and_capacities():
    overlap, padded = OVERLAP | {"ep": 2}, {"moe_expert_capacity_factor": 1.2, "moe_pad_expert_input_to_capacity": True}
    cases = [
        (overlap | FUSED | {"moe_zero_memory": "level0"}, {"in_flight": 2}),
        (overlap | SHARED | {"moe_zero_memory": "level1"}, {"frozen": ["experts.weight"]}),
        (overlap | FUSED, {"frozen": ["experts.bias1", "router"]}),
        ({"squared_relu": True, "gated_linear_unit": False, **UNGATED}, {"frozen": ["experts.bias"]}),
        *((padded | path, {}) for path in ({}, SEQUENTIAL, overlap, {"ep": 2, **PATHS["allgather"]})),
        *(({"moe_expert_capacity_factor": 0.7} | path, {"lengths": (6,)}) for path in ({}, SEQUENTIAL, overlap)),
    ]
    run_on_ranks(2, check_layers, cases)


def waits(settings):
    return [one_pass(settings | more)["syncs"] for more in ({}, BIASED)]


@pytest.mark.parametrize("settings", [{"ep": 1}, OVERLAP], ids=["alone", "overlap"])
def test_biases_add_no_wait_for_the_device(settings):
    for without, with_biases in run_on_ranks(2, waits, settings):
        assert with_biases == without


PAIRED = OVERLAP | {"ep": 2, "moe_fb_overlap": True}
DEFERRED = {"num_layers": 4, "pp": 2, "vpp": 2, "schedules_method": "dualpipev", "dualpipev_dw_detach": True}
SHARDED = {"overlap_grad_reduce": True, "bucket_size": 500, "use_distributed_optimizer": True}


@pytest.mark.parametrize(
    ("world", "settings"),
    [
        pytest.param(2, PAIRED | {"delay_wgrad_compute": True, "overlap_moe_expert_parallel_comm": True}, id="paired"),
        pytest.param(2, DEFERRED | FUSED, id="deferred", marks=slow),
        pytest.param(4, DEFERRED | PAIRED | {"n_shared_experts": 1}, id="paired-and-deferred", marks=slow),
        pytest.param(4, DEFERRED | SEQUENTIAL | {"tp": 2}, id="sequential", marks=slow),
        pytest.param(4, {"tp": 2, "cp": 2, "moe_layer_recompute": True}, id="tp-cp", marks=slow),
    ],
)
def test_training_equals_the_reference_which_decays_no_bias(world, settings):
    run_on_ranks(world, check_training, MOE | BIASED | settings, ddp_options=SHARDED, steps=1)


def step_in_ascends_kernels(settings):
    with stand_in_npu() as npu:
        train_step(ALL_KERNELS | BIASED | settings, rule=VectorCoresOnly)
    return npu.calls, npu.fallbacks


@needs_wheel
def test_a_step_in_bf16_stays_in_ascends_kernels_and_on_its_vector_cores():
    # Rounding must not move a value across the limit, where its gradient jumps.
    settings = OVERLAP | FUSED | {"activation_func_clamp_value": 100.0}
    for calls, fallbacks in run_on_ranks(2, step_in_ascends_kernels, settings):
        assert calls["npu_swiglu_backward"] and calls["npu_grouped_matmul_add_"] and not fallbacks


def check_mxfp8():
    use_layout(config := tiny_config(**MOE | BIASED | FP8))
    experts, counts = GroupedMLP(4, config), [35, 0, 1, 4]
    whole = {name.removeprefix("experts.linear_"): x for name, x in randomize([experts]).items()}
    x, grad = torch.randn(2, sum(counts), 16, generator=torch.Generator().manual_seed(0))
    probs, outputs = torch.linspace(0.1, 1, len(x)).requires_grad_(), []
    for expert, (rows, weights) in enumerate(zip(x.split(counts), probs[:, None].split(counts), strict=True)):
        if len(rows):
            hidden = ReferenceLinear.apply(rows, whole["fc1.weight"][expert], True) + whole["fc1.bias"][expert]
            gate, up = hidden[:, :8].clamp(max=1), hidden[:, 8:].clamp(-1, 1)
            inner = F.silu(1.702 * gate) / 1.702 * (up + 1) * weights
            product = ReferenceLinear.apply(inner, whole["fc2.weight"][expert], True)
            outputs.append(product + weights * whole["fc2.bias"][expert])
    found, expected = experts(x, counts, probs)[0], torch.cat(outputs)
    assert_close(found, expected, "the output")
    ours = torch.autograd.grad(found, (probs, experts.bias1, experts.bias2), grad)
    theirs = torch.autograd.grad(expected, (probs, whole["fc1.bias"], whole["fc2.bias"]), grad)
    for own, other in zip(ours, theirs, strict=True):
        assert_close(own, other.flatten(), "a gradient")


def test_mxfp8_quantises_the_matrices_and_not_the_biases():
    run_on_ranks(1, check_mxfp8)
