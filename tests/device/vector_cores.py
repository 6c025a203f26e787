"""What an A2 or A3 would run on its slow AI CPU, in three kernels, or on the host. CANN does the first silently."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

WITHOUT_KERNEL = {"_assert_async"}  # the simulated device knows all that the wheels lack; this one is known to tempt


class SlowOpError(AssertionError):
    pass


def _is_mixed_in_place(name, x, arguments):
    out = arguments.get("out")
    factors = [arguments.get(key) for key in ("other", "tensor1", "tensor2")]
    is_in_place = name.endswith("_") or (out is not None and out.data_ptr() == x.data_ptr())
    return is_in_place and any(torch.is_tensor(y) and y.dim() > 0 and y.dtype != x.dtype for y in factors)


def _why_slow(name, arguments):
    op, x = name.removesuffix("_"), arguments.get("self")
    if op in ("searchsorted", "bucketize"):
        return "always runs on the AI CPU"
    if name in WITHOUT_KERNEL:
        return "falls back to the host"
    if not torch.is_tensor(x):
        return None
    is_whole, is_int64 = not x.is_floating_point(), x.dtype == torch.int64
    if op == "cumsum":
        result = arguments["out"].dtype if "out" in arguments else arguments.get("dtype")
        is_slow = result == torch.int64 or (result is None and is_whole)
    elif op in ("sort", "argsort"):
        is_slow = is_whole or x.shape[arguments.get("dim", -1)] == 1
    elif op in ("floor_divide", "constant_pad_nd", "scatter", "scatter_add", "scatter_reduce") or (
        op == "div" and arguments.get("rounding_mode")
    ):
        is_slow = is_int64
    elif op in ("mul", "div", "addcmul", "addcdiv") and _is_mixed_in_place(name, x, arguments):
        return f"mixes {x.dtype} with another dtype in place"
    else:
        is_slow = False
    return f"of {x.dtype} {tuple(x.shape)} runs on the AI CPU" if is_slow else None


def refuse_if_slow(name, arguments):
    """`name` is that of one of torch's ops, without its overload, and `arguments` are by their names in its schema."""
    if why := _why_slow(name, arguments):
        raise SlowOpError(f"{name} {why}")


class VectorCoresOnly(TorchDispatchMode):
    """The same rule for CPU tensors that stand in for an NPU's."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        names = (argument.name for argument in function._schema.arguments)
        refuse_if_slow(function.overloadpacket.__name__, dict(zip(names, args, strict=False)) | (kwargs or {}))
        return function(*args, **(kwargs or {}))
