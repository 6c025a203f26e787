"""The checks that need torch. Every rank runs them on its own device, and the first prints what any has found."""

import dataclasses
import os
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.ops import triton
from megatron_npu.core.ops.cases import OpCase
from megatron_npu.core.runtime import collectives
from megatron_npu.tools.doctor import ops, transfers, versions
from megatron_npu.tools.doctor.report import Finding, Table
from megatron_npu.training.initialize import initialize_distributed
from megatron_npu.training.utils import print_rank_0


def _worst_of_ranks(finding: Finding) -> Finding:
    if (count := collectives.world().size) == 1:
        return finding
    findings = [finding] * count
    dist.all_gather_object(findings, finding)
    if not (failed := [rank for rank, found in enumerate(findings) if found.problem]):
        return findings[0]
    first, others = findings[failed[0]], f" and {len(failed) - 1} more" if failed[1:] else ""
    return dataclasses.replace(first, problem=f"on rank {failed[0]}{others}, {first.problem}")


def _show(table: Table, findings: Iterable[Finding], heading: bool = True) -> list[Finding]:
    if heading:
        print_rank_0(table.heading())
    shown = []
    for finding in map(_worst_of_ranks, findings):
        print_rank_0(table.row(finding))
        shown.append(finding)
    return shown


def _device() -> Finding:
    notice = device.unused_npu_notice()
    problem = notice and f"{notice}. To check this device instead, set MEGATRON_NPU_DEVICE={device.device_type()}"
    return Finding("device", [f"{collectives.world().size} x {device.describe()}"], problem)


def check_device(dtypes: Sequence[str], timeout_minutes: float, cases: Sequence[OpCase] = ()) -> list[Finding]:
    """Adds the device's row to the table of versions, and prints the other tables."""
    joins = not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1
    if joins:
        initialize_distributed(timeout_minutes)
    findings = _show(versions.TABLE, [_device()], heading=False)
    kinds = [getattr(torch, name) for name in dtypes]
    _show(ops.CHOICE_TABLE, ops.chosen_kernels(kinds))
    if notice := triton.unused_notice():
        print_rank_0(f"\n{notice}")
    findings += _show(ops.TABLE, ops.check_ops(cases or ops.cases_here(), kinds))
    if not device.is_accelerator():
        print_rank_0("\nOn a CPU the inputs are tiny, so the speeds say little: see `megatron-npu bench`.")
    if collectives.world().size == 1:
        print_rank_0("\nTo check the collectives and MC2 too: torchrun --nproc-per-node N -m megatron_npu doctor")
    else:
        findings += _show(transfers.TABLE, transfers.check_transfers())
        findings += _show(transfers.MC2_TABLE, transfers.check_mc2())
    if joins:
        dist.destroy_process_group()
    return findings
