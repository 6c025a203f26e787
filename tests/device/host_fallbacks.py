"""Which of torch's ops torch_npu has no kernel for, and so runs on the host, by the tables in its wheels."""

import functools

import torch

from tests.core.ops.npu.wheel import VERSIONS, is_present, table_of
from tests.device.vector_cores import SlowOpError


def _form(name, overload):
    """torch turns an op's plain and in-place forms into the one with `out`, so these three count as one."""
    schema = getattr(getattr(torch.ops.aten, name, None), overload or "default", None)
    inputs = [argument.name for argument in schema._schema.arguments if not argument.is_out] if schema else None
    return name.removesuffix("_"), inputs and tuple(inputs)


@functools.cache
def _forms_in(version):
    entries = (entry["func"] if isinstance(entry, dict) else entry for entry in table_of(version)["supported"])
    return {_form(*entry.partition("(")[0].partition(".")[::2]) for entry in entries}


@functools.cache
def refuse_without_kernel(name, overload):
    for version in filter(is_present, VERSIONS):
        if _form(name, overload) not in _forms_in(version):
            raise SlowOpError(f"{name}.{overload or 'default'} falls back to the host in torch_npu {version}")
