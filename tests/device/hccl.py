"""Records each call that reaches a process group, and says which of them HCCL would refuse."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# From HCCL's documentation, and on purpose not from the package's own table.
REDUCED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32}
MOVED = REDUCED | {torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.float64}
_REDUCTIONS = {int(value): name for name, value in dist.ReduceOp.RedOpType.__members__.items()}
UNREAD = "unread"  # torch 2.7 does not show which reduction it is, so there only the dtype is checked
_NOT_TRANSFERS = {"wait_tensor", "_wrap_tensor_autograd", "check_for_nan"}


class Call(NamedTuple):
    name: str
    dtype: torch.dtype
    reduction: str | None
    is_contiguous: bool

    @property
    def is_supported(self):
        if self.reduction is None:
            return self.dtype in MOVED and self.is_contiguous
        known = ["SUM", "MAX", "MIN", UNREAD] + ["PRODUCT"] * (self.dtype not in (torch.bfloat16, torch.int16))
        return self.dtype in REDUCED and self.is_contiguous and self.reduction in known


def _name_of(op):
    if isinstance(op, str):
        return op.upper()
    return _REDUCTIONS[op.op()] if hasattr(op, "op") else UNREAD


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        if function.namespace in ("c10d", "_c10d_functional") and name not in _NOT_TRANSFERS:
            named = {argument.name: value for argument, value in zip(function._schema.arguments, args, strict=False)}
            if (op := named.get("reduce_op")) is not None:
                op = _name_of(op)
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.calls |= {Call(name.strip("_"), tensor.dtype, op, tensor.is_contiguous()) for tensor in tensors}
        return function(*args, **(kwargs or {}))


def assert_hccl_supports(calls):
    assert calls, "no collective was recorded"
    refused = [call for call in calls if not call.is_supported]
    assert not refused, f"HCCL lacks {refused}"
