"""`doctor` passes where all is well, and finds what is broken on purpose."""

import contextlib
import dataclasses
import io

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_npu.core.ops.cases import CASES, PORTABLE_CASES
from megatron_npu.errors import ConfigError
from megatron_npu.installation import LOWEST_VERSIONS, version_of
from megatron_npu.tools import doctor
from megatron_npu.tools.doctor.ops import cases_here
from megatron_npu.tools.doctor.transfers import TRANSFERS, check_transfers
from tests.core.ops.npu.harness import needs_wheel, stand_in_npu
from tests.device.hccl import Recorder, assert_hccl_supports
from tests.launcher import run_on_ranks

NORM = next(case for case in CASES if case.name == "RMSNorm")


def run_doctor(*argv, **options):
    """The exit status, and the cells of each row by its name."""
    status = 0
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            doctor.main(argv, **options)
        except SystemExit as exit:
            status = exit.code
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in output.getvalue().splitlines())
    return status, {row[0]: row[1:] for row in rows if row}


def test_every_op_passes_here():
    status, rows = run_doctor()
    assert status == 0, rows
    assert rows["torch"][0].startswith(torch.__version__.partition("+")[0])
    assert [rows[name][0] for name in LOWEST_VERSIONS] == [version_of(n) or "not installed" for n in LOWEST_VERSIONS]
    assert all(rows[case.name][-1] == "ok" and rows[case.name][2].endswith("x") for case in cases_here())
    with pytest.raises(ConfigError, match="--dtypes names 'fp64'"):
        run_doctor("--dtypes", "fp64")


def test_broken_ops_fail_and_the_others_still_run():
    broken = {
        "output": lambda kernels, x, weight: NORM.run(kernels, x, weight) * 1.001,
        "gradient": lambda kernels, x, weight: NORM.run(kernels, x + (x - x.detach()), weight),
        "NaN": lambda kernels, x, weight: NORM.run(kernels, x, weight) * torch.nan,
        "crash": lambda kernels, x, weight: NORM.run(kernels, x, weight[1:]),
    }
    cases = [dataclasses.replace(NORM, name=name, run=run) for name, run in broken.items()]
    status, rows = run_doctor("--dtypes", "fp32", cases=[*cases, NORM])
    assert status == 1 and rows["RMSNorm"][-1] == "ok"
    assert all(rows[name][-1].startswith("FAILED") for name in broken)


@needs_wheel
def test_it_names_ascends_kernel_or_why_that_did_not_run():
    flat = dataclasses.replace(NORM, name="flat", make=lambda maker: [maker.trained(8), maker.trained(8)])
    with stand_in_npu():
        status, rows = run_doctor(cases=[NORM, flat, *PORTABLE_CASES])
    assert status == 0 and rows["RMSNorm"][-2:] == ["npu_rms_norm", "ok"]
    fused = [case.name for case in PORTABLE_CASES if "npu_" in rows[case.name][-2]]
    assert fused == ["attention, ring's blocks, window, no flag"] and len(PORTABLE_CASES) == 7  # blocks need no flag
    assert rows["flat"][-2] == "portable" and "RMSNorm: the fused kernel needs" in rows["flat"][-1]


class _LosingLinks(TorchDispatchMode):
    """What a transfer delivers is lost."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d" and function.overloadpacket.__name__ in _TENSOR_TRANSFERS:
            target = args[0][0] if isinstance(args[0], list) else args[0]
            if target.numel() > 1000:  # not the objects' messages
                spare = target.clone()
                args = ([spare] if isinstance(args[0], list) else spare, *args[1:])
                target.fill_(1)
        return function(*args, **(kwargs or {}))


_TENSOR_TRANSFERS = ("allreduce_", "_allgather_base_", "_reduce_scatter_base_", "alltoall_base_", "broadcast_", "recv_")


def doctor_on_ranks():
    with Recorder() as recorder:
        sound = run_doctor("--dtypes", "fp32", cases=[NORM])
    assert_hccl_supports(recorder.calls)
    with _LosingLinks():
        unnoticed = [finding.name for finding in check_transfers() if not finding.problem]
    skewed = dataclasses.replace(NORM, run=lambda kernels, x, weight: NORM.run(kernels, x, weight) + dist.get_rank())
    return sound, unnoticed, run_doctor("--dtypes", "fp32", cases=[skewed])


def test_collectives_are_checked_and_one_ranks_failure_is_everyones():
    sound, unnoticed, skewed = zip(*run_on_ranks(2, doctor_on_ranks), strict=True)
    assert [status for status, _ in sound] == [0, 0] and sound[1][1] == {}
    assert {*TRANSFERS, "all-gather + matmul, 2 ranks", "matmul + reduce-scatter, 2 ranks"} <= sound[0][1].keys()
    assert float(sound[0][1]["all-to-all"][2]) > 0
    assert unnoticed[1] == ["objects and a barrier"]
    assert [status for status, _ in skewed] == [1, 1] and skewed[0][1]["RMSNorm"][-1].startswith("FAILED: on rank 1")
