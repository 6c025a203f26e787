"""Linears whose matmul and collective are fused, against whole matrices on one rank."""

import itertools

import pytest
import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron_npu.errors import ConfigError
from tests.counting import watching
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import MOE, assert_close, tiny_config, tiny_gpt, use_layout

MC2 = {"use_ascend_mc2": True, "num_query_groups": 4}


def linear_pair(config, hidden, inner):
    common = {"config": config, "init_method": config.init_method, "bias": False}
    row = RowParallelLinear(inner, hidden, input_is_parallel=True, skip_bias_add=False, **common)
    return ColumnParallelLinear(hidden, inner, **common), row


def check_pair(config, shape, inner, *, frozen=(), tolerance=1e-5):
    """Two micro-batches through a column and a row linear. `frozen` names what needs no gradient."""
    group, dtype, generator = parallel_state.get_group("tp"), config.params_dtype, torch.Generator().manual_seed(1)

    def draw(*size):
        return (torch.randn(size, generator=generator) / size[-1] ** 0.5).to(dtype).double().requires_grad_()

    def share(whole, axis):
        return whole.detach().chunk(group.size, axis)[group.rank]

    layers = dict(zip(("column", "row"), linear_pair(config, shape[-1], inner), strict=True))
    weights = {"column": draw(inner, shape[-1]), "row": draw(shape[-1], inner)}
    for axis, (name, layer) in enumerate(layers.items()):
        layer.weight.data.copy_(share(weights[name], axis))
        layer.weight.requires_grad_(name not in frozen).main_grad = torch.zeros(layer.weight.shape)
    for _ in range(2):
        x, grad = draw(*shape), draw(*shape)
        expected = (x @ weights["column"].t()).tanh() @ weights["row"].t()
        expected.backward(grad)
        own = share(x, 0).to(dtype, copy=True).requires_grad_("x" not in frozen)
        output = layers["row"](layers["column"](own)[0].tanh_())[0].mul_(1)  # both results may be changed in place
        output.backward(share(grad, 0).to(dtype))
        assert_close(output, share(expected, 0), "the output", tolerance)
        if "x" not in frozen:
            assert_close(own.grad, share(x.grad, 0), "the input's gradient", tolerance)
    for axis, (name, layer) in enumerate(layers.items()):
        if name not in frozen:
            actual = layer.weight.main_grad if config.gradient_accumulation_fusion else layer.weight.grad
            assert_close(actual, share(weights[name].grad, axis), f"the {name} weight's gradient", tolerance)


def check_pairs(tp):
    use_layout(tiny_config(tp=tp, **MC2))
    for is_on, fused in itertools.product((False, True), repeat=2):
        config = tiny_config(tp=tp, **{**MC2, "use_ascend_mc2": is_on}, gradient_accumulation_fusion=fused)
        check_pair(config, (3 * tp, 3, 6), 5 * tp)  # pieces of unequal length
    for frozen in (["column"], ["row"], ["x"], ["x", "column"]):
        check_pair(config, (2 * tp, 2, 6), 2 * tp, frozen=frozen)
    check_pair(config, (tp, 6), tp)  # one row each
    check_pair(config, (2049 * tp, 1, 2), tp, tolerance=1e-4)  # four pieces
    check_pair(tiny_config(tp=tp, **MC2, params_dtype=torch.float64), (2 * tp, 2, 6), tp, tolerance=1e-12)
    with pytest.raises(ConfigError, match=f"a sequence of 3 cannot be split over {tp}"):
        linear_pair(config, 4, tp)[1](torch.ones(3, tp, 1))


@pytest.mark.parametrize("tp", [2, 4])
def test_on_and_off_equal_whole_matrices(tp):
    run_on_ranks(tp, check_pairs, tp)


@pytest.mark.parametrize(
    "world, settings",
    [
        (2, {"tp": 2, **MOE, "moe_shared_expert_intermediate_size": 8, "gradient_accumulation_fusion": True}),
        (4, {"tp": 4, "add_bias_linear": True, "recompute_activation_function": True}),
    ],
)
def test_training_equals_the_serial_model(world, settings):
    run_on_ranks(world, check_training, {**settings, **MC2}, global_micro_batches=2, steps=1)


def check_reach_and_order():
    experts = {**MOE, "moe_grouped_gemm": False, "moe_shared_expert_intermediate_size": 8, "first_k_dense_replace": 1}
    config = tiny_config(tp=2, **MC2, **experts)
    use_layout(config)
    linears = {name: layer.uses_mc2 for name, layer in tiny_gpt(config).named_modules() if hasattr(layer, "uses_mc2")}
    assert any("shared_experts" in name for name in linears) and any("local_experts" in name for name in linears)
    assert linears == {name: "experts" not in name for name in linears}

    def order(layer, width):
        with watching() as activity:
            layer(torch.ones(8, 1, width))
        kinds = {"mm": "x", "_allgather_base_": "G", "_reduce_scatter_base_": "R"}
        return "".join(kinds.get(name, "") for name in activity.order)

    column, row = linear_pair(config, 4, 6)
    assert (order(column, 4), order(row, 3)) == ("GGxxx", "xxRxxR")


def test_dense_linears_work_in_pieces_and_experts_do_not():
    run_on_ranks(2, check_reach_and_order)
