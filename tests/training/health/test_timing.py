"""The table of phases and the search for slow ranks, in real runs. The clock is made up, so no result is timed."""

import contextlib
import json
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.runtime import phases
from megatron_npu.training.metrics import work
from megatron_npu.training.metrics.logger import Logger
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import train_with
from tests.training.commands import DENSE, EP, MOE, TP, figures
from tests.training.health import delays

ALL = "--timing-log-level 2 --log-straggler --log-timers-to-tensorboard"


def tables(log):
    """For each printed table, its text by name."""
    blocks = re.findall(r"across ranks \(ms\):((?:\n    .*)+)", log)
    return [dict(re.findall(r"    ([\w-]+)\.*: (.*)", block)) for block in blocks]


def with_a_made_up_clock(case, folder, flags):
    """Each reading of the clock takes a microsecond, and only the planted sleep takes more."""
    now = [0.0]

    def advance(seconds):
        now[0] += seconds
        return now[0], 0.0

    with (
        mock.patch.object(device._HostClock, "mark", lambda _: advance(1e-6)),
        mock.patch.object(delays, "time", mock.Mock(sleep=advance)),
    ):
        return delays.run_case(case, folder, flags)


def run(ranks, case, folder, flags):
    delays.write_inputs(case, folder)
    log, timings = zip(*run_on_ranks(ranks, with_a_made_up_clock, case, folder, flags), strict=True)
    return "".join(log), timings[-1]


def test_the_phases_are_printed_and_recorded_and_the_slow_rank_is_an_event(tmp_path):
    case = delays.Case(f"{MOE} {TP} --pipeline-model-parallel-size 2 --expert-tensor-parallel-size 1 {EP}", "hook", 1)
    flags = f"{ALL} --timing-log-option all --log-interval 2 --save {tmp_path} --save-interval 3 --train-iters 5"
    log, timings = run(4, case, tmp_path, flags)
    first, second, last = tables(log)
    assert set(first) >= {
        *("batch-generator", "forward-compute", "backward-compute", "optimizer", "tensor-parallel-comm"),
        *("expert-parallel-comm", "backward-expert-parallel-comm", "pipeline-comm", "forward-send", "backward-recv"),
    }
    assert re.findall(r"rank (\d)", first["forward-recv"]) == ["2", "3"]
    assert re.findall(r"rank (\d): (\d+)", second["forward-compute"]) == [
        (r, "250" if r == "1" else "0") for r in "0123"
    ]
    assert set(second) - set(first) == set(last) == {"save-checkpoint"}
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    times = [line["forward-compute-time"] for line in lines if "event" not in line]
    assert times == pytest.approx([0.25, 0.25], abs=1e-3)
    events = [(line["iteration"], line["event"], line["ranks"], line["cause"]) for line in lines if "event" in line]
    assert events == [(4, "straggler", [1], "compute"), (5, "straggler", [1], "compute")]
    assert len(re.findall(r"straggler: rank 1 on \S+ is slow in compute", log)) == log.count("slow") == 2
    # Each stage has one layer, and sends each of its 8 x 16 tokens to two experts.
    assert (timings.figures["expert rows"].reshape(2, 2, -1).sum(1) == 256).all()


def test_a_short_run_is_judged_at_its_end_without_the_steps_that_it_passed_over(tmp_path):
    flags = "--log-interval 10 --train-iters 5 --iterations-to-skip 1 4"
    log, timings = run(2, delays.Case(DENSE, "data", 0), tmp_path, flags)
    assert re.findall(r"iteration (\d) \| straggler: rank (\d) on \S+ is slow in (\w+)", log) == [("5", "0", "data")]
    assert timings.figures["data"][0] == pytest.approx([0.25] * 2, abs=1e-3) and not tables(log)


def test_fsdp2_times_its_gathers_apart_from_the_models_own_hooks(tmp_path):
    flags = "--training.timing_log_level 1 --training.timing_log_option max --training.max_steps 3"
    log, timings = run(2, delays.Case("--parallel.fsdp_size 2", "hook", 0), tmp_path, flags)
    table = tables(log)[1]
    assert float(table["forward-compute"]) == pytest.approx(250, abs=1) and "comm-launch" not in table
    assert {"batch-generator", "backward-compute", "params-all-gather", "optimizer"} < set(table)
    assert re.findall(r"rank (\d) on \S+ is slow in (\w+)", log) == [("0", "compute")]
    assert timings.figures["positions"].all()


def phases_of_gathers():
    from torch.distributed.fsdp import fully_shard

    from megatron_npu.training.engines.fsdp2.gather_times import time_gathers

    layer, seen = torch.nn.Linear(4, 4), []
    layer.register_forward_pre_hook(lambda *_: seen.append(("own hook", recorder._path)))
    time_gathers(fully_shard(layer, mesh=dist.device_mesh.init_device_mesh("cpu", (2,))))

    class Gathers(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.extend([("gather", recorder._path)] * (function.namespace == "c10d"))
            return function(*args, **(kwargs or {}))

    with phases.recording(1) as recorder, Gathers():
        layer(torch.ones(4))
    return seen


def test_the_hooks_enclose_torchs_gather_and_nothing_else():
    assert run_on_ranks(2, phases_of_gathers)[0] == [("gather", (phases.Transfer("fsdp", "gather"),)), ("own hook", ())]


def counts_between_lines(flags):
    """Of steps 2 and 3: syncs, launches and collectives, waits for the whole device, and readings of the clock."""
    found, timed_step = [], Logger.timed_step

    def counting(logger):
        with contextlib.ExitStack() as stack:
            if logger.engine.progress.iteration in (1, 2):
                mark = mock.patch.object(device._HostClock, "mark", autospec=True, side_effect=device._HostClock.mark)
                patches = mock.patch.object(device, "synchronize"), mark, counted()
                found.append([stack.enter_context(each) for each in patches])
            timed_step(logger)

    with mock.patch.object(Logger, "timed_step", counting):
        log, error = train_with(f"{MOE} {EP} --reset-attention-mask --train-iters 4 --log-interval 4 {flags}")
    assert error is None, error
    return [(counts, waits.call_count) for waits, _, counts in found], sum(each[1].call_count for each in found), log


def test_timing_adds_no_sync_launch_or_collective_between_lines_and_changes_no_result():
    (plain, no_marks, plain_log), (timed, marks, log) = (run_on_ranks(2, counts_between_lines, f)[1] for f in ("", ALL))
    assert timed == plain and any("alltoall" in name for name in plain[0][0].launches)
    assert no_marks == 0 < marks and figures(log) == figures(plain_log)
    assert not tables(plain_log) and re.fullmatch(r"\([\d.]+, [\d.]+\)", tables(log)[0]["optimizer"])


def test_work_is_counted_by_records_documents_and_targets():
    def work_of(batch, eod=None):
        with phases.recording(1) as recorder, phases.step():
            work.count_batch(batch, eod)
        return list(recorder.steps[0].work.values())

    tokens, segments = torch.tensor([[5, 9, 5, 5], [5, 5, 5, 5]]), torch.tensor([[1, 2, 2, 0], [1, 1, 1, 1]])
    assert work_of({"tokens": tokens}) == [8, 8 + (16 + 16) / 1024, 40]
    assert work_of({"tokens": tokens}, eod=9) == [8, 8 + (4 + 4 + 16) / 1024, 40]
    packed = {"tokens": tokens, "segment_ids": segments, "loss_mask": (segments == 2).bfloat16()}
    assert work_of(packed) == [8, 8 + (1 + 4 + 1 + 16) / 1024, 16]
    assert work_of([tokens]) == work_of({"tokens": "text"}) == work_of({"text": tokens}) == []
