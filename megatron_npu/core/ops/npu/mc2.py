"""Ascend's MC2 kernels, which fuse a matmul with a collective. They have no autograd: each is the other's backward."""

from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops import npu
from megatron_npu.core.ops.fallback import within_limits
from megatron_npu.core.runtime.collectives import Group


def takes(rows: Tensor, matrix: Tensor, group: Group) -> bool:
    """Whether the kernels apply. All ranks of the group agree, because their shapes are equal."""
    is_a3 = group.size in (16, 32) and "910_93" in device.device_name()
    limits = {
        "fp16 or bf16": rows.dtype in npu.HALVES and matrix.dtype == rows.dtype,
        "an inner width from 256 to 65534": 256 <= rows.shape[1] < 65535,
        "2, 4 or 8 ranks (on a 910C also 16 or 32)": group.size in (2, 4, 8) or is_a3,
        "at least one row": len(rows) > 0,
    }
    return within_limits("MC2", limits)


def _communicator(rows: Tensor, group: Group) -> str:
    """The name of the group's HCCL communicator. The first call creates the communicator."""
    assert group.handle is not None
    backend: Any = group.handle._get_backend(rows.device)
    return backend.get_hccl_comm_name(group.ranks[group.rank])


def _dense(matrix: Tensor) -> Tensor:
    return matrix if matrix.t().is_contiguous() else matrix.contiguous()


def all_gather_matmul(rows: Tensor, matrix: Tensor, group: Group, keep_gathered: bool) -> tuple[Tensor, Tensor | None]:
    product, gathered = torch.ops.npu.npu_all_gather_base_mm(
        rows.contiguous(), _dense(matrix), _communicator(rows, group), group.size, gather_output=keep_gathered
    )
    return product, gathered if keep_gathered else None


def matmul_reduce_scatter(rows: Tensor, matrix: Tensor, group: Group) -> Tensor:
    return torch.ops.npu.npu_mm_reduce_scatter_base(
        rows.contiguous(), _dense(matrix), _communicator(rows, group), group.size, reduce_op="sum"
    )
