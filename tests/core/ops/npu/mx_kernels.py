"""Stand-ins for the FP8 kernels of the 950. Scales come in pairs: [..., blocks / 2, ..., 2]."""

import torch
import torch.nn.functional as F

from megatron_npu.core.ops import mxfp8
from tests.core.ops.npu.kernels import HALVES, _runs, require, require_one_float

_KINDS = {291: mxfp8.E5M2, 292: mxfp8.E4M3, 23: mxfp8.E5M2, 24: mxfp8.E4M3}
_OUTPUTS, _E8M0 = {6: torch.float32, 15: torch.bfloat16}, 293


def quantize(tensor, kind):
    """[..., K] as float8 values and E8M0 bytes [..., ceil(K / 32)]."""
    values, scales = mxfp8._scaled_blocks(tensor, kind)
    return values.flatten(-2)[..., : tensor.shape[-1]].to(kind.dtype), scales.squeeze(-1).to(torch.uint8)


def npu_dynamic_mx_quant(x, *, axis=-1, dst_type=296, block_size=32):
    require_one_float(x, among=HALVES)
    require(x.is_contiguous() and block_size == 32, "a contiguous input, in blocks of 32")
    axis %= x.dim()
    values, scales = quantize(x.movedim(axis, -1), _KINDS[dst_type])
    pairs = F.pad(scales, (0, scales.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return values.movedim(-1, axis).contiguous(), pairs.movedim(-2, axis).contiguous()


def _scale_rows(index, run):
    return slice(run.start // 64 + index, run.start // 64 + index - (run.start - run.stop) // 64)


def npu_grouped_dynamic_mx_quant(x, group_index, *, dst_type=23, blocksize=32):
    require(x.dim() == 2 and group_index.dtype == torch.int32 and dst_type in (23, 24), "a matrix and int32 totals")
    values = torch.empty_like(x, dtype=_KINDS[dst_type].dtype)
    scales = torch.full((len(x) // 64 + len(group_index), x.shape[1], 2), 255, dtype=torch.uint8)
    for index, run in enumerate(_runs(group_index.long(), len(x))):
        if run.start < run.stop:
            own = npu_dynamic_mx_quant(x[run], axis=0, dst_type=dst_type, block_size=blocksize)
            values[run], scales[_scale_rows(index, run)] = own
    return values, scales


def _numbers(rows, pairs):
    require(pairs.shape == (len(rows), -(-rows.shape[1] // 64), 2), "a pair of scales for each 64 summed values")
    return rows.double() * 2 ** (pairs.flatten(1).repeat_interleave(32, 1)[:, : rows.shape[1]].double() - 127)


def _product(left, left_scales, right, right_scales):
    return _numbers(left, left_scales) @ _numbers(right.t(), right_scales.transpose(0, 1)).t()


def npu_quant_matmul(x1, x2, scale, *, pertoken_scale, output_dtype, scale_dtype, pertoken_scale_dtype, group_sizes):
    require((scale_dtype, pertoken_scale_dtype, list(group_sizes)) == (_E8M0, _E8M0, [1, 1, 32]), "MX scales")
    return _product(x1, pertoken_scale, x2, scale).to(_OUTPUTS[output_dtype])


def npu_grouped_matmul(x, weight, *, scale, per_token_scale, group_list, split_item, group_type, output_dtype, **kinds):
    require(kinds == {"scale_dtype": _E8M0, "per_token_scale_dtype": _E8M0}, "MX scales")
    require((split_item, group_type) == (3, 0) and x[0].is_contiguous(), "groups of rows that are not transposed")
    groups = zip(_runs(group_list, len(x[0])), weight[0], scale[0], strict=True)
    products = [_product(x[0][run], per_token_scale[0][run], own, scales) for run, own, scales in groups]
    return [torch.cat(products).to(_OUTPUTS[output_dtype])]


def npu_add_quant_gmm_(self, x1, x2, x2_scale, group_list, *, x1_scale, x1_scale_dtype, x2_scale_dtype):
    require(self.dtype == torch.float32 and self.is_contiguous(), "a contiguous fp32 total")
    require(x1.t().is_contiguous() and x1_scale_dtype == x2_scale_dtype == _E8M0, "a transposed x1, and MX scales")
    for index, run in enumerate(_runs(group_list, len(x2))):
        own = _scale_rows(index, run)
        self[index] += _product(x1[:, run], x1_scale[:, own], x2[run], x2_scale[own])
    return self


def npu_add_quant_matmul_(self, x1, x2, x2_scale, *, x1_scale, group_sizes, x1_scale_dtype, x2_scale_dtype):
    require(self.dtype == torch.float32 and self.is_contiguous(), "a contiguous fp32 total")
    require(x1.t().is_contiguous() and x2.is_contiguous(), "a transposed x1, and an x2 that is not")
    require((x1_scale_dtype, x2_scale_dtype, list(group_sizes)) == (_E8M0, _E8M0, [1, 1, 32]), "MX scales")
    return self.add_(_product(x1, x1_scale, x2, x2_scale))


KERNELS = {name: kernel for name, kernel in globals().items() if name.startswith("npu_")}
