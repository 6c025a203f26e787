"""The fused output layer and loss against a matmul and torch's cross entropy."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core import parallel_state
from megatron_npu.core.collectives import Group
from megatron_npu.core.tensor_parallel.output_loss import output_loss
from tests.counting import kept_for_backward, watching
from tests.launcher import run_on_ranks
from tests.models import assert_close

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def compare(group, vocab_size, dtype, sequence_parallel, fused, recompute_size, frozen):
    generator = torch.Generator().manual_seed(vocab_size)
    hidden, weight = (torch.randn(shape, generator=generator).to(dtype) for shape in [(8, 3, 6), (12, 6)])
    labels, grad = torch.randint(vocab_size, (8, 3), generator=generator), torch.randn(8, 3, generator=generator)
    labels[2, 1] = -100
    whole = [tensor.float().clone().requires_grad_() for tensor in (hidden, weight)]
    with torch.autocast("cpu", enabled=False):
        expected = F.cross_entropy((whole[0] @ whole[1][:vocab_size].t()).mT, labels, reduction="none")
        expected.backward(grad)

    def share(tensor, is_split=True):
        return tensor.chunk(group.size)[group.rank] if is_split else tensor

    own_hidden = share(hidden, sequence_parallel).clone().requires_grad_(frozen != "hidden")
    own_weight = share(weight).clone().requires_grad_(frozen != "weight")
    own_weight.main_grad = torch.ones(own_weight.shape)
    options = {"sequence_parallel": sequence_parallel, "fused": fused, "recompute_size": recompute_size}
    losses = output_loss(own_hidden, own_weight, labels, group=group, vocab_size=vocab_size, **options)
    losses.backward(grad)
    assert_close(losses, expected, "the loss", TOLERANCES[dtype])
    if frozen != "hidden":
        wanted = share(whole[0].grad, sequence_parallel)
        assert_close(own_hidden.grad.float(), wanted, "the input's gradient", TOLERANCES[dtype])
    if frozen == "weight":
        assert own_weight.grad is None and (own_weight.main_grad == 1).all()
    else:
        found, scale = own_weight.main_grad - 1 if fused else own_weight.grad.float(), whole[1].grad.abs().max()
        assert_close(found, share(whole[1].grad), "the weight's gradient", TOLERANCES[dtype], scale=scale)


def compare_all():
    parallel_state.initialize_model_parallel(torch.distributed.get_world_size())
    group, both = parallel_state.get_group("tp"), (False, True)
    for dtype, sequence_parallel, fused, recompute_size in itertools.product(TOLERANCES, both, both, (None, 7)):
        compare(group, 8 if fused else 12, dtype, sequence_parallel, fused, recompute_size, None)
    for frozen in ("hidden", "weight"):
        compare(group, 11, torch.float32, True, True, 7, frozen)


@pytest.mark.parametrize("world", [1, 4])
def test_losses_and_gradients_equal_the_plain_ones(world):
    run_on_ranks(world, compare_all)


def test_autocast_changes_neither_pass():
    with torch.autocast("cpu"):
        compare(Group("tp"), 12, torch.float32, False, False, 7, None)


def test_more_tokens_than_one_kept_chunk():
    torch.manual_seed(0)
    hidden, weight, labels = torch.randn(4500, 2, 4), torch.randn(5, 4), torch.randint(5, (4500, 2))
    inputs = hidden.requires_grad_(), weight.requires_grad_()
    found = torch.autograd.grad(output_loss(*inputs, labels, group=Group("tp"), vocab_size=5).sum(), inputs)
    expected = torch.autograd.grad(F.cross_entropy((hidden @ weight.t()).mT, labels, reduction="sum"), inputs)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs, "a gradient")


def test_a_vocabulary_beyond_the_range_of_fp16_gives_finite_gradients():
    hidden, weight = torch.ones(2, 1, 2).half().requires_grad_(), torch.zeros(150_000, 2).half().requires_grad_()
    labels = torch.zeros(2, 1, dtype=torch.int64)
    output_loss(hidden, weight, labels, group=Group("tp"), vocab_size=len(weight)).sum().backward()
    assert weight.grad[0].tolist() == pytest.approx([-2, -2], rel=1e-2)


def test_recomputing_never_holds_the_logits_of_more_than_a_chunk():
    layer, hidden, labels = torch.nn.Linear(4, 256, bias=False), torch.randn(128, 1, 4), torch.randint(256, (128, 1))
    with watching() as activity, kept_for_backward(layer) as kept:
        output_loss(hidden, layer.weight, labels, group=Group("tp"), vocab_size=256, recompute_size=16).sum().backward()
    assert max(activity.allocations) == 16 * 256 * 4
    assert sum(kept.values()) < 16 * 256 * 4
    assert not activity.syncs
