"""The output layer with its loss, in any kernels, against the plain one on the whole vocabulary."""

import itertools

import torch
import torch.nn.functional as F

from megatron_npu.core import parallel_state
from megatron_npu.core.tensor_parallel.output_loss import output_loss
from tests.models import assert_close

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def compare(kernels, group, vocab_size, dtype, sequence_parallel, fused, recompute_size, frozen):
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
    losses = output_loss(own_hidden, own_weight, labels, kernels, group=group, vocab_size=vocab_size, **options)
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


def compare_all(kernels_for, dtypes, words=(12, 8, 10, 11)):
    """Run on every rank. Of 12 rows, 8 words leave one of four ranks without any, and 10 or 11 with some padding."""
    parallel_state.initialize_model_parallel(torch.distributed.get_world_size())
    group, both = parallel_state.get_group("tp"), (False, True)
    for dtype, sequence_parallel, fused, recompute_size in itertools.product(dtypes, both, both, (None, 7)):
        size = words[fused * (2 - sequence_parallel)]
        compare(kernels_for(dtype), group, size, dtype, sequence_parallel, fused, recompute_size, None)
    for frozen in ("hidden", "weight"):
        compare(kernels_for(dtypes[0]), group, words[3], dtypes[0], True, True, 7, frozen)
