"""One writer for a folder of checkpoints."""

import contextlib
import multiprocessing
import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from megatron_npu.core.runtime import collectives
from megatron_npu.errors import CheckpointError
from megatron_npu.training.checkpointing import claim as claims
from megatron_npu.training.checkpointing.claim import Claim, claiming
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import saved, train_with
from tests.training.commands import DENSE, pretrain_on, refusal_on
from tests.training.engines.fsdp2.commands import fsdp2_on, write_model, write_records

SHORT = f"{DENSE} --num-layers 1 --train-iters 2"


def _take(claim):
    while not claim.try_to_take():
        pass


def _hold(folder, connection):
    _take(Claim(folder))
    connection.send("held")
    time.sleep(100)


def test_a_live_job_keeps_others_out_even_when_suspended_and_a_killed_one_does_not(tmp_path):
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe()
    (holder := context.Process(target=_hold, args=(tmp_path, theirs))).start()
    try:
        assert ours.poll(100)
        os.kill(holder.pid, signal.SIGSTOP)
        assert f"in use by another job (process {holder.pid} on" in refusal_on(2, f"{SHORT} --save {tmp_path}")
        assert "random weights" in pretrain_on(1, f"{SHORT} --load {tmp_path}"), "readers are let in"
    finally:
        holder.kill()
        holder.join()
    assert "sign of life" not in pretrain_on(2, f"{SHORT} --save {tmp_path}")
    assert saved(tmp_path) == (2, [2]) and not list(tmp_path.glob(".*"))


def test_fsdp2_and_convert_keep_out_too(tmp_path):
    from megatron_npu.tools import convert

    model = write_model(tmp_path / "model", "llama")
    write_records(data := tmp_path / "records.jsonl")
    with claiming(folder := tmp_path / "out/checkpoints"):
        with pytest.raises(CheckpointError, match=r"training\.output_dir .* is in use"):
            fsdp2_on(1, model, data, tmp_path / "out")
        with pytest.raises(CheckpointError, match=r"--save-dir .* is in use"):
            convert.main(f"--load-dir {model} --save-dir {folder} --to megatron".split())
    assert not any(folder.iterdir())


@contextlib.contextmanager
def _on_other_machines():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(claims, "_place", lambda _: None)
        patch.setattr(claims, "_HEARTBEAT_SECONDS", 0.02)
        yield patch


def test_a_job_on_another_machine_is_live_while_its_claim_changes(tmp_path):
    with _on_other_machines() as patch, claiming(tmp_path) as first:
        with pytest.raises(CheckpointError, match="is in use"):
            _take(Claim(tmp_path))
        first.check()
        first._released.set()  # it falls silent
        first._heartbeat.join()
        patch.setattr(claims, "_SILENCE_SECONDS", 0.2)
        with claiming(tmp_path), pytest.raises(CheckpointError, match="another job took over"):
            first.check()
    assert not any(tmp_path.iterdir())


def test_a_claim_that_is_copied_or_cut_short_only_delays_the_start(tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "_SILENCE_SECONDS", 0.2)
    with claiming(tmp_path / "run"):
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy")
        (copy / ".cut.claim").write_text('{"host": "no')
        with claiming(copy):
            assert len(list(copy.glob("*.claim"))) == 1


def _count_meetings(folder):
    with (
        mock.patch.object(claims, "_SILENCE_SECONDS", 0.5),
        mock.patch.object(collectives, "reduce_number", wraps=collectives.reduce_number) as meeting,
        claiming(folder),
    ):
        return meeting.call_count


def test_the_ranks_keep_meeting_while_a_claim_is_watched_so_that_none_times_out(tmp_path):
    (tmp_path / ".killed.claim").write_text('{"host": "elsewhere"}')
    assert min(run_on_ranks(2, _count_meetings, tmp_path)) > 3
    assert not list(tmp_path.glob("*.claim"))


def test_of_jobs_that_start_together_exactly_one_gets_in(tmp_path):
    class Racer(Claim):
        def _record(self, beat):
            if not vars(self).setdefault("has_met", False):
                self.has_met = True
                have_all_looked.wait(30)
            return super()._record(beat)

    have_all_looked, racers = threading.Barrier(4), [Racer(tmp_path) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outcomes = [future.exception() for future in [pool.submit(_take, racer) for racer in racers]]
    for racer in racers:
        racer.release()
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["CheckpointError"] * 3 + ["NoneType"]


def _lose_the_claim(run):
    if run.progress.iteration == 2 and run.args.rank == 0:
        (name,) = (name for name in os.listdir(run.args.save) if name.endswith(".claim"))
        os.rename(path := os.path.join(run.args.save, name), f"{path}-lost")


def _tidy_up(run):
    for name in os.listdir(run.args.save):
        if name.endswith(".claim"):
            os.unlink(os.path.join(run.args.save, name))


def test_a_job_that_has_been_replaced_saves_no_more_but_a_deleted_claim_costs_nothing(tmp_path):
    flags = f"{SHORT} --save {tmp_path} --save-interval 1 --keep-last-n-checkpoints 1"
    for _, error in run_on_ranks(2, train_with, flags, _lose_the_claim):
        assert "another job took over" in error
    assert saved(tmp_path) == (1, [1])
    ((_, error),) = run_on_ranks(1, train_with, flags, _tidy_up)
    assert error is None and saved(tmp_path) == (2, [2])
