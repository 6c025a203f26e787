"""MXFP8 by table look-up on exact Python numbers. It shares nothing with the package, nor with torch's float8 casts."""

import bisect
import math

import torch


def _table(exponent_bits, fraction_bits, codes):
    bias, unit = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    fields = (divmod(code, unit) for code in range(codes))
    return [math.ldexp(fraction / unit + (exponent > 0), max(exponent, 1) - bias) for exponent, fraction in fields]


TABLES = {"E4M3": _table(4, 3, 127), "E5M2": _table(5, 2, 124)}  # the finite magnitudes, by code


def _code(table, magnitude):
    above = min(bisect.bisect_left(table, magnitude), len(table) - 1)
    return min({max(above - 1, 0), above}, key=lambda code: (abs(table[code] - magnitude), code % 2))


def encode(values, name):
    """The codes, the scale bytes and the numbers that they stand for."""
    table, codes, scales, numbers = TABLES[name], [], [], []
    for first in range(0, len(values), 32):
        block = values[first : first + 32]
        peak = max(map(abs, block))
        shift = max(math.frexp(peak)[1] - math.frexp(table[-1])[1], -127) if peak else -127
        scales.append(shift + 127)
        for value in block:
            code = _code(table, math.ldexp(abs(value), -shift))
            codes.append(code + 128 * (math.copysign(1, value) < 0))
            numbers.append(math.copysign(math.ldexp(table[code], shift), value))
    return codes, scales, numbers


def rows_rounded(matrix, name):
    """In float64, with blocks along each row."""
    rows = (matrix.detach() if matrix.dtype.itemsize == 2 else matrix.detach().bfloat16()).tolist()
    return torch.tensor([encode(row, name)[2] for row in rows], dtype=torch.float64).reshape(matrix.shape)


def linear_products(x, weight, grad, format_name):
    """The output and the gradients of x and of the weight [out, in]."""
    kind, grad_kind = ("E4M3", "E5M2") if format_name == "HYBRID" else (format_name, format_name)
    return (
        rows_rounded(x, kind) @ rows_rounded(weight, kind).T,
        rows_rounded(grad, grad_kind) @ rows_rounded(weight.T, kind).T,
        rows_rounded(grad.T, grad_kind) @ rows_rounded(x.T, kind).T,
    )
