"""TransformerConfig.fp8 in single layers and small models, against the reference that works by table look-up."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core.lora import LoraConfig, apply_lora
from megatron_npu.core.ops import mxfp8
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron_npu.core.tensor_parallel.fp8 import quantized_layers, reusing_quantized_weights
from megatron_npu.core.transformer.moe.experts import GroupedMLP
from megatron_npu.errors import ConfigError
from tests.core.fsdp2.mx_reference import linear_products
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, assert_close, fill, randomize, tiny_config, tiny_gpt, use_layout

FP8 = {"fp8": "hybrid", "fp8_recipe": "mxfp8"}
WIDE = {"hidden_size": 64, "kv_channels": 32, "ffn_hidden_size": 64}


def configured(**settings):
    use_layout(config := tiny_config(**FP8 | settings))
    return config


def check_split_linears(settings):
    config = configured(**WIDE, **settings)
    group, options = config.group("tp"), {"config": config, "init_method": config.init_method, "bias": False}
    x, grad = torch.randn(2, 40, 1, 64, generator=torch.Generator().manual_seed(0))
    column = ColumnParallelLinear(64, 64, **options)
    row = RowParallelLinear(64, 64, **options, input_is_parallel=True, skip_bias_add=True)
    for layer, (of_input, of_output, of_weight) in {column: (0, 2, 0), row: (2, 0, 1)}.items():

        def own(whole, axis):
            return whole.chunk(group.size, axis)[group.rank]

        weight = randomize([layer])["weight"].detach()
        output, input_grad, weight_grad = linear_products(x[:, 0], weight, grad[:, 0], "HYBRID")
        weight_grad = weight_grad if config.fp8_wgrad else grad[:, 0].T @ x[:, 0]
        found, _ = layer(given := own(x, of_input).clone().requires_grad_())
        found.backward(own(grad, of_output))
        assert_close(found, own(output[:, None], of_output), "output")
        assert_close(given.grad, own(input_grad[:, None], of_input), "input gradient")
        assert_close(layer.weight.grad, own(weight_grad, of_weight), "weight gradient")
    with pytest.raises(ConfigError, match="16 features of a linear layer's outputs"):
        ColumnParallelLinear(64, 64, **options, stride=2)
    with pytest.raises(ConfigError, match="48 features of a linear layer's inputs"):
        RowParallelLinear(96, 64, **options, input_is_parallel=True, skip_bias_add=True)


@pytest.mark.parametrize("settings", [{}, {"fp8_wgrad": False}, {"use_ascend_mc2": True}], ids=str)
def test_split_linears_equal_the_reference_on_whole_matrices(settings):
    run_on_ranks(2, check_split_linears, {"tp": 2, **settings})


class ReferenceLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, quantizes_weight_grad):
        ctx.factors, ctx.quantizes_weight_grad = (x, weight), quantizes_weight_grad
        return linear_products(x, weight, x.new_zeros(len(x), len(weight)), "HYBRID")[0].float()

    @staticmethod
    def backward(ctx, grad):
        _, input_grad, weight_grad = linear_products(*ctx.factors, grad, "HYBRID")
        return input_grad.float(), weight_grad.float() if ctx.quantizes_weight_grad else grad.T @ ctx.factors[0], None


def check_experts(has_adapters, fp8_wgrad):
    config, counts = configured(**MOE, fp8_wgrad=fp8_wgrad), [35, 0, 1, 4]
    experts = GroupedMLP(4, config)
    if has_adapters:
        apply_lora(experts, LoraConfig(["linear_fc1", "linear_fc2"], 4, 8))
    randomize([experts])
    x, grad = torch.randn(2, sum(counts), 16, generator=torch.Generator().manual_seed(0))
    kernel, wanted = experts.kernel(), [x.requires_grad_(), *(p for p in experts.parameters() if p.requires_grad)]

    def project(weight, rows, expert):
        output = ReferenceLinear.apply(rows, weight.matrices(weight.parameter)[expert].T, fp8_wgrad)
        if not has_adapters:
            return output
        a, b, scale = weight.adapter
        return output + scale * rows @ a[expert].T @ b[expert].T

    def expert(index, rows):
        gate, up = project(kernel.fc1, rows, index).chunk(2, -1)
        return project(kernel.fc2, F.silu(gate) * up, index)

    expected = torch.cat([expert(index, rows) for index, rows in enumerate(x.split(counts)) if len(rows)])
    found, _ = experts(x, counts)
    for ours, theirs in zip(*([y, *torch.autograd.grad(y, wanted, grad)] for y in (found, expected)), strict=True):
        assert_close(ours, theirs, "a result", 1e-4)


@pytest.mark.parametrize(("has_adapters", "fp8_wgrad"), [(False, True), (False, False), (True, True)])
def test_experts_equal_the_reference_and_their_adapters_are_not_quantised(has_adapters, fp8_wgrad):
    run_on_ranks(1, check_experts, has_adapters, fp8_wgrad)


def check_dense_adapter():
    config = configured()
    model = torch.nn.ModuleDict({"fc": ColumnParallelLinear(40, 8, config=config, init_method=config.init_method)})
    apply_lora(model, LoraConfig(["fc"], 4, 8))
    randomize([model])
    layer, x, grad = model.fc, torch.randn(5, 40, requires_grad=True), torch.randn(5, 8)
    a, b = layer.lora.a, layer.lora.b
    expected = ReferenceLinear.apply(x, layer.weight, True) + layer.bias + 2 * x @ a.T @ b.T
    for ours, theirs in zip(
        *([y, *torch.autograd.grad(y, (x, a, b), grad)] for y in (layer(x)[0], expected)), strict=True
    ):
        assert_close(ours, theirs, "a result")


def test_a_dense_adapter_is_not_quantised():
    run_on_ranks(1, check_dense_adapter)


def quantized_names(settings):
    model = tiny_gpt(configured(**MOE | settings))
    layers = set(quantized_layers(model))
    return [name.replace("decoder.layers.", "") for name, module in model.named_modules() if module in layers]


def test_which_linears_are_quantised():
    attention = ["self_attention.linear_qkv", "self_attention.linear_proj"]
    shared = {"num_layers": 1, "moe_shared_expert_intermediate_size": 8, "shared_expert_gate": True}
    in_shared = ["mlp.shared_experts.linear_fc1", "mlp.shared_experts.linear_fc2"]
    padded = {"num_layers": 5, "noop_layers": (0,), "first_last_layers_bf16": True, "num_layers_at_end_in_bf16": 2}
    for settings, layer, names in [
        (shared, 0, [*attention, "mlp.experts", *in_shared]),
        (shared | {"use_gmm_fp8": False}, 0, [*attention, *in_shared]),
        (shared | {"use_gmm_fp8": False, "moe_grouped_gemm": False}, 0, [*attention, *in_shared]),
        (padded, 2, [*attention, "mlp.experts"]),
        (shared | {"fp8": None}, 0, []),
    ]:
        assert set(run_on_ranks(1, quantized_names, settings)[0]) == {f"{layer}.{name}" for name in names}
    (names,) = run_on_ranks(1, quantized_names, {**MLA, "num_layers": 1, "mtp_num_layers": 1})
    assert len(names) == 2 * 6 + 1 and {"0.self_attention.linear_kv_down_proj", "mtp.layers.0.eh_proj"} < set(names)


@contextlib.contextmanager
def counting_weights(model):
    """Yields a list with the number of elements of each call of the quantiser on a weight."""
    storages, sizes, quantize = {p.untyped_storage().data_ptr() for p in model.parameters()}, [], mxfp8.rounded

    def counted(tensor, kind):
        sizes.extend([tensor.numel()] * (tensor.untyped_storage().data_ptr() in storages))
        return quantize(tensor, kind)

    with mock.patch.object(mxfp8, "rounded", counted):
        yield sizes


def check_own_loop():
    model, tokens = tiny_gpt(configured(**MOE)), torch.arange(8)[None]

    def losses():
        return model(tokens, None, None, labels=tokens).detach()

    for scope in (contextlib.nullcontext, reusing_quantized_weights):
        for seed in range(2):
            weights = randomize([fresh := tiny_gpt(configured(**MOE, fp8_requantize_weights=True))], seed)
            for ours, theirs in zip(model.parameters(), fresh.parameters(), strict=True):
                ours.data.copy_(theirs)  # which leaves the version as it is
            with scope():
                assert torch.equal(losses(), fresh(tokens, None, None, labels=tokens))
    with reusing_quantized_weights(), counting_weights(model) as sizes:
        before, count = losses(), len(sizes)
        assert torch.equal(losses(), before) and len(sizes) == count == 8
        fill(model, {name: 2 * whole for name, whole in weights.items()})
        inside = losses()
    assert torch.equal(inside, losses()) and not torch.equal(inside, before)


def test_a_program_with_its_own_loop_never_gets_old_weights():
    run_on_ranks(1, check_own_loop)


def check_runs_of_experts():
    experts = GroupedMLP(4, configured(**MOE))
    kernel, rows = experts.kernel(), torch.randn(12, 16)
    stack = kernel.fc1.matrices(experts.weight1.detach())
    runs = [slice(*ends) for ends in itertools.combinations(range(5), 2)]

    def products():
        for run in runs:
            groups = RowGroups([12 // len(stack[run])] * len(stack[run]), rows.device)
            yield from (
                each(rows, stack[run], groups) for each in (kernel.products.forward, kernel.products.input_grad)
            )

    expected = list(products())
    with reusing_quantized_weights(), counting_weights(experts) as sizes:
        assert all(map(torch.equal, products(), expected)) and sizes == [stack.numel()] * 2


def test_any_runs_of_experts_share_one_copy():
    run_on_ranks(1, check_runs_of_experts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fp8_recipe": "delayed"}, "--fp8-recipe delayed, the default, is not supported"),
        ({"fp8_recipe": "blockwise"}, "--fp8-recipe blockwise is not supported"),
        ({"fp8": "hif8"}, "--fp8-format hif8 is not supported"),
        ({"fp8_param": True}, "fp8_param is not supported"),
        ({"fp8_reuse_quantized_weight": True, "fp8_requantize_weights": True}, "cannot be combined"),
        ({"tp": 2, "ffn_hidden_size": 96}, "48 features of --ffn-hidden-size"),
        ({"tp": 2, "kv_channels": 8}, "16 features of attention's output"),
        ({"tp": 2, "hidden_size": 32, "mtp_num_layers": 1}, "16 features of MTP's projection"),
        ({**MOE, "etp": 2}, "4 features of --moe-ffn-hidden-size"),
        ({**MLA, "mla_mm_split": True}, "--mla-mm-split would cut"),
    ],
)
def test_the_config_refuses_by_name(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config(**FP8 | WIDE | settings)
