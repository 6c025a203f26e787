"""Windows, documents, sinks, caps and the log-sum-exp, in each kernel of blocks, against all scores at once."""

import contextlib
import itertools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_npu.core.ops import cuda
from megatron_npu.core.ops.attention import Attention
from megatron_npu.core.ops.attention_blocks import BlockKernel
from megatron_npu.core.ops.attention_pattern import Pattern
from megatron_npu.core.ops.blockwise_attention import attend_in_blocks
from megatron_npu.core.ops.cases import outputs_and_grads, plain_attention
from megatron_npu.core.ops.cpu.attention import CpuAttention
from megatron_npu.core.ops.cpu.attention_blocks import CpuBlocks
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.npu.attention import AscendAttention, AscendBlocks
from tests.core.ops.npu.harness import each_wheel, stand_in_npu
from tests.models import assert_close


def hidden_by(pattern, queries, keys):
    """From the definition, for one sequence or for rows that are alike."""
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    hidden = ((behind < 0) & pattern.causal) | (behind >= (pattern.window or keys))
    if pattern.documents:
        document = torch.arange(len(pattern.documents)).repeat_interleave(torch.tensor(pattern.documents))
        return hidden | (document[:, None] != document)
    return hidden if pattern.mask is None else hidden | pattern.mask


def expected_attention(query, key, value, sinks=None, **options):
    pattern, batch = Pattern(**options), query.shape[1]
    if pattern.documents:
        query, key, value = (x.transpose(0, 1).flatten(0, 1)[:, None] for x in (query, key, value))
    hidden = hidden_by(pattern, len(query), len(key))
    context = plain_attention(query, key, value, hidden, pattern.scale, sinks, pattern.cap)
    return context[:, 0].unflatten(0, (batch, -1)).transpose(0, 1) if pattern.documents else context


def random_problem(seed, length, cached=False, only_fused=False):
    """Inputs, which may end with sinks, and the other fields of a pattern."""
    draw, batch = random.Random(seed), 1 + seed % 2
    torch.manual_seed(seed)
    options = {"scale": 0.4, "causal": cached or draw.random() < 0.85}
    if options["causal"] and draw.random() < 0.7:
        options["window"] = draw.randint(1, length)
    if not cached and draw.random() < 0.5:
        cuts = sorted(draw.choices(range(batch * length), k=draw.randint(1, 4)))
        options["documents"] = [end - start for start, end in itertools.pairwise([0, *cuts, batch * length])]
    elif not only_fused and draw.random() < 0.4:
        options["mask"] = torch.rand(batch, 1, 1, length) < 0.4
    if not only_fused and draw.random() < 0.2:
        options["cap"] = 1.5
    queries, (heads, groups) = draw.randint(1, length) if cached else length, draw.choice([(4, 2), (3, 1), (2, 2)])
    shapes = [(queries, batch, heads, 8), (length, batch, groups, 8), (length, batch, groups, draw.choice([8, 5]))]
    return [torch.randn(shape, requires_grad=True) for shape in shapes + [(heads,)] * (draw.random() < 0.5)], options


def assert_as_expected(attend, inputs, options):
    found = outputs_and_grads(lambda q, k, v, s=None: attend(q, k, v, Pattern(sinks=s, **options)), inputs)
    expected = outputs_and_grads(lambda *each: expected_attention(*each, **options), inputs)
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(ours, theirs, f"result {index} of {options}", 2e-5, max(float(theirs.abs().max()), 1))


def check_blocks(blocks, seeds, only_fused=False):
    for seed in seeds:
        length, cached = 150 if seed % 10 == 0 else 12, seed % 3 == 0
        inputs, options = random_problem(seed, length, cached, only_fused)
        assert_as_expected(lambda *each: Attention(blocks).with_lse(*each)[0], inputs, options)
        if not cached and inputs[0].shape[1] == 1:  # in chunks, as on a ring
            runs = tuple(range(start, start + length // 3) for start in range(0, length, length // 3))
            assert_as_expected(lambda *each, runs=runs: attend_in_blocks(blocks, *each, runs)[0], inputs, options)


@pytest.mark.parametrize("blocks", [BlockKernel(), CpuBlocks()], ids=["plain", "cpu"])
def test_any_pattern_equals_its_mask(blocks):
    check_blocks(blocks, range(90))


def test_an_older_torch_gets_a_key_head_for_each_query_head(monkeypatch):
    monkeypatch.setattr("megatron_npu.core.ops.cpu.attention_blocks._TAKES_GROUPS", False)
    check_blocks(CpuBlocks(), range(1, 10))


@each_wheel
def test_ascends_blocks_need_no_fallback(wheel):
    with stand_in_npu(wheel) as npu:
        check_blocks(AscendAttention(fuses_merge=True).blocks, range(1, 10), only_fused=True)
        check_blocks(AscendBlocks(pads_values=True, fuses_merge=False), range(11, 20), only_fused=True)
        inputs, _ = random_problem(1, 12)
        padded = {"scale": 0.4, "window": 3, "mask": (torch.arange(12) < torch.tensor([[5], [0]]))[:, None, None]}
        assert_as_expected(AscendAttention().attend, inputs[:3], padded)
    assert npu.calls["npu_fusion_attention_grad"] and not npu.fallbacks
    assert bool(npu.calls["npu_ring_attention_update"]) != wheel.startswith("2.7")


@each_wheel
def test_ascends_blocks_wait_for_no_flag(wheel):
    inputs = [torch.randn(6, 1, 2, 8) for _ in range(3)]
    for level in (0, 1):
        with stand_in_npu(wheel) as npu:
            choose_kernels(level=level, flagged=()).attention(*inputs, scale=1.0, window=2)
        assert npu.calls["npu_fusion_attention"] == level


def test_blocks_with_huge_scores_merge_whatever_logaddexp_does(monkeypatch):
    monkeypatch.setattr(torch, "logaddexp", lambda x, y: (x.exp() + y.exp()).log())
    inputs = [torch.randn(8, 1, 2, 4, dtype=torch.float64, generator=torch.manual_seed(n)) for n in range(3)]
    context, lse = attend_in_blocks(BlockKernel(), *inputs, Pattern(1e3), (range(4), range(4, 8)))
    assert lse.max() > 1e3 and lse.min() < -1e2
    assert_close(context, expected_attention(*inputs, scale=1e3), "the context")


@contextlib.contextmanager
def flash_attention_on_the_cpu():
    """CUDA's two kernels under torch's own schemas, as their documentation describes them."""

    def scores(q, k, starts, causal, scale, window_size_left=None, window_size_right=None):
        assert window_size_left is None or (window_size_left >= 0 and q.shape[-3] <= k.shape[-3])
        ahead = torch.arange(k.shape[-3]) - torch.arange(k.shape[-3] - q.shape[-3], k.shape[-3])[:, None]
        hidden = (ahead > 0) & causal
        if window_size_left is not None:
            hidden |= (-ahead > window_size_left) | (ahead > window_size_right)
        if starts is not None:
            document = torch.bucketize(torch.arange(len(q)), starts, right=True)
            hidden |= document[:, None] != document
        return (scale * torch.einsum("...snd,...tnd->...nst", q, repeated(k, q))).masked_fill(hidden, -torch.inf)

    def repeated(x, q):
        return x.repeat_interleave(q.shape[-2] // x.shape[-2], -2)

    def forward(q, k, v, starts, _, __, ___, dropout, causal, debug, **options):
        assert k.shape == v.shape and q.dim() == (4 if starts is None else 3)
        found = scores(q, k, starts, causal, **options)
        context = torch.einsum("...nst,...tnd->...snd", found.softmax(-1), repeated(v, q))
        return context, found.logsumexp(-1), *(torch.empty(0) for _ in range(3))

    def backward(grad, q, k, v, context, lse, starts, _, __, ___, dropout, causal, *unused, **options):
        weights = (scores(q, k, starts, causal, **options) - lse[..., None]).exp()
        by_weight = torch.einsum("...snd,...tnd->...nst", grad, repeated(v, q))
        by_score = options["scale"] * weights * (by_weight - (grad * context).sum(-1).mT[..., None])
        shared = (torch.einsum("...nst,...snd->...tnd", *pair) for pair in ((by_score, q), (weights, grad)))
        grad_query = torch.einsum("...nst,...tnd->...snd", by_score, repeated(k, q))
        return grad_query, *(x.unflatten(-2, (k.shape[-2], -1)).sum(-2) for x in shared)

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield


class FlashBlocks(BlockKernel):
    forward, backward = staticmethod(cuda.flash_block), staticmethod(cuda.flash_block_grads)


def test_the_calls_of_cudas_flash_attention():
    with flash_attention_on_the_cpu():
        check_blocks(FlashBlocks(), range(50), only_fused=True)


def test_the_log_sum_exp_and_its_gradient():
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(9, 2, 2, 4)] * 3 + [(2,)]]

    def plain(query, key, value, sinks):
        hidden = hidden_by(Pattern(1, window=4), 9, 9)
        scores = torch.einsum("sbnd,tbnd->bnst", query, key).masked_fill(hidden, -torch.inf)
        return torch.logaddexp(scores.logsumexp(-1).permute(2, 0, 1), sinks) + 0 * value.sum()

    found = outputs_and_grads(lambda *x: CpuAttention().with_lse(*x[:3], Pattern(1, window=4, sinks=x[3]))[1], inputs)
    for ours, theirs in zip(found, outputs_and_grads(plain, inputs), strict=True):
        assert_close(ours, theirs, "a result")


def test_dropout_in_a_window_draws_the_same_in_both_passes():
    def attend(query, key, value, dropout=0.5):
        torch.manual_seed(0)
        return CpuAttention()(query, key, value, scale=0.5, window=3, dropout=dropout)

    inputs = [torch.randn(6, 1, 2, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert not torch.allclose(attend(*inputs), attend(*inputs, dropout=0.0))
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


class Work(TorchDispatchMode):
    """The elements that ops write, the most in one tensor, and the scores of the fused kernel."""

    written = largest = scores = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "flash_attention" in function.__name__:
            self.scores += args[1].shape[2] * args[0].shape[2] if "backward" not in function.__name__ else 0
        if isinstance(result, torch.Tensor) and not function.is_view:
            self.written, self.largest = self.written + result.numel(), max(self.largest, result.numel())
        return result


@pytest.mark.parametrize("kind", ["whole", "packed", "cached", "padded", "capped"])
def test_a_window_is_linear_in_the_length(kind):
    def work(length):
        shapes = [(length // 2 if kind == "cached" else length, 1, 1, 4), *[(length, 1, 1, 4)] * 2]
        options = {
            "packed": {"documents": [length // 2] * 2},
            "padded": {"mask": torch.arange(length).view(1, 1, 1, -1) < 5},
            "capped": {"cap": 5.0},
        }.get(kind, {})
        inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
        with Work() as counted:
            CpuAttention()(*inputs, scale=1.0, window=32, **options).sum().backward()
        return counted.written, counted.largest, counted.scores

    assert all(long <= 12 * short for short, long in zip(work(512), work(5120), strict=True))


def test_a_bad_pattern_is_refused():
    inputs = torch.ones(3, 4, 1, 2, 4)
    bad = {"window is 0": {"window": 0}, "cap on scores": {"cap": -1.0}, "each of 2 heads": {"sinks": torch.ones(3)}}
    for message, options in {**bad, "causal attention": {"window": 2, "causal": False}}.items():
        with pytest.raises(ValueError, match=message):
            Attention()(*inputs, scale=1.0, **options)
