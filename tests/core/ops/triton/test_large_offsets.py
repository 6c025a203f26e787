"""The kernels reach elements beyond 2^31. The tensors are that large, but only one program runs, at their far end.

Pages that nobody touches take no memory. The interpreter's 32-bit numbers wrap around as a GPU's do.
"""

import contextlib
from unittest import mock

import pytest
import torch

from megatron_npu.core.ops.adamw import AdamWState, AdamWStep
from megatron_npu.core.ops.cross_entropy import VocabularyShare
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.permute import Permutation
from tests.core.ops.triton.harness import interpreted, needs_triton
from tests.models import assert_close

pytestmark = needs_triton
WIDTH = 256
ROWS = 2**31 // WIDTH + 128


@contextlib.contextmanager
def one_program(first_axis=-1):
    """That one along the grid's first axis, and the last along the others."""
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    def only(kernel, grid):
        def place(builder, *_):
            builder.grid_dim = (*grid, 1, 1)[:3]
            builder.grid_idx = (first_axis % grid[0], *(size - 1 for size in builder.grid_dim[1:]))

        def run(*args, **options):
            with mock.patch.object(InterpreterBuilder, "set_grid_idx", place):
                kernel.run(*args, grid=(1,), warmup=False, **options)

        return run

    with mock.patch.object(InterpretedFunction, "__getitem__", only):
        yield


def large(*shape, dtype=torch.float16, filled=1):
    """Only the last entries of its first axis have values."""
    tensor = torch.empty(shape, dtype=dtype)
    tensor[-filled:].uniform_(0.5, 1)
    return tensor


def swiglu(ours, plain):
    grad, hidden, weights = large(ROWS, WIDTH), large(ROWS, 2 * WIDTH), large(ROWS, 1)
    with one_program():
        found = [ours.swiglu.forward(hidden, weights), *ours.swiglu.backward(grad, hidden, weights)]
    last = grad[-1:], hidden[-1:], weights[-1:]
    return found, [plain.swiglu.forward(*last[1:]), *plain.swiglu.backward(*last)]


def rms_norm(ours, plain):
    width = 16384
    x, residual, *grads = (large(2**31 // width + 512, width) for _ in range(4))

    def run(kernels, x, residual, *grads):
        results = kernels.rms_norm.of_sum(x.requires_grad_(), residual, torch.ones(width).half(), 0.1)
        return [*results, *torch.autograd.grad(results, x, grads)]

    with one_program():
        found = run(ours, x, residual, *grads)
    return found, run(plain, *(tensor.detach()[-1:] for tensor in (x, residual, *grads)))


def rotary(ours, plain):
    x, tables = (
        large(ROWS // 128, 1, 128, WIDTH),
        [large(ROWS // 128, 1, 1, WIDTH).fill_(value) for value in (0.6, 0.8)],
    )
    with one_program():
        found = ours.rotary(x, *tables)
    return [found[:, :, -1]], [plain.rotary(x[-1:], *(table[-1:] for table in tables))[:, :, -1]]


def permutation(ours, plain):
    tokens, order = large(1, WIDTH), Permutation(torch.tensor([[0, ROWS - 1]], dtype=torch.int32), ROWS)
    rows = ours.permutation.spread(tokens, order)
    return [rows, ours.permutation.collect(rows, order)], [tokens, 2 * tokens]


def grouped_products(ours, plain):
    rows, counts = large(ROWS, WIDTH, filled=128), torch.tensor([ROWS - 128, 0, 128], dtype=torch.int32)
    weights, total = (
        torch.empty_strided((3, WIDTH, WIDTH), (2**30 + WIDTH, WIDTH, 1), dtype=dtype)
        for dtype in (rows.dtype, torch.float32)
    )
    weights[-1].normal_()
    total[-1].zero_()
    with one_program(ROWS // 128 * 2 - 1):
        product = ours.grouped.forward(rows, weights, RowGroups(counts, rows.device))
    with one_program():
        ours.grouped.add_weight_grad_(total, rows, rows, RowGroups(counts, rows.device))
    own = rows[-128:].float()
    return [product[:, -1], total[-1, :, -1]], [own @ weights[-1, :, -1].float(), own.t() @ own[:, -1]]


def cross_entropy(ours, plain):
    logits, labels = (
        torch.empty_strided((3, 9), (2**30 + 16, 1), dtype=torch.float16).normal_(),
        torch.tensor([1, 2, 3]),
    )
    copies = logits, logits.clone(memory_format=torch.contiguous_format)
    return (
        [*kernels.cross_entropy.of_logits_(own, labels, VocabularyShare(9, 9)), own]
        for kernels, own in zip((ours, plain), copies, strict=True)
    )


def adamw(ours, plain):
    state = [large(2**31 + 5, dtype=dtype) for dtype in (torch.float32, torch.float16, torch.float32, torch.float32)]
    last, step = [x[-1:].clone() for x in state], AdamWStep(2, 0.3, (0.8, 0.9), 0.1, 0.2)
    with one_program():
        ours.adamw.step_(AdamWState(*([x] for x in state)), step)
    plain.adamw.step_(AdamWState(*([x] for x in last)), step)
    return state, last


def check(op):
    found, expected = op(choose_kernels(), choose_kernels(level=0))
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_close(ours[-1].float(), theirs[-1].float(), f"result {index}", 4e-3)


@pytest.mark.parametrize("op", [swiglu, rms_norm, rotary, permutation, grouped_products, cross_entropy, adamw])
def test_the_far_end_is_right(op):
    interpreted(1, check, op)
