"""Writes tensors as torch_npu 2.7.1 pickles those of an NPU, on a machine that lacks it."""

import contextlib
import copyreg
import enum
import sys
import types
from unittest import mock

import torch


@contextlib.contextmanager
def saving_as_on_an_npu(format_is_enum):
    def rebuild():
        raise AssertionError("only its name is stored")

    rebuild.__module__, rebuild.__qualname__ = "torch_npu.utils.storage", "_rebuild_npu_tensor"
    formats = enum.IntEnum("Format", {"FRACTAL_NZ": 29}, module="torch_npu.npu._format")
    module = types.ModuleType("torch_npu")
    vars(module).update(_rebuild_npu_tensor=rebuild, Format=formats)

    def reduce(tensor):
        return rebuild, (*tensor._reduce_ex_internal(2)[1][:6], formats.FRACTAL_NZ if format_is_enum else 29)

    modules = dict.fromkeys(["torch_npu", rebuild.__module__, formats.__module__], module)
    sys.modules.update(modules)
    try:
        with mock.patch.dict(copyreg.dispatch_table, {torch.Tensor: reduce}):
            yield
    finally:
        for name in modules:
            del sys.modules[name]
