"""The router, the experts and the overlap's arithmetic, each alone."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.transformer.auxiliary_loss import (
    MoEAuxLossAutoScaler,
    MTPLossAutoScaler,
    auxiliary_losses_scaled_by,
)
from megatron_npu.core.transformer.module import Float16Module
from megatron_npu.core.transformer.moe.experts import GroupedMLP
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from megatron_npu.core.transformer.moe.overlap_groups import group_cuts, reorder_blocks, split_counts
from megatron_npu.core.transformer.moe.router import TopKRouter
from megatron_npu.errors import ConfigError
from tests.models import MOE, assert_close, tiny_config


def test_a_bf16_model_counts_tokens_exactly_and_keeps_its_bias_in_fp32():
    routing = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True, "moe_router_topk": 1}
    config = tiny_config(**{**MOE, **routing, "num_moe_experts": 2}, bf16=True)
    router = TopKRouter(config)
    router.expert_bias.fill_(1.0001)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), Float16Module(config, router))
    router.weight.data.copy_(torch.eye(2, config.hidden_size))
    tokens = torch.eye(2, config.hidden_size).repeat_interleave(torch.tensor([1023, 1025]), 0).unsqueeze(1)
    model(tokens)
    with torch.no_grad():
        model(tokens[:100])
    assert router.local_tokens_per_expert.tolist() == [1023, 1025]
    finalize_model_grads([model])
    assert router.expert_bias.tolist() == pytest.approx([1.0011, 0.9991], abs=1e-6)
    assert router.local_tokens_per_expert.tolist() == [0, 0]


def test_each_auxiliary_loss_has_a_scale_of_its_own():
    output, (router_loss, mtp_loss) = torch.ones(1), (torch.ones((), requires_grad=True) for _ in range(2))
    before = MoEAuxLossAutoScaler.main_loss_backward_scale, MTPLossAutoScaler.main_loss_backward_scale
    with auxiliary_losses_scaled_by(2.0):
        MTPLossAutoScaler.set_loss_scale(3.0)
        MTPLossAutoScaler.apply(MoEAuxLossAutoScaler.apply(output, router_loss), mtp_loss).backward()
    assert (router_loss.grad, mtp_loss.grad) == (2, 3)
    assert (MoEAuxLossAutoScaler.main_loss_backward_scale, MTPLossAutoScaler.main_loss_backward_scale) == before


def test_the_handle_that_depart_returns_keeps_its_released_methods():
    layer = MoELayer(tiny_config(**{**MOE, "moe_token_dispatcher_type": "alltoall", "moe_grouped_gemm": True}))
    hidden = torch.randn(5, 2, layer.config.hidden_size)
    plain, overlapped = (layer.token_dispatcher.depart(hidden, *layer.router(hidden)) for _ in range(2))
    plain.leave(layer.experts(*plain.arrive())[0])
    overlapped.pipeline(layer.experts.kernel())
    for handle in (plain, overlapped):
        assert_close(handle.land().view_as(hidden), layer(hidden)[0], "the output")


def test_jitter_scales_the_input_in_training_only():
    router = TopKRouter(tiny_config(**MOE, moe_input_jitter_eps=0.1))
    router.weight.data.copy_(torch.eye(4, 16))
    seen = []
    router.routing = seen.append
    router(torch.ones(500, 1, 16))
    router.eval()(torch.ones(500, 1, 16))
    assert 0.9 <= seen[0].min() < 0.91 and 1.09 < seen[0].max() <= 1.1
    assert (seen[1] == 1).all()


def test_fp32_routing_in_a_bf16_layer():
    layer = MoELayer(tiny_config(**MOE, moe_router_dtype="fp32", params_dtype=torch.bfloat16))
    x = torch.randn(5, 2, 16, dtype=torch.bfloat16, requires_grad=True)
    assert torch.equal(layer.router.gating(x), x.float() @ layer.router.weight.float().T)
    output, _ = layer(x)
    output.sum().backward()
    assert output.dtype == x.grad.dtype == layer.router.weight.grad.dtype == torch.bfloat16


def test_grouped_experts_without_rows_stay_in_the_graph():
    experts = GroupedMLP(4, tiny_config(**MOE))
    rows, probs = torch.zeros(0, 16, requires_grad=True), torch.zeros(0, requires_grad=True)
    experts(rows, torch.zeros(4, dtype=torch.int64), probs)[0].sum().backward()
    assert rows.grad.shape == (0, 16) and probs.grad.shape == (0,)
    assert not experts.weight1.grad.any() and not experts.weight2.grad.any()


def test_offsets_in_place_of_counts_are_refused():
    with pytest.raises(ValueError, match="counts, not offsets"):
        GroupedMLP(4, tiny_config(**MOE))(torch.zeros(8, 16), torch.tensor([2, 4, 6, 8]))


def test_fused_gradients_add_up_in_fp32_under_megatrons_wrapper_too():
    config = tiny_config(
        **MOE, gemm_gradient_accumulation_fusion=True, params_dtype=torch.bfloat16, init_method_std=0.3
    )
    experts, rows, counts = GroupedMLP(4, config), torch.randn(9, 16).bfloat16(), torch.tensor([4, 0, 2, 3])
    with pytest.raises(ConfigError, match="main_grad"):
        experts(rows, counts)[0].sum().backward()
    for weight in experts.parameters():
        weight.main_grad, weight.grad_added_to_main_grad = torch.zeros(weight.shape), False
    experts.weight2.zero_out_wgrad = True
    for _ in range(2):
        experts(rows, counts)[0].sum().backward()
    assert all(weight.grad_added_to_main_grad and not weight.grad.any() for weight in experts.parameters())
    hidden = (rows[:4].float() @ experts.weight1.view(4, 16, 16)[0].float()).bfloat16()
    activated = torch.nn.functional.silu(hidden[:, :8]) * hidden[:, 8:]
    assert_close(experts.weight2.main_grad[:8, 0], 2 * activated.float().sum(0), "fc2's gradient", 1e-6)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(0, 1000))
def test_groups_cover_every_row_once_and_their_ends_are_smallest(experts, groups, seed):
    cuts = group_cuts(experts, groups)
    sizes = np.diff(cuts)
    assert (len(sizes), cuts[0], cuts[-1]) == (groups, 0, experts) and sizes.min() > 0
    assert groups < 3 or max(sizes[0], sizes[-1]) <= sizes[1:-1].min()
    counts = np.random.default_rng(seed).integers(0, 50, (3, experts))
    parts = split_counts(counts, cuts)
    assert parts.min() >= 0 and (parts.sum(1) == counts).all()


@given(st.permutations(range(3)), st.integers(0, 1000))
def test_reordering_blocks_is_a_stable_sort(axes, seed):
    sizes = np.random.default_rng(seed).integers(0, 4, (2, 3, 4))
    labels = [index for index in np.ndindex(sizes.shape) for _ in range(sizes[index])]
    expected = sorted(range(len(labels)), key=lambda row: [labels[row][axis] for axis in axes])
    index = reorder_blocks(sizes, tuple(axes))
    assert (list(range(len(labels))) if index is None else index.tolist()) == expected
