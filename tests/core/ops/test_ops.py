"""Each hand-written op against plain autograd, in outputs and all gradients."""

import concurrent.futures
import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_npu.core import parallel_state
from megatron_npu.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron_npu.core.ops.cases import CASES, TOLERANCES, TORCH_CASES, outputs_and_grads
from megatron_npu.core.ops.cuda import variable_length_attention
from megatron_npu.core.ops.embedding import Embedding
from megatron_npu.core.ops.grouped_matmul import RowGroups, add_weight_grad_with_torch_
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.tensor_parallel import vocab_parallel_cross_entropy
from tests.core.ops import routings
from tests.counting import watching
from tests.launcher import run_on_ranks
from tests.models import assert_close

KERNELS = choose_kernels()
attention, rms_norm = KERNELS.attention, KERNELS.rms_norm
dtypes = pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 3e-2)], ids=["fp32", "bf16"]
)


def assert_same_function(ours, plain, shapes, dtype=torch.float32, tolerance=1e-5):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]
    wide = [tensor.detach().float().requires_grad_() for tensor in inputs]
    output, expected = ours(*inputs), plain(*wide)
    grad = torch.randn(expected.shape, generator=generator).to(output.dtype)
    assert_close(output.float(), expected, "the output", tolerance)
    output.backward(grad)
    expected.backward(grad.float())
    for index, (actual, reference) in enumerate(zip(inputs, wide, strict=True)):
        assert_close(actual.grad.float(), reference.grad, f"gradient {index}", tolerance)


@dtypes
def test_rms_norm(dtype, tolerance):
    def plain(x, weight):
        return x[..., :24] * (x[..., :24].square().mean(-1, keepdim=True) + 0.1).rsqrt() * weight

    assert_same_function(lambda x, w: rms_norm(x[..., :24], w, 0.1), plain, [(5, 2, 30), (24,)], dtype, tolerance)


@dtypes
@pytest.mark.parametrize("leading", [(7,), (3, 2), (0,)])
def test_weighted_swiglu(leading, dtype, tolerance):
    def plain(x, weights):
        return F.silu(x[..., :5]) * x[..., 5:] * weights.view(*leading, 1)

    shapes = [(*leading, 10), (torch.Size(leading).numel(), 1)]
    assert_same_function(lambda x, w: weighted_bias_swiglu_impl(x, None, w), plain, shapes, dtype, tolerance)


def test_weighted_swiglu_takes_no_bias():
    with pytest.raises(NotImplementedError):
        weighted_bias_swiglu_impl(torch.ones(1, 2), torch.ones(2), torch.ones(1, 1))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("thread_count", [1, 2])
@given(
    st.lists(st.integers(0, 3) | st.integers(16, 20), min_size=1, max_size=7), st.sampled_from([3, 8]), st.booleans()
)
def test_grouped_matmul(thread_count, counts, width, transposed):
    rows, weights = torch.randn(sum(counts), 8), torch.randn(len(counts), 8, width)
    weights = weights.mT.contiguous().mT if transposed else weights
    expected = torch.cat([own @ weight for own, weight in zip(rows.split(counts), weights, strict=True)])
    with threads(thread_count):
        assert_close(KERNELS.grouped.forward(rows, weights, RowGroups.of(counts, rows)), expected, "the product")


@pytest.mark.skipif(not hasattr(F, "grouped_mm"), reason="this torch has no grouped matmul")
@given(st.lists(st.integers(0, 5), min_size=1, max_size=5).filter(any))
def test_the_weight_gradient_that_cuda_uses(counts):
    total, (rows, grad) = torch.randn(len(counts), 8, 8), torch.randn(2, sum(counts), 8)
    expected = total + torch.stack([x.t() @ y for x, y in zip(rows.split(counts), grad.split(counts), strict=True)])
    add_weight_grad_with_torch_(total, rows, grad, RowGroups.of(counts, rows))
    assert_close(total, expected, "the sum")


@pytest.mark.parametrize("case", [*CASES, *TORCH_CASES], ids=lambda case: case.name)
def test_the_portable_side_of_each_case(case):
    assert case.error("cpu", torch.float32) < TOLERANCES[torch.float32]


@given(routings.problems)
def test_permutation(problem):
    problem.check(KERNELS.permutation, torch.float32, 1e-5)


@given(st.lists(st.integers(0, 3) | st.integers(0, 999), min_size=1, max_size=12))
def test_the_embeddings_gradient_on_an_accelerator_makes_no_table(ids):
    ids, weight = torch.tensor(ids)[None], torch.nn.Parameter(torch.randn(1000, 4))
    grad, weight.main_grad = torch.randn(*ids.shape, 4), torch.ones(1000, 4)
    with watching() as activity:
        Embedding()(ids, weight, fused=True).backward(grad)
    assert_close(weight.main_grad, torch.ones(1000, 4).index_add(0, ids[0], grad[0]), "the gradient")
    assert max(activity.allocations) <= grad.nbytes and not activity.syncs


@contextlib.contextmanager
def flash_attention_on_the_cpu(calls):
    """Stands in for CUDA's two kernels, under torch's own schemas and its own derivative that joins them."""

    def attend(query, key, value, starts, causal, scale):
        lengths, inputs = starts.diff().tolist(), (x.unsqueeze(1) for x in (query, key, value))
        return attention(*inputs, scale=scale, causal=causal, documents=lengths).squeeze(1)

    def forward(query, key, value, starts, key_starts, longest, longest_key, dropout, causal, debug, *, scale):
        assert starts.dtype == torch.int32 and starts[0] == 0 and torch.equal(starts, key_starts)
        assert longest == longest_key == starts.diff().max() and key.shape == value.shape and dropout == 0
        calls.append(len(starts) - 1)
        return attend(query, key, value, starts, causal, scale), *(torch.empty(0) for _ in range(4))

    def backward(grad, query, key, value, out, statistics, starts, _, __, ___, dropout, causal, *unused, scale):
        plain = functools.partial(attend, starts=starts, causal=causal, scale=scale)
        with concurrent.futures.ThreadPoolExecutor(1) as thread:  # autograd is off in the one that runs a kernel
            inputs = [x.detach().requires_grad_() for x in (query, key, value)]
            return thread.submit(lambda: torch.autograd.grad(plain(*inputs), inputs, grad)).result()

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


@pytest.mark.parametrize(("causal", "value_width"), [(True, 8), (True, 5), (False, 8)])
def test_packed_documents_take_one_call_on_cuda(causal, value_width):
    lengths, calls = [2, 1, 3, 5, 1], []
    inputs = [torch.randn(6, 2, heads, width).requires_grad_() for heads, width in [(4, 8), (2, 8), (2, value_width)]]
    with flash_attention_on_the_cpu(calls):
        found = outputs_and_grads(lambda *qkv: variable_length_attention(lengths, *qkv, causal, 0.3, 0.0), inputs)
    expected = outputs_and_grads(lambda *qkv: attention(*qkv, scale=0.3, causal=causal, documents=lengths), inputs)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, "a result")
    assert calls == [5]


def document_mask(length):
    documents = torch.arange(length) // 7
    return ((documents[:, None] != documents) | torch.ones(length, length, dtype=torch.bool).triu(1))[None, None]


@dtypes
@pytest.mark.parametrize(("length", "masked"), [(20, False), (20, True), (300, False), (384, False)])
def test_attention(length, masked, dtype, tolerance):
    mask = document_mask(length) if masked else None

    def plain(query, key, value):
        key, value = key.repeat_interleave(2, 2), value.repeat_interleave(2, 2)
        hidden = mask if masked else torch.ones(length, length, dtype=torch.bool).triu(1)
        weights = (0.3 * torch.einsum("sbnd,tbnd->bnst", query, key)).masked_fill(hidden, -torch.inf).softmax(-1)
        return torch.einsum("bnst,tbnd->sbnd", weights, value)

    shapes = [(length, 2, 4, 8), (length, 2, 2, 8), (length, 2, 2, 8)]
    assert_same_function(lambda *qkv: attention(*qkv, scale=0.3, mask=mask), plain, shapes, dtype, tolerance)


@settings(max_examples=12)
@given(st.integers(257, 330), st.integers(1, 3), st.integers(1, 2), st.integers(1, 3), st.sampled_from([3, 4]))
def test_attention_in_blocks(length, batch, groups, heads_per_group, value_width):
    def plain(*qkv):
        query, key, value = (x.permute(1, 2, 0, 3) for x in qkv)
        key, value = (x.repeat_interleave(heads_per_group, 1) for x in (key, value))
        return F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=0.4).permute(2, 0, 1, 3)

    heads_and_widths = (groups * heads_per_group, 4), (groups, 4), (groups, value_width)
    shapes = [(length, batch, *rest) for rest in heads_and_widths]
    assert_same_function(lambda *qkv: attention(*qkv, scale=0.4), plain, shapes)


@pytest.mark.parametrize(
    "options", [{}, {"dropout": 0.1}, {"mask": document_mask(640)}], ids=["causal", "dropout", "mask"]
)
def test_attention_keeps_no_square_tensor(options):
    inputs, kept = torch.randn(3, 640, 1, 2, 8).requires_grad_(), {}

    def pack(tensor):
        if tensor is not options.get("mask"):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        attention(*inputs, scale=1.0, **options)
    assert 0 < sum(kept.values()) < 640 * 640 * 4 / 2


def check_cross_entropy(vocab_size, smoothing, dtype, tolerance):
    parallel_state.initialize_model_parallel(torch.distributed.get_world_size())
    group, generator = parallel_state.get_group("tp"), torch.Generator().manual_seed(1)
    logits = (30 + 3 * torch.randn(6, 3, 12, generator=generator)).to(dtype)
    target, grad = torch.randint(vocab_size, (6, 3), generator=generator), torch.randn(6, 3, generator=generator)
    whole, own = (
        logits.float().clone().requires_grad_(),
        logits.chunk(group.size, -1)[group.rank].clone().requires_grad_(),
    )
    spread = smoothing * vocab_size / (vocab_size - 1)
    expected = F.cross_entropy(whole[..., :vocab_size].mT, target, reduction="none", label_smoothing=spread)
    losses = vocab_parallel_cross_entropy(own, target, smoothing, vocab_size=vocab_size)
    assert torch.equal(own, logits.chunk(group.size, -1)[group.rank])
    assert_close(losses, expected, "the loss")
    losses.backward(grad)
    expected.backward(grad)
    assert_close(own.grad.float(), whole.grad.chunk(group.size, -1)[group.rank], "the gradient", tolerance, scale=1)


@dtypes
@pytest.mark.parametrize("world", [1, 4])
@pytest.mark.parametrize(("vocab_size", "smoothing"), [(12, 0), (12, 0.1), (8, 0), (10, 0.1)])
def test_cross_entropy_leaves_padding_out(world, vocab_size, smoothing, dtype, tolerance):
    run_on_ranks(world, check_cross_entropy, vocab_size, smoothing, dtype, tolerance)
