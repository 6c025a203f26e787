"""Packed documents in one call of torch's own flash attention. It needs no Triton."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.attention import Attention, as_batch, as_one_sequence
from megatron_npu.core.ops.fallback import within_limits


@functools.lru_cache(maxsize=8)  # all layers of a micro-batch share it
def _starts(lengths: tuple[int, ...], place: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may keep it for backward
        starts = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cpu")
        return device.to_device(starts, place)


def variable_length_attention(
    lengths: list[int], query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, dropout: float
) -> Tensor:
    """The kernel takes grouped heads, and has autograd. It takes only values as wide as the queries."""
    starts, longest, width = _starts(tuple(lengths), query.device), max(lengths), value.shape[-1]
    value = value if width == query.shape[-1] else F.pad(value, (0, query.shape[-1] - width))
    inputs = (as_one_sequence(x).contiguous() for x in (query, key, value))
    results = torch.ops.aten._flash_attention_forward(
        *inputs, starts, starts, longest, longest, dropout, causal, False, scale=scale
    )
    return as_batch(results[0][..., :width], query.shape[1])


def _takes(query: Tensor, key: Tensor, value: Tensor, causal: bool, dropout: float) -> bool:
    if not query.is_cuda or query.dtype.itemsize != 2 or query.numel() == 0:
        return False
    q, k = (x.permute(1, 2, 0, 3) for x in (query, key))
    problem = torch.backends.cuda.SDPAParams(q, k, k, None, dropout, causal, True)
    is_supported = torch.backends.cuda.can_use_flash_attention(problem)
    limits = {
        "a card and a head size that torch's flash attention takes": is_supported,
        "a head size that is a multiple of 8": query.shape[-1] % 8 == 0,
        "values of the queries' dtype, and no wider": value.dtype == query.dtype and value.shape[-1] <= query.shape[-1],
    }
    return within_limits("Attention on packed documents", limits)


class CudaAttention(Attention):
    name = "torch's SDPA, or its variable-length flash attention"

    def within(
        self, lengths: list[int], query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: float, dropout: float
    ) -> Tensor:
        attend = variable_length_attention if _takes(query, key, value, causal, dropout) else super().within
        return attend(lengths, query, key, value, causal, scale, dropout)
