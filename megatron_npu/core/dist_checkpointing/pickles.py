"""Reads `torch.save` data without running code from it."""

import argparse
import io
import re
import threading
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_npu.core import device
from megatron_npu.errors import CheckpointError

# NumPy arrays are part of the usual random state. NumPy 2 renamed the module that rebuilds them.
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    bytes,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
    *(
        (rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}")  # type: ignore[union-attr]
        for rebuild in (np.empty(0).__reduce__()[0], np.int64(0).__reduce__()[0])
        for core in ("core", "_core")
    ),
]

# Classes found among the `args` of upstream's checkpoints. Some Python versions pickle an enum as a getattr call.
_FOREIGN = re.compile(
    r"(megatron|mindspeed\w*|transformer_engine|pathlib)\..*|signal\.Signals|builtins\.getattr|_io\.BytesIO"
)
_allow_list_lock = threading.Lock()  # the list is torch's, one for all threads


class Placeholder:
    """Stands in for an instance of a class that a pickle names and that we do not import."""

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _rebuild_on_host(*fields: Any) -> torch.Tensor:
    """Rebuilds an NPU tensor. Its last field, the format that it had on the NPU, does not affect the stored bytes."""
    return torch._utils._rebuild_tensor_v2(*fields[:6])


# Where the NPU's own library is installed, its functions may take the place of these.
_NPU_TENSORS: list[Any] = [(_rebuild_on_host, device.PICKLED_NPU_TENSOR), (int, device.PICKLED_NPU_FORMAT)]


def loads(data: bytes | Path, also_allowed: Iterable[Any] = (), *, mapped: bool = True) -> Any:
    """A file is memory-mapped unless `mapped` is False."""
    allowed, mapped = (*_PLAIN_DATA, *_NPU_TENSORS, *also_allowed), mapped and isinstance(data, Path)
    # On exit, `safe_globals` removes all that it was given, even classes that the program had allowed before.
    with _allow_list_lock:
        already = torch.serialization.get_safe_globals()
        with torch.serialization.safe_globals([item for item in allowed if item not in already]):
            return torch.load(_source(data), map_location="cpu", weights_only=True, mmap=mapped)


def loads_foreign(data: bytes | Path) -> Any:
    """As `loads`, with a Placeholder for each of upstream's own classes."""
    with _allow_list_lock:
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(_source(data))
    return loads(data, [(Placeholder, name) for name in unknown if _FOREIGN.fullmatch(name)])


def dumps(value: Any, what: str) -> bytes:
    """Serialise `value`, refusing it now if it could not be loaded later."""
    stream = io.BytesIO()
    try:
        torch.save(value, stream)
        loads(stream.getvalue())
    except Exception as error:
        raise CheckpointError(
            f"Cannot save {what}, because it could not be loaded back safely ({explain(error)}). Use only numbers, "
            "strings, None, dtypes, tensors, NumPy arrays, argparse.Namespace, and lists, tuples and dicts of them."
        ) from error
    return stream.getvalue()


def explain(error: Exception) -> str:
    """The cause of a failed load, without torch's advice to turn the safe loader off."""
    if named := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it names {named[1]}, which is not plain data"
    return str(error).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0] or type(error).__name__


def zip_is_intact(data: bytes | Path) -> bool:
    """`torch.save` writes a zip with checksums, which `torch.load` does not test."""
    try:
        with zipfile.ZipFile(_source(data)) as archive:
            return archive.testzip() is None
    except Exception:  # A damaged header can raise almost anything.
        return False


def _source(data: bytes | Path) -> io.BytesIO | Path:
    return data if isinstance(data, Path) else io.BytesIO(data)
