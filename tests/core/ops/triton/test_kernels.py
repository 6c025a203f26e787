"""Each Triton kernel against its plain version, in outputs and gradients, on odd sizes and strided inputs."""

import functools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_npu.core.ops.adamw import AdamWState, AdamWStep, PlainAdamW
from megatron_npu.core.ops.cases import CASES, TOLERANCES, TORCH_CASES, outputs_and_grads
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.ops.cross_entropy import VocabularyShare
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.rotary import HeadNorms
from tests.core.ops import losses, routings
from tests.core.ops.triton.harness import interpreted, needs_triton
from tests.models import assert_close

pytestmark = needs_triton
few = settings(max_examples=12)
dtypes, small = st.sampled_from([torch.float32, torch.float16]), st.integers(1, 3)


def draw(*shapes, dtype, strided=False):
    """If `strided`, every axis of each tensor has gaps."""
    generator, step = torch.Generator().manual_seed(0), 1 + strided
    wholes = (torch.randn([size * step for size in shape], generator=generator).to(dtype) for shape in shapes)
    return [whole[(slice(None, None, step),) * whole.dim()].requires_grad_() for whole in wholes]


def joined(results):
    return torch.cat([result.flatten() for result in results])


def check(run, inputs, launches):
    """`run` takes the kernels first. The plain side is level 0's, in float64."""
    dtype, wide = inputs[0].dtype, [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    with counted() as counts:
        found = outputs_and_grads(functools.partial(run, choose_kernels(dtype)), inputs)
    assert [name.removeprefix("triton ") for name in counts.launches if name.startswith("triton")] == launches
    expected = outputs_and_grads(functools.partial(run, choose_kernels(level=0)), wide)
    tolerance = max(TOLERANCES[x.dtype] for x in inputs)
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        scale = theirs.abs().max().clamp(min=1) if theirs.numel() else 1
        assert_close(ours.double(), theirs, f"result {index}", tolerance, scale)


def check_grouped(counts, inner, outer, transposed, strided, dtype, total_dtype):
    shapes = (
        (sum(counts), inner),
        (sum(counts), outer),
        (len(counts), *((outer, inner) if transposed else (inner, outer))),
    )
    rows, grad, stored = (x.detach() for x in draw(*shapes, dtype=dtype, strided=strided))
    weights = stored.mT if transposed else stored

    def groups():
        return RowGroups(torch.tensor(counts, dtype=torch.int32), rows.device)

    def weight_grad(kernels, total, rows, grad):
        kernels.grouped.add_weight_grad_(total := total.clone(), rows, grad, groups())
        return total

    matmul, summed = ["grouped_matmul"] * any(counts), ["grouped_weight_grad"] * any(counts)
    check(lambda kernels, *inputs: kernels.grouped.forward(*inputs, groups()), [rows, weights], matmul)
    check(lambda kernels, *inputs: kernels.grouped.input_grad(*inputs, groups()), [grad, weights], matmul)
    check(weight_grad, [weights.to(total_dtype or dtype), rows, grad], summed)
    exact = weight_grad(choose_kernels(level=0), *(x.double() for x in (weights, rows, grad)))
    assert_close(weight_grad(choose_kernels(), weights.float(), rows, grad), exact, "the sum, which is never rounded")


@few
@given(
    st.lists(st.just(0) | st.integers(1, 9), min_size=1, max_size=5),
    *(st.integers(1, 20), st.integers(1, 20), st.booleans(), st.booleans(), dtypes),
    st.sampled_from([None, torch.float32]),
)
@example([0, 0], 3, 3, False, False, torch.float16, None)
@example([129, 0, 128, 1, 0], 131, 133, True, False, torch.float16, torch.float32)  # more than a tile each way
@example([0, 65, 3], 67, 70, False, True, torch.float32, None)
def test_grouped_products(counts, inner, outer, transposed, strided, dtype, total_dtype):
    interpreted(1, check_grouped, counts, inner, outer, transposed, strided, dtype, total_dtype)


def check_swiglu(leading, width, weights_dtype, strided, dtype):
    inputs = draw((*leading, 2 * width), dtype=dtype, strided=strided)
    inputs += draw((*leading, 1), dtype=weights_dtype, strided=strided) if weights_dtype else []
    launches = ["swiglu", "swiglu_backward"] * (0 not in leading)
    check(lambda kernels, *inputs: kernels.swiglu(*inputs), inputs, launches)

    def by_hand(kernels, grad, hidden, weights=None):
        return joined(
            part.to(grad.dtype) for part in kernels.swiglu.backward(grad, hidden, weights) if part is not None
        )

    check(by_hand, [x.detach() for x in draw((*leading, width), dtype=dtype, strided=strided) + inputs], launches[1:])


@few
@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=2), st.integers(1, 9), st.none() | dtypes, st.booleans(), dtypes
)
@example([11], 300, torch.float32, False, torch.float16)
def test_swiglu(leading, width, weights_dtype, strided, dtype):
    interpreted(1, check_swiglu, leading, width, weights_dtype, strided, dtype)


def check_norm(leading, width, weight_dtype, strided, dtype):
    x, residual = draw((*leading, width), (*leading, width), dtype=dtype, strided=strided)
    (weight,), launches = draw((width,), dtype=weight_dtype, strided=strided), ["add_rms_norm", "add_rms_norm_backward"]
    check(lambda kernels, *inputs: kernels.rms_norm(*inputs, 0.1), [x, weight], launches)
    check(lambda kernels, *inputs: joined(kernels.rms_norm.of_sum(*inputs, 0.1)), [x, residual, weight], launches)
    check(lambda kernels, *inputs: kernels.rms_norm.of_sum(*inputs, 0.1)[0], [x, residual, weight], launches)


@few
@given(st.lists(small, min_size=1, max_size=3), st.integers(1, 40), dtypes, st.booleans(), dtypes)
@example([9], 300, torch.float32, False, torch.float16)
def test_rms_norm(leading, width, weight_dtype, strided, dtype):
    interpreted(1, check_norm, leading, width, weight_dtype, strided, dtype)


def check_a_program_of_the_norm_takes_several_rows():
    inputs = draw((515, 1025), (1025,), dtype=torch.float32)
    check(lambda kernels, *inputs: kernels.rms_norm(*inputs, 0.1), inputs, ["add_rms_norm", "add_rms_norm_backward"])


@pytest.mark.slow
def test_rms_norm_of_more_rows_than_programs():
    interpreted(1, check_a_program_of_the_norm_takes_several_rows)


def check_rotary(sizes, pairs, rest, per_sequence, scale, is_normed, strided, dtype):
    (length, batch, groups, heads), width = sizes, 2 * pairs + rest
    (angles,) = draw((length, batch if per_sequence else 1, 1, pairs), dtype=torch.float32)
    tables = [table(3 * angles.detach().repeat(1, 1, 1, 2)) for table in (torch.cos, torch.sin)]

    def in_one(kernels, mixed, cos, sin, *weights):
        norms = HeadNorms(kernels.rms_norm, *weights, 0.1) if weights else None
        return joined(kernels.rotary.split_norm_rotate(mixed, norms, cos, sin, scale))

    mixed, *weights = draw(
        (length, batch, groups, heads + 2, width), *[(width,)] * 2 * is_normed, dtype=dtype, strided=strided
    )
    check(in_one, [mixed, *tables, *weights], ["norm_rope"] * 2 + ["norm_rope_backward"] * 2)
    (wider,) = draw((length, batch, heads, width + 3), dtype=dtype, strided=strided)
    check(lambda kernels, x, *tables: kernels.rotary(x[..., 3:], *tables, scale), [wider, *tables], ["norm_rope"] * 2)


@few
@given(
    *(st.tuples(small, small, small, small), st.integers(1, 5), st.integers(0, 3), st.booleans()),
    *(st.sampled_from([1, 1.3]), st.booleans(), st.booleans(), dtypes),
)
@example((5, 2, 2, 3), 64, 0, False, 1, True, False, torch.float16)
def test_qkv_split_norm_and_rope(sizes, pairs, rest, per_sequence, scale, is_normed, strided, dtype):
    interpreted(1, check_rotary, sizes, pairs, rest, per_sequence, scale, is_normed, strided, dtype)


def check_permutation(problem, dtype):
    with counted() as counts:
        problem.check(choose_kernels().permutation, dtype, TOLERANCES[dtype])
    kernels = {f"triton {name}" for name in ("count_slots", "sort_slots", "dispatch", "combine")}
    assert kernels <= set(counts.launches) or problem.tokens == 0


@few
@given(routings.problems, dtypes)
@example(routings.Problem(3, 12, 11, width=1030, dropping="padded"), torch.float16)
def test_dispatch_and_combine(problem, dtype):
    interpreted(1, check_permutation, problem, dtype)


def check_long_sort():
    experts, weights = torch.randint(4, (1500, 3), dtype=torch.int32), torch.rand(1500, 3)
    ours, plain = choose_kernels().permutation, choose_kernels(level=0).permutation
    assert torch.equal(ours.count(experts, 4, sequences=3), plain.count(experts, 4, sequences=3))
    routing = routings.Routing(experts, weights, ours.count(experts, 4)[0, :3], has_empty_slots=True)
    (found, found_weights), (expected, expected_weights) = ours.sort(routing), plain.sort(routing)
    assert torch.equal(found.places, expected.places) and torch.equal(found_weights, expected_weights)


def test_sorting_more_slots_than_one_block():
    interpreted(1, check_long_sort)


def check_logits(width, size, strided, dtype):
    generator = torch.Generator().manual_seed(width)
    logits = (30 + 3 * torch.randn(3, width + strided, generator=generator)).to(dtype)[:, :width]
    labels = torch.randint(size, (6,), generator=generator)[::2]
    logits[0, : labels[0]] = -torch.inf  # as a user's mask leaves them
    wide = logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(wide[:, :size], labels, reduction="none")
    found, divisor = choose_kernels().cross_entropy.of_logits_(logits, labels, VocabularyShare(size, width))
    assert_close(found[:, 0], expected, "the loss", 1e-5, scale=30)
    assert_close(logits / divisor, torch.autograd.grad(expected.sum(), wide)[0], "the gradient", TOLERANCES[dtype], 1)


@few
@given(st.integers(2, 40), st.integers(0, 1), st.booleans(), dtypes)
@example(70_001, 3, True, torch.float16)  # several blocks, and a sum beyond the range of fp16
def test_cross_entropy(width, padding, strided, dtype):
    interpreted(1, check_logits, width, width - padding, strided, dtype)


def test_cross_entropy_of_a_split_vocabulary():
    interpreted(2, losses.compare_all, choose_kernels, [torch.float16], [12, 5, 10, 11])


def check_adamw(sizes, grad_dtype, has_copy, maximize):
    def run(kernel):
        params, grads, means, squares = (
            [x.detach() for x in draw(*[(n,) for n in sizes], dtype=torch.float32)] for _ in range(4)
        )
        grads, squares = [x.cos().to(grad_dtype) for x in grads], [x.square() for x in squares]
        copies = [torch.zeros(n, dtype=torch.float16) if has_copy else None for n in sizes]
        for number in (1, 2):
            step = AdamWStep(number, 0.3, (0.8, 0.9), 0.1, 0.2, grad_factor=0.25, maximize=maximize)
            kernel.step_(AdamWState(params, grads, means, squares, copies=copies), step)
        assert not has_copy or all(torch.equal(copy, x.half()) for copy, x in zip(copies, params, strict=True))
        return joined([*params, *means, *squares])

    with counted() as counts:
        found = run(choose_kernels().adamw)
    assert counts.launches.count("triton adamw") == 2 * len(sizes)
    assert_close(found, run(PlainAdamW()), "the weights and moments", 1e-6)


@few
@given(st.lists(st.integers(1, 9) | st.just(4099), min_size=1, max_size=2), dtypes, st.booleans(), st.booleans())
def test_adamw(sizes, grad_dtype, has_copy, maximize):
    interpreted(1, check_adamw, sizes, grad_dtype, has_copy, maximize)


def check_cases():
    return {case.name: case.error("cpu", torch.float16) for case in (*CASES, *TORCH_CASES)}


def test_the_cases_of_doctor():
    (errors,) = interpreted(1, check_cases)
    assert max(errors.values()) < TOLERANCES[torch.float16], errors
