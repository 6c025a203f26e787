"""Each op against its plain version, forward and backward, on the present device."""

import functools
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.cases import (
    CASES,
    PORTABLE_CASES,
    TOLERANCES,
    TORCH_CASES,
    Maker,
    OpCase,
    outputs_and_grads,
)
from megatron_npu.core.ops.kernels import Kernels, choose_kernels
from megatron_npu.core.ops.sparse_cases import SPARSE_CASES
from megatron_npu.core.runtime.collectives import ALONE
from megatron_npu.core.tensor_parallel.output_loss import output_loss
from megatron_npu.tools.doctor.measuring import attempt, excess, kernels_of, name_of, seconds
from megatron_npu.tools.doctor.mxfp8 import MXFP8_CASES
from megatron_npu.tools.doctor.report import Finding, Table

TABLE = Table({"op": 36, "dtype": 8, "error": 7, "speed-up": 8, "kernel": 44})
CHOICE_TABLE = Table({"op": 16, "dtype": 8, "kernel chosen with all the flags": 68})


def _loss_inputs(maker: Maker) -> list[Tensor]:
    vocabulary = 4 * maker.width
    weight = maker.fixed(vocabulary, maker.width, scale=maker.width**-0.5).requires_grad_()
    labels = torch.arange(maker.tokens, device=maker.device) * 7 % vocabulary
    return [maker.trained(maker.tokens, 1, maker.width), weight, labels[:, None]]


def _loss(kernels: Kernels, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return output_loss(hidden, weight, labels, kernels, group=ALONE, vocab_size=len(weight))


def _plain_loss(hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden[:, 0], weight).float(), labels[:, 0], reduction="none")[:, None]


LOSS = OpCase("output layer and loss", _loss_inputs, _loss, _plain_loss)


def cases_here() -> tuple[OpCase, ...]:
    """The cases that `doctor` checks on the present device."""
    portable = PORTABLE_CASES if device.is_accelerator() else ()
    return (*CASES, *SPARSE_CASES, *TORCH_CASES, LOSS, *MXFP8_CASES, *portable)


def chosen_kernels(dtypes: Iterable[torch.dtype]) -> Iterator[Finding]:
    """One row for the dtypes that share a kernel."""
    names = {name_of(dtype): choose_kernels(dtype).names() for dtype in dtypes}
    for op in Kernels().names():
        for kernel in dict.fromkeys(chosen[op] for chosen in names.values()):
            sharing = [dtype for dtype, chosen in names.items() if chosen[op] == kernel]
            yield Finding(op, ["any" if len(sharing) == len(names) > 1 else " ".join(sharing), kernel])


def _check(case: OpCase, dtype: torch.dtype) -> Finding:
    place, is_large = device.current_device(), device.is_accelerator()
    errors = [case.error(place, dtype, large) for large in {False, is_large}]
    inputs = case.inputs(place, dtype, is_large)
    fast, plain = (functools.partial(outputs_and_grads, side, inputs) for side in (case.fast(dtype), case.plain))
    kernels, remark = kernels_of(fast)
    cells = [name_of(dtype), f"{max(errors):.1e}", f"{seconds(plain) / seconds(fast):.2f}x", kernels]
    return Finding(case.name, cells, excess(max(errors), TOLERANCES[dtype]), remark)


def check_ops(cases: Iterable[OpCase], dtypes: Iterable[torch.dtype]) -> Iterator[Finding]:
    for case in cases:
        for dtype in dtypes:
            yield attempt(case.name, name_of(dtype), functools.partial(_check, case, dtype))
