"""The NPU side of each op against its formula, in outputs and gradients, inside and outside its kernel's limits."""

import dataclasses
import functools
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_npu.core.ops.adamw import AdamWState, AdamWStep
from megatron_npu.core.ops.cases import CASES, TOLERANCES, outputs_and_grads, plain_attention
from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.norm import plain_rms_norm
from megatron_npu.core.ops.rotary import PlainRotary
from tests.core.ops import losses, routings
from tests.core.ops.npu.harness import each_wheel, stand_in_npu
from tests.counting import kept_for_backward
from tests.launcher import run_on_ranks
from tests.models import assert_close

pytestmark = [each_wheel, pytest.mark.filterwarnings("ignore::megatron_npu.core.ops.npu.FallbackWarning")]
TOLERANCE = {**TOLERANCES, torch.float64: 1e-9}
dtypes = st.sampled_from(list(TOLERANCE))  # the kernels take all but the last
few = settings(max_examples=20)


@pytest.fixture
def npu(wheel):
    with stand_in_npu(wheel) as record:
        yield record


def draw(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]


def check(npu, fast, plain, inputs, kernel, taken=True, is_empty=False):
    """The results agree; and the kernel ran, or else a fallback was counted, or else there was nothing to do."""
    calls, fallbacks = npu.calls[kernel], npu.fallbacks
    wide = [x.detach().double().requires_grad_(x.requires_grad) for x in inputs]
    actual, expected = outputs_and_grads(fast, inputs), outputs_and_grads(plain, wide)
    assert actual[0].dtype == inputs[0].dtype
    tolerance = max(TOLERANCE[x.dtype] for x in inputs)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        scale = theirs.abs().max().clamp(min=1) if theirs.numel() else None
        assert_close(ours.double(), theirs, f"result {index}", tolerance, scale)
    taken = taken and all(x.dtype != torch.float64 for x in inputs)
    assert (npu.calls[kernel] > calls) == (taken and not is_empty)
    assert (npu.fallbacks != fallbacks) == (not taken and not is_empty)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_case_runs_in_a_kernel(npu, case):
    for dtype, tolerance in TOLERANCES.items():
        assert case.error("cpu", dtype) < tolerance
    assert npu.calls and not npu.fallbacks


counts = st.lists(st.just(0) | st.integers(1, 9), min_size=1, max_size=5)
storage = st.sampled_from(["plain", "transposed", "strided"])


def stored(matrices, how):
    if how == "strided":
        return torch.cat([matrices, matrices], -1)[..., : matrices.shape[-1]]
    return matrices.mT.clone(memory_format=torch.contiguous_format).mT if how == "transposed" else matrices.clone()


@few
@given(counts, st.integers(1, 9), storage, dtypes)
@example([0, 0], 4, "plain", torch.bfloat16)
@example([1] * 1024, 2, "plain", torch.float32)
@example([1] * 1025, 2, "plain", torch.float32)
@example([1, 1], 65536, "transposed", torch.float32)
def test_grouped_matmul(npu, counts, width, how, dtype):
    rows, weights = (x.detach() for x in draw((sum(counts), 6), (len(counts), 6, width), dtype=dtype))

    def fast(rows, weights):
        return choose_kernels().grouped.forward(stored(rows, how), stored(weights, how), RowGroups.of(counts, rows))

    def plain(rows, weights):
        return torch.cat([own @ weight for own, weight in zip(rows.split(counts), weights, strict=True)])

    taken = len(counts) <= 1024 and width < 65536
    check(npu, fast, plain, [rows, weights], "npu_grouped_matmul", taken, is_empty=not any(counts))


@settings(max_examples=40)
@given(counts, st.integers(1, 9), storage, dtypes, st.booleans())
@example([0, 0], 4, "plain", torch.bfloat16, True)
@example([0, 3, 0], 6, "transposed", torch.bfloat16, True)
@example([0, 3, 0], 6, "transposed", torch.bfloat16, False)
@example([1] * 1025, 2, "plain", torch.float32, False)
def test_grouped_weight_grad(npu, counts, width, how, dtype, has_main_grad):
    shapes = (len(counts), 6, width), (sum(counts), 6), (sum(counts), width)
    total, rows, grad = (x.detach() for x in draw(*shapes, dtype=dtype))
    accumulates = has_main_grad and dtype.itemsize == 2

    def fast(total, rows, grad):
        total = stored(total, how)
        choose_kernels().grouped.add_weight_grad_(total, rows, grad, RowGroups.of(counts, rows))
        return total

    def plain(total, rows, grad):
        return total + torch.stack([x.t() @ y for x, y in zip(rows.split(counts), grad.split(counts), strict=True)])

    inputs = [total.float() if accumulates else total, rows, grad]
    kernel = "npu_grouped_matmul_add_" if accumulates else "npu_grouped_matmul"
    check(npu, fast, plain, inputs, kernel, len(counts) <= 1024, is_empty=not any(counts))
    if accumulates:
        assert_close(fast(*inputs), plain(*(x.float() for x in inputs)), "the sum, which is never rounded")


@pytest.mark.parametrize(("shape", "calls"), [((70000, 4), 2), ((5, 4), 1), ((4, 70000), 0)])
@pytest.mark.parametrize("how", ["plain", "transposed", "strided"])
def test_dense_weight_grad(npu, shape, calls, how):
    start, grad, x = (x.detach() for x in draw(shape, (3, shape[0]), (3, shape[1]), dtype=torch.bfloat16))
    choose_kernels().dense.add_weight_grad_(total := stored(start.float(), how), x, grad)
    assert_close(total, start + grad.float().t() @ x.float(), "the sum")
    assert (npu.calls["npu_grouped_matmul_add_"], bool(npu.fallbacks)) == (calls, not calls)


@dataclasses.dataclass
class Attention:
    queries: int = 5
    keys: int = 5
    batch: int = 2
    key_heads: int = 2
    group: int = 1
    width: int = 4
    value_width: int = 4
    causal: bool = True
    mask: str | None = None  # which of the axes b, n and q the mask has at full size
    documents: list | None = None
    pad_values: bool = False

    def check(self, npu, dtype=torch.float32, taken=True):
        heads, queries, keys = self.key_heads * self.group, self.queries, self.keys
        mask, hidden = None, torch.zeros(queries, keys, dtype=torch.bool)
        if self.causal and "q" not in (self.mask or ""):
            hidden = torch.ones_like(hidden).triu(max(keys - queries, 0) + 1)
        if self.mask is not None:
            sizes = {"b": self.batch, "n": heads, "q": queries}
            mask = draw([size if axis in self.mask else 1 for axis, size in sizes.items()] + [keys])[0] > 0.3
            hidden = hidden | mask
        if self.documents is not None:
            document = torch.arange(len(self.documents)).repeat_interleave(torch.tensor(self.documents))
            document = document.view(self.batch, 1, keys)
            hidden = hidden | (document[..., None] != document[..., None, :])
        options = {"causal": self.causal, "mask": mask, "documents": self.documents}
        shared = keys, self.batch, self.key_heads
        shapes = (queries, self.batch, heads, self.width), (*shared, self.width), (*shared, self.value_width)
        fast = functools.partial(choose_kernels(pads_values=self.pad_values).attention, scale=0.3, **options)
        plain = functools.partial(plain_attention, hidden=hidden, scale=0.3)
        check(npu, fast, plain, draw(*shapes, dtype=dtype), "npu_fusion_attention", taken)


small = st.integers(1, 3)
heads = {"key_heads": small, "group": small, "value_width": st.integers(2, 5), "pad_values": st.booleans()}


@settings(max_examples=40)
@given(
    st.builds(
        Attention,
        queries=st.integers(1, 5),
        batch=small,
        causal=st.booleans(),
        mask=st.none() | st.sampled_from(["", "b", "q", "bq", "nq", "bnq"]),
        **heads,
    ),
    dtypes,
)
@example(Attention(queries=7), torch.float32)
@example(Attention(queries=1), torch.float32)
@example(Attention(queries=3), torch.float32)
@example(Attention(queries=3, mask="b"), torch.float32)
def test_attention(npu, problem, dtype):
    problem.check(npu, dtype, taken=problem.value_width <= problem.width)


@few
@given(st.builds(Attention, causal=st.booleans(), **heads), st.lists(st.integers(0, 10), max_size=5), dtypes)
def test_packed_attention(npu, problem, cuts, dtype):
    problem.documents = [end - start for start, end in itertools.pairwise(sorted([0, 5, 10, *cuts]))]
    problem.check(npu, dtype, taken=problem.value_width <= problem.width)


def test_attention_at_its_limits(npu):
    Attention(1030, 1030, 1, 1, documents=[1] * 1023 + [3, 4]).check(npu)
    assert npu.calls["npu_fusion_attention"] == 2
    for problem, taken in [(Attention(group=128), True), (Attention(group=129), False), (Attention(width=769), False)]:
        problem.check(npu, taken=taken)


def test_values_are_padded_only_on_request(npu):
    npu.samples = []
    for pad_values in (False, True):
        Attention(key_heads=1, value_width=3, pad_values=pad_values).check(npu)
    widths = [args[2].shape[-1] for name, args, _ in npu.samples if name == "npu_fusion_attention"]
    assert widths == [3, 4]


def test_attention_dropout(npu):
    query, key = draw((64, 1, 2, 64), (64, 1, 2, 64))
    value = torch.eye(64)[:, None, None].repeat(1, 1, 2, 1).requires_grad_()  # so the output is the weights
    torch.manual_seed(0)
    dropped = choose_kernels().attention(query, key, value, scale=0.1, causal=False, dropout=0.25)
    kept = dropped != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.02)
    weights = (0.1 * torch.einsum("sbnd,tbnd->sbnt", query, key)).softmax(-1) * kept / 0.75
    expected = torch.einsum("sbnt,tbnd->sbnd", weights, value)
    assert_close(dropped, expected, "the output")
    grads = (torch.autograd.grad(x.square().sum(), (query, key, value)) for x in (dropped, expected))
    for ours, theirs in zip(*grads, strict=True):
        assert_close(ours, theirs, "a gradient")
    assert npu.calls["npu_fusion_attention_grad"] == 1


@few
@given(st.lists(small, max_size=3), dtypes, st.sampled_from([None, torch.float32]))
@example([0, 2], torch.bfloat16, None)
@example([1] * 8, torch.float32, None)
@example([2], torch.bfloat16, torch.float16)
def test_rms_norm(npu, leading, dtype, weight_dtype):
    inputs = draw((*leading, 9), dtype=dtype) + draw((6,), dtype=weight_dtype or dtype)
    taken = 1 <= len(leading) <= 7 and weight_dtype != torch.float16

    def fast(x, weight):
        return choose_kernels().rms_norm(x[..., :6], weight, 0.1)

    check(npu, fast, lambda x, w: plain_rms_norm(x[..., :6], w, 0.1), inputs, "npu_rms_norm", taken, 0 in leading)


@few
@given(st.lists(st.integers(0, 4), max_size=2), small, dtypes, st.sampled_from([None, "same", torch.float32]))
def test_swiglu(npu, leading, width, dtype, weights):
    inputs = draw((*leading, 2 * width + 1), dtype=dtype)
    inputs += draw((*leading, 1), dtype=dtype if weights == "same" else weights) if weights else []

    def plain(x, weights=1):
        return F.silu(x[..., 1 : width + 1]) * x[..., width + 1 :] * weights

    def fast(x, weights=None):
        return choose_kernels().swiglu(x[..., 1:], weights)

    check(npu, fast, plain, inputs, "npu_swiglu_backward", is_empty=0 in leading)


@few
@given(st.tuples(small, small, small, st.just(8)), st.sampled_from([2, 6, 8]), st.booleans(), st.booleans(), dtypes)
@example((0, 1, 1, 8), 8, False, False, torch.float32)
@example((1, 1, 1000, 2), 2, False, False, torch.float32)
@example((1, 1, 1, 896), 896, False, False, torch.float32)
@example((1, 1, 1, 896), 894, False, False, torch.float32)
def test_rotary(npu, shape, width, per_sequence, is_scaled, dtype):
    (angles,) = draw((shape[0], shape[1] if per_sequence else 1, 1, width // 2), dtype=torch.float64)
    angles = 3 * angles.detach().repeat(1, 1, 1, 2)
    tables = {"cos": angles.cos(), "sin": angles.sin(), "scale": 1.3 if is_scaled else 1}
    fast, plain = (functools.partial(op, **tables) for op in (choose_kernels().rotary, PlainRotary()))
    check(npu, fast, plain, draw(shape, dtype=dtype), "npu_rotary_mul", shape[2] < 1000 and width < 896, 0 in shape)


@few
@given(st.lists(small, min_size=1, max_size=2), dtypes, st.sampled_from([None, torch.float32]))
def test_rms_norm_of_a_sum(npu, leading, dtype, weight_dtype):
    inputs = draw((*leading, 9), (*leading, 6), dtype=dtype) + draw((6,), dtype=weight_dtype or dtype)

    def fast(x, residual, weight):
        return torch.stack(choose_kernels().rms_norm.of_sum(x[..., :6], residual, weight, 0.1))

    def plain(x, residual, weight):
        return torch.stack([plain_rms_norm(x[..., :6] + residual, weight, 0.1), x[..., :6] + residual])

    check(npu, fast, plain, inputs, "npu_add_rms_norm" if weight_dtype in (None, dtype) else "npu_rms_norm")


@few
@given(routings.problems, st.sampled_from(list(TOLERANCES)))
@example(routings.Problem(tokens=1, experts=513, topk=513), torch.float32)
def test_permutation(npu, problem, dtype):
    calls, fallbacks = npu.calls["npu_moe_token_unpermute"], npu.fallbacks
    problem.check(choose_kernels().permutation, dtype, TOLERANCE[dtype])
    taken = problem.dropping is None and problem.topk <= 512
    assert (npu.calls["npu_moe_token_unpermute"] > calls) == (taken and problem.tokens > 0)
    assert (npu.fallbacks != fallbacks) == (not taken and problem.tokens > 0)


def check_loss(wheel):
    with stand_in_npu(wheel) as npu:
        losses.compare_all(choose_kernels, [torch.bfloat16])
    return npu.calls["npu_fused_cross_entropy_loss_with_max_sum"], {limit for _, limit in npu.fallbacks}


@pytest.mark.parametrize(("world", "limits"), [(1, set()), (4, {"some of the vocabulary on every rank"})])
def test_vocabulary_parallel_loss(wheel, world, limits):
    for calls, broken in run_on_ranks(world, check_loss, wheel):
        assert calls > 0 and broken == limits


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_unusual", [False, True])
def test_adamw(npu, dtype, is_unusual):
    params = draw((5,), (2, 3), dtype=dtype)
    options = {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.1, "weight_decay": 0.2, "maximize": is_unusual}
    plain = torch.optim.AdamW(params, **options, amsgrad=is_unusual, foreach=False)
    ours = [param.detach().clone() for param in params]
    *moments, maxima = ([torch.zeros_like(param) for param in ours] for _ in range(3))
    for step in (1, 2, 3):
        grads = [param.detach().cos() / step**3 for param in params]
        for param, grad in zip(params, grads, strict=True):
            param.grad = 0.25 * grad
        plain.step()
        state = AdamWState(ours, grads, *moments, maxima if is_unusual else [])
        choose_kernels().adamw.step_(state, AdamWStep(step, grad_factor=0.25, **options))
    for actual, expected in zip(ours, params, strict=True):
        assert_close(actual, expected, "a weight")
    assert (npu.calls["_fused_adamw_"], npu.fallbacks.total()) == ((3, 0) if dtype == torch.float32 else (0, 3))


def test_a_turned_tensor_may_be_changed_in_place(npu):
    (x,) = draw((3, 2, 1, 4))
    choose_kernels().rotary(x, torch.ones(3, 2, 1, 4), torch.zeros(3, 2, 1, 4)).mul_(2).sum().backward()
    assert (x.grad == 2).all() and npu.calls["npu_rotary_mul"] == 2


def test_rotary_and_swiglu_keep_no_more_than_their_portable_versions(npu):
    x, weights = draw((6, 2, 4, 8), (6, 2, 4, 1))
    cos, sin, sizes = torch.ones(6, 1, 1, 8), torch.zeros(6, 1, 1, 8), []
    for kernels in (choose_kernels(), choose_kernels(flagged=())):
        with kept_for_backward(torch.nn.Module()) as kept:
            output = kernels.swiglu(kernels.rotary(x, cos, sin), weights)
        sizes.append((sum(kept.values()), output.shape))
    assert sizes[0] == sizes[1] and npu.calls == {"npu_rotary_mul": 1, "npu_swiglu": 1}


def test_a_fallback_is_told_once_and_counted_always(npu, wheel):
    op = f"An op of {wheel}"
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        assert [within_limits(op, {"any": True, "few": size < 2}) for size in (1, 2, 3)] == [1, 0, 0]
    assert [str(warning.message) for warning in told] == [
        f"{op} runs its portable version, which is slower: the fused kernel needs few"
    ]
    assert npu.fallbacks == {(op, "few"): 2}


def test_no_kernel_runs_unasked_or_off_an_npu(wheel):
    x, weight = draw((2, 4), (4,))
    with stand_in_npu(wheel) as npu:
        choose_kernels(flagged=()).rms_norm(x, weight, 0.1)
        ascends = choose_kernels().rms_norm
    ascends(x, weight, 0.1)
    assert not npu.calls and not npu.fallbacks
