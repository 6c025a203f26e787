"""The fused output layer and loss against a matmul and torch's cross entropy."""

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.runtime.collectives import ALONE, Group
from megatron_npu.core.tensor_parallel.output_loss import output_loss
from tests.core.ops.losses import TOLERANCES, compare, compare_all
from tests.counting import kept_for_backward, watching
from tests.launcher import run_on_ranks
from tests.models import assert_close

KERNELS = choose_kernels()


@pytest.mark.parametrize("world", [1, 4])
def test_losses_and_gradients_equal_the_plain_ones(world):
    run_on_ranks(world, compare_all, choose_kernels, list(TOLERANCES))


def test_autocast_changes_neither_pass():
    with torch.autocast("cpu"):
        compare(KERNELS, Group("tp"), 12, torch.float32, False, False, 7, None)


def test_more_tokens_than_one_kept_chunk():
    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(4500, 2, 4), torch.randn(5, 4), torch.randint(5, (4500, 2))
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    found = torch.autograd.grad(output_loss(*inputs, labels, KERNELS, group=Group("tp"), vocab_size=5).sum(), inputs)
    expected = torch.autograd.grad(F.cross_entropy((hidden @ weight.t()).mT, labels, reduction="sum"), inputs)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, "a gradient")


def test_a_vocabulary_beyond_the_range_of_fp16_gives_finite_gradients():
    hidden, weight = torch.ones(2, 1, 2).half().requires_grad_(), torch.zeros(150_000, 2).half().requires_grad_()
    labels = torch.zeros(2, 1, dtype=torch.int64)
    output_loss(hidden, weight, labels, KERNELS, group=Group("tp"), vocab_size=len(weight)).sum().backward()
    assert weight.grad[0].tolist() == pytest.approx([-2, -2], rel=1e-2)


def test_recomputing_never_holds_the_logits_of_more_than_a_chunk():
    layer, hidden, labels = torch.nn.Linear(4, 256, bias=False), torch.randn(128, 1, 4), torch.randint(256, (128, 1))
    with watching() as activity, kept_for_backward(layer) as kept:
        output_loss(
            hidden, layer.weight, labels, KERNELS, group=Group("tp"), vocab_size=256, recompute_size=16
        ).sum().backward()
    assert max(activity.allocations) == 16 * 256 * 4
    assert sum(kept.values()) < 16 * 256 * 4
    assert not activity.syncs


def test_a_scale_that_all_rows_share_is_not_rounded_to_bf16():
    """With equal logits, every row has the same divisor. bf16 would round this factor to 1."""
    hidden = torch.randn(512, 1, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    weight, labels = torch.zeros(4, 16, dtype=torch.bfloat16, requires_grad=True), torch.arange(512)[:, None] % 4
    norms = []
    for factor in (1, 1 + 2**-8 - 2**-12):
        weight.main_grad = torch.zeros(4, 16)
        (output_loss(hidden, weight, labels, KERNELS, group=ALONE, vocab_size=4, fused=True).sum() * factor).backward()
        norms.append(weight.main_grad.norm())
    assert norms[1] / norms[0] > 1.001
