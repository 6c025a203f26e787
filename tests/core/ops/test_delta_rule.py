"""The delta rule by chunks and the convolution before it, against loops over tokens in float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core.ops import delta_rule
from megatron_npu.core.ops.causal_conv import causal_conv_silu
from megatron_npu.core.ops.delta_rule import gated_delta_rule
from tests.counting import watching
from tests.device.vector_cores import VectorCoresOnly
from tests.models import assert_close


def by_tokens(query, key, value, log_decay, beta, restarts, state):
    query, key = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (query, key))
    outputs = []
    for t, (q, k) in enumerate(zip(query / query.shape[-1] ** 0.5, key, strict=True)):
        state = state * log_decay[t].exp()[..., None] * ~restarts[t].view(-1, 1, 1, 1, 1)
        change = beta[t] * (value[t] - torch.einsum("bghkv,bgk->bghv", state, k))
        state = state + torch.einsum("bgk,bghv->bghkv", k, change)
        outputs.append(torch.einsum("bghkv,bgk->bghv", state, q))
    return torch.stack(outputs), state


def random_inputs(length, rate=1.0, rows=2, groups=2, heads=3, key_size=5, value_size=4):
    query, key = torch.randn(2, length, rows, groups, key_size)
    value, (decay, beta) = (
        torch.randn(length, rows, groups, heads, value_size),
        torch.rand(2, length, rows, groups, heads, 1),
    )
    return [query, key, value, -rate * decay**4, beta, torch.randn(rows, groups, heads, key_size, value_size)]


def results(function, inputs, dtype):
    inputs = [x.to(dtype).detach().requires_grad_() for x in inputs]
    outputs, generator = function(*inputs), torch.Generator().manual_seed(1)
    grads = [torch.randn(x.shape, generator=generator).to(x.dtype) for x in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, grads)]


def check_rule(inputs, restarts, chunk, dtype=torch.float32, tolerance=2e-5):
    with VectorCoresOnly():
        actual = results(lambda *x: gated_delta_rule(*x[:5], restarts, x[5], chunk), inputs, dtype)
    restarts = torch.zeros(inputs[0].shape[:2], dtype=torch.bool) if restarts is None else restarts
    expected = results(lambda *x: by_tokens(*x[:5], restarts, x[5]), inputs, torch.float64)
    names = ["output", "last state", *(f"the gradient of {x}" for x in ("q", "k", "v", "g", "beta", "the state"))]
    for name, ours, theirs in zip(names, actual, expected, strict=True):
        assert_close(ours.double(), theirs, name, tolerance)


@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_all_gradients_are_those_of_the_recurrence(seed, monkeypatch):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    monkeypatch.setattr(delta_rule, "_CPU_SPAN_ELEMENTS", choose([1, 5000, 2**20]))
    length, chunk = [1, 2, 7, 23, 37, 70][seed % 6], choose([1, 3, 8, 16, 64])
    inputs = random_inputs(length, choose([0.01, 1, 2000]), choose([1, 2]), heads=choose([1, 3]))
    restarts = torch.rand(inputs[0].shape[:2]) < 0.15 if seed % 4 else None
    check_rule(inputs, restarts, chunk, torch.float64, 1e-11)
    check_rule(inputs, restarts, chunk)


def test_keys_that_are_alike_and_a_state_that_never_decays_stay_exact():
    torch.manual_seed(0)
    query, key, value, log_decay, beta, state = random_inputs(70, rate=0, rows=1, groups=1)
    check_rule([query, key[:1] + 0.05 * key, value, log_decay, 1 - 0.01 * beta, state], None, 64, tolerance=1e-4)


def test_16_bit_inputs_are_computed_in_fp32_even_under_autocast():
    torch.manual_seed(0)
    *heads, log_decay, beta, _ = random_inputs(40)
    heads = [x.bfloat16() for x in heads]
    with torch.autocast("cpu", torch.bfloat16):
        output, state = gated_delta_rule(*heads, log_decay, beta, chunk=16)
    wide_output, wide_state = gated_delta_rule(*(x.float() for x in heads), log_decay, beta, chunk=16)
    torch.testing.assert_close((output, state), (wide_output.bfloat16(), wide_state), rtol=0, atol=0)


def test_a_further_chunk_takes_one_product_in_each_pass_and_the_host_never_waits():
    def products(chunks):
        inputs = random_inputs(4 * chunks)
        with watching() as activity:
            results(lambda *x: gated_delta_rule(*x[:5], None, x[5], 4), inputs, torch.float32)
        assert not activity.syncs
        return len(activity.order)

    products(5)  # fills a cache of constants
    assert products(15) - products(5) == 10 * 3  # forward, again, and backward


@pytest.mark.parametrize(("length", "width"), [(1, 4), (3, 4), (17, 4), (9, 1), (12, 6)])
def test_the_convolution_is_torchs_on_each_document(length, width):
    torch.manual_seed(length)
    inputs, restarts = [torch.randn(length, 2, 3, 5), torch.randn(3, 5, width)], torch.rand(length, 2) < 0.3

    def by_documents(x, weight):
        rows = []
        for row, starts in zip(x.flatten(2).permute(1, 2, 0), restarts.t(), strict=True):
            documents = (each for each in row.tensor_split(starts.nonzero()[:, 0], 1) if each.numel())
            parts = [F.conv1d(F.pad(each, (width - 1, 0)), weight.view(15, 1, -1), groups=15) for each in documents]
            rows.append(torch.cat(parts, 1))
        return (F.silu(torch.stack(rows)).permute(2, 0, 1).reshape(x.shape),)

    actual = results(lambda *x: (causal_conv_silu(*x, restarts),), inputs, torch.float32)
    for ours, theirs in zip(actual, results(by_documents, inputs, torch.float64), strict=True):
        assert_close(ours.double(), theirs, "the convolution")
