import collections
import math

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.transformer.activation import Activation
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError
from tests.core.ops.npu.harness import needs_wheel, stand_in_npu
from tests.core.ops.triton.harness import interpreted, needs_triton

SWIGLU = {"gated_linear_unit": True, "activation_func": F.silu}


def clamped(gate, up, limit):
    return torch.where(gate > limit, limit, gate), torch.where(up.abs() > limit, limit * up.detach().sign(), up)


def gpt_oss(gate, up):
    gate, up = clamped(gate, up, 1.5)
    return gate / (1 + torch.exp(-1.702 * gate)) * (up + 1)


def limited_swiglu(gate, up):
    gate, up = clamped(gate, up, 1.5)
    return gate / (1 + torch.exp(-gate)) * up


CASES = {
    "gelu_tanh": (
        {"gelu_tanh": True},
        lambda g, u: g / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) * u,
    ),
    "geglu": ({"geglu": True}, lambda g, u: g / 2 * (1 + torch.erf(g / math.sqrt(2))) * u),
    "gpt_oss": ({"quick_geglu": True, "glu_linear_offset": 1.0, "activation_func_clamp_value": 1.5}, gpt_oss),
    "limit": (SWIGLU | {"activation_func_clamp_value": 1.5}, limited_swiglu),
    "offset": (SWIGLU | {"glu_linear_offset": -0.5}, lambda g, u: g * g.sigmoid() * (u - 0.5)),
    "squared_relu": ({"squared_relu": True}, lambda *halves: torch.cat([x * x * (x > 0) for x in halves], -1)),
}


def config_of(**fields):
    return TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=2, **fields)


def check_activation(name, level=2, dtype=torch.float64, **features):
    fields, formula = CASES[name]
    activation = Activation.of(config_of(**fields, features=FeatureConfig(optimization_level=level, **features)))
    torch.manual_seed(0)
    for rows, is_weighted in ((7, False), (7, True), (0, True)):
        hidden = 2 * torch.randn(rows, 12, dtype=dtype)
        hidden[:, 0], hidden[:, 7] = 1.5, -1.5  # at the limit the gradient still passes
        weights = torch.rand(rows, 1, dtype=dtype) if is_weighted else None
        inputs = [x.requires_grad_() for x in (hidden, weights) if x is not None]
        expected = formula(*hidden.chunk(2, -1)) * (weights if is_weighted else 1)
        grad = torch.randn_like(expected)
        wanted, kept = torch.autograd.grad(expected, inputs, grad), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, kept=kept: kept.append(x.numel()) or x, lambda x: x):
            result = activation(hidden, weights)
        torch.testing.assert_close((result, *torch.autograd.grad(result, inputs, grad)), (expected, *wanted))
        assert level == 0 or sum(kept) == sum(x.numel() for x in inputs)
        with torch.no_grad():
            by_hand = [x for x in activation.backward(grad, hidden, weights) if x is not None]
        torch.testing.assert_close(by_hand, [*wanted, expected])


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("name", CASES)
def test_activations_follow_their_formulas_and_keep_only_their_inputs(name, level):
    check_activation(name, level)


def launches_of_the_kinds_of_swiglu():
    with counted() as counts:
        for name in ("gpt_oss", "limit", "offset"):
            check_activation(name, dtype=torch.float32, use_fused_swiglu=True)
    return collections.Counter(counts.launches)


@needs_wheel
def test_the_kinds_of_swiglu_run_in_ascends_kernels():
    with stand_in_npu() as npu:
        launches_of_the_kinds_of_swiglu()
    assert npu.calls["npu_swiglu_backward"] == 3 * 2 * 2 and not npu.fallbacks


@pytest.mark.slow
@needs_triton
def test_the_kinds_of_swiglu_run_in_tritons_kernels():
    (launches,) = interpreted(1, launches_of_the_kinds_of_swiglu)
    assert (launches["triton swiglu"], launches["triton swiglu_backward"]) == (3 * 2, 3 * 2 * 2)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (SWIGLU | {"geglu": True}, "--swiglu and --geglu each choose"),
        ({"gelu_tanh": True, "squared_relu": True}, "--gelu-tanh and --squared-relu each choose"),
        ({"squared_relu": True, "activation_func_clamp_value": 7.0}, "clamp-value needs a gated activation"),
        ({"squared_relu": True, "gated_linear_unit": True}, "squared_relu has no gate"),
        ({"glu_linear_offset": 1.0}, "--glu-linear-offset needs a gated activation"),
        (SWIGLU | {"activation_func_clamp_value": -1.0}, "use more than 0"),
    ],
)
def test_activations_that_make_no_sense_are_refused(fields, message):
    with pytest.raises(ConfigError, match=message):
        config_of(**fields)
