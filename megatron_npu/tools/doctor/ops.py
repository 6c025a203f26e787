"""Each op against its plain version, forward and backward, on the present device."""

import functools
from collections.abc import Iterable, Iterator

import torch

from megatron_npu.core import device
from megatron_npu.core.ops.cases import TOLERANCES, OpCase, outputs_and_grads
from megatron_npu.tools.doctor.measuring import attempt, excess, kernels_of, name_of, seconds
from megatron_npu.tools.doctor.report import Finding, Table

TABLE = Table({"op": 36, "dtype": 8, "error": 7, "speed-up": 8, "kernel": 44})


def _check(case: OpCase, dtype: torch.dtype) -> Finding:
    place, is_large = device.current_device(), device.is_accelerator()
    errors = [case.error(place, dtype, large) for large in {False, is_large}]
    inputs = case.inputs(place, dtype, is_large)
    fast, plain = (functools.partial(outputs_and_grads, side, inputs) for side in (case.fast, case.plain))
    kernels, remark = kernels_of(fast)
    cells = [name_of(dtype), f"{max(errors):.1e}", f"{seconds(plain) / seconds(fast):.2f}x", kernels]
    return Finding(case.name, cells, excess(max(errors), TOLERANCES[dtype]), remark)


def check_ops(cases: Iterable[OpCase], dtypes: Iterable[torch.dtype]) -> Iterator[Finding]:
    for case in cases:
        for dtype in dtypes:
            yield attempt(case.name, name_of(dtype), functools.partial(_check, case, dtype))
