"""The quantiser and the grouped products, against a reference that works by table look-up."""

import pytest
import torch

from megatron_npu.core.ops import mxfp8
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.kernels import choose_kernels
from tests.core.fsdp2 import mx_reference
from tests.core.ops.npu.mx_kernels import quantize

KINDS = {"E4M3": mxfp8.E4M3, "E5M2": mxfp8.E5M2}


def assert_same_bits(matrix, name):
    values, scales = quantize(matrix, KINDS[name])
    rows = (matrix.bfloat16() if matrix.dtype == torch.float32 else matrix).tolist()
    codes, bytes_, numbers = map(list, zip(*(mx_reference.encode(row, name) for row in rows), strict=True))
    assert values.view(torch.uint8).tolist() == codes
    assert scales.tolist() == bytes_
    assert mxfp8.rounded(matrix, KINDS[name]).tolist() == numbers


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_finite_16_bit_number_is_quantised_bit_for_bit(name, dtype):
    numbers = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    numbers = numbers[numbers.isfinite()]
    # Neighbours meet every tie and saturation; with a stride, small values meet a large one and become subnormal.
    assert_same_bits(numbers.view(-1, 32), name)
    assert_same_bits(numbers.view(-1, 32, 4 if dtype == torch.float16 else 120)[::2, :, ::3].mT.flatten(0, 1), name)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("width", [1, 31, 33, 100])
def test_short_blocks_zero_blocks_views_and_fp32(name, width):
    generator = torch.Generator().manual_seed(width)
    matrix = torch.randn(width, 12, generator=generator) * 2.0 ** torch.randint(
        -20, 20, (width, 12), generator=generator
    )
    matrix[:, 0], matrix[:, 1], matrix[:32, 2] = 0.0, -0.0, 2.0**-133
    assert_same_bits(matrix.t(), name)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_value_that_is_not_finite_spoils_its_block_and_no_other(name, value):
    row = torch.ones(64)
    row[5] = value
    assert quantize(row, KINDS[name])[1].tolist() == [255, 127 - KINDS[name].greatest_exponent]
    assert mxfp8.rounded(row, KINDS[name]).isnan().tolist() == [True] * 32 + [False] * 32


def check_grouped_products(format_name, counts, dtype=torch.float32, transposed=False):
    torch.manual_seed(0)
    rows, grad = (torch.randn(sum(counts), width).mul(torch.randn(sum(counts), 1).mul(4).exp()) for width in (40, 72))
    rows, grad, weights = rows.to(dtype), grad.to(dtype), torch.randn(len(counts), 72, 40).to(dtype).mT
    products, groups = choose_kernels().in_mxfp8(mxfp8.FORMATS[format_name]).grouped, RowGroups(counts, rows.device)
    total = torch.zeros(len(counts), 72, 40).mT if transposed else torch.zeros(len(counts), 40, 72)
    for _ in range(2):
        products.add_weight_grad_(total, rows, grad, groups)
    outputs, input_grads = products.forward(rows, weights, groups), products.input_grad(grad, weights, groups)
    assert outputs.dtype == input_grads.dtype == dtype
    parts = (each.split(counts) for each in (rows, grad, outputs, input_grads))
    for weight, twice, x, g, output, input_grad in zip(weights, total, *parts, strict=True):
        expected = mx_reference.linear_products(x, weight.T, g, format_name)
        for found, wanted in zip((output, input_grad, twice.T / 2), expected, strict=True):
            error, peak = (found - wanted).norm(dim=1), wanted.norm(dim=1)
            assert (error <= peak * max(torch.finfo(found.dtype).eps, 1e-6)).all()


@pytest.mark.parametrize("format_name", mxfp8.FORMATS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_blocks_of_tokens_start_again_at_each_expert(format_name, dtype):
    check_grouped_products(format_name, [37, 0, 5, 33], dtype)


def test_experts_without_any_row():
    check_grouped_products("HYBRID", [0, 0])
