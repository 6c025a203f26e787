"""Defines `torch.ops.npu` from the schemas and Meta rules of an unpacked torch_npu wheel, which needs no CANN."""

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import sys
import warnings
from pathlib import Path

import torch
import yaml

VERSIONS = ("2.13.0", "2.7.1.post4")
FOLDER_VARIABLE = "MEGATRON_NPU_WHEEL_DIR"
_DTYPE_CODES = {
    **{"int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "float8_e8m0fnu": 293},
    **{"float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297},
}
_ASCEND_910B = 220


def folder_of(version):
    root = os.environ.get(FOLDER_VARIABLE) or Path(__file__).parents[4] / ".venv" / "torch-npu"
    return Path(root) / f"torch-npu-{version}"


def is_present(version):
    return (folder_of(version) / "torch_npu").is_dir()


class _AnyCode:
    def __getattr__(self, name):
        return name


@contextlib.contextmanager
def _importable_torch_npu():
    """The little that the Meta rules import. Afterwards it is gone, so nothing else believes torch_npu installed."""
    simulated = sys.modules.get("torch_npu")
    contents = {
        "torch_npu": _DTYPE_CODES,
        "torch_npu.utils": {},
        "torch_npu.utils._error_code": {"ErrCode": _AnyCode(), "ops_error": str},
        "torch_npu.npu": {},
        "torch_npu.npu.utils": {"get_cann_version": lambda *_: "8.5.0"},
        "torch_npu.npu._backends": {"get_soc_version": lambda: _ASCEND_910B},
    }
    for name, attributes in contents.items():
        module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None, is_package=True))
        vars(module).update(attributes)
        sys.modules[name] = module
    try:
        yield
    finally:
        for name in contents:
            del sys.modules[name]
        if simulated:
            sys.modules["torch_npu"] = simulated


@functools.cache
def table_of(version):
    """The ops that the wheel has kernels for: torch's under `supported`, and its own under `custom`."""
    with (folder_of(version) / "torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").open() as file:
        return yaml.load(file, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


class Wheel:
    """One at a time in a process: `unload` makes room for another version."""

    def __init__(self, version):
        self.version, self.table, package = version, table_of(version), folder_of(version) / "torch_npu"
        self._schemas = torch.library.Library("npu", "DEF")
        for entry in self.table["custom"]:
            if "Dimname" not in entry["func"]:  # newer versions of torch have dropped that type
                self._schemas.define(entry["func"])
        path = package / "op_plugin/meta/_meta_registrations.py"
        spec = importlib.util.spec_from_file_location("torch_npu_meta_rules", path)
        self._rules = importlib.util.module_from_spec(spec)
        with _importable_torch_npu(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            spec.loader.exec_module(self._rules)
        self._rules.m_aten._destroy()  # its rules for torch's own ops would outlast the test

    def unload(self):
        self._rules.m._destroy()
        self._schemas._destroy()
