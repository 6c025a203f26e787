"""Signals, kills, full disks and divergence never cost the last good checkpoint."""

import functools
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from megatron_npu.training import gpt
from megatron_npu.training.checkpointing.folders import TRACKER
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import saved, train_with
from tests.training.commands import DENSE, ROOT, figures, free_port, logged_steps, pretrain_on

KEEP_ONE = f"{DENSE} --save-interval 1 --keep-last-n-checkpoints 1"


def _signal_the_last_rank(run):
    if run.progress.iteration == 2 and dist.get_rank() == dist.get_world_size() - 1:
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_signal_to_one_rank_makes_all_save_the_same_step(tmp_path):
    flags = f"{DENSE} --hidden-dropout 0.1 --eval-iters 1 --eval-interval 2"
    outputs = run_on_ranks(2, train_with, f"{flags} --save {tmp_path} --async-save", _signal_the_last_rank)
    assert "exiting at iteration 2, as SIGTERM" in outputs[0][0] and saved(tmp_path) == (2, [2])
    resumed, unbroken = pretrain_on(2, f"{flags} --save {tmp_path}"), pretrain_on(2, flags)
    assert figures(resumed) == figures(unbroken, after=2)
    assert resumed.splitlines()[-2:] == unbroken.splitlines()[-2:]


def test_a_signal_to_torchrun_saves_though_it_reaches_the_loaders_too(tmp_path):
    launcher = f"-m torch.distributed.run --master-addr=127.0.0.1 --master-port={free_port()} --nproc-per-node=2"
    command = f"{launcher} pretrain_gpt.py {DENSE} --train-iters 5000 --num-workers 1 --save {tmp_path}"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "cwd": ROOT}
    with subprocess.Popen([sys.executable, *command.split()], **options) as process:
        (watchdog := threading.Timer(150, process.terminate)).start()
        log = ""
        while 2 not in logged_steps(log) and (line := process.stdout.readline()):
            log += line
        process.terminate()
        log += process.stdout.read()
        watchdog.cancel()
    last = max(logged_steps(log), default=None)
    assert f"exiting at iteration {last}, as SIGTERM" in log, log
    assert saved(tmp_path) == (last, [last])


def test_a_run_leaves_when_its_time_is_up(tmp_path):
    log = pretrain_on(2, f"{DENSE} --save {tmp_path} --exit-duration-in-mins 1e-9")
    assert "as --exit-duration-in-mins" in log and saved(tmp_path) == (1, [1])
    assert list(logged_steps(pretrain_on(2, f"{DENSE} --save {tmp_path} --exit-duration-in-mins 60"))) == [2, 3, 4, 5]


def _fill_the_disk_at_step_two(flags):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(run):
        if run.progress.iteration == 2 and dist.get_rank() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))

    try:
        return train_with(flags, fill)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_failed_write_keeps_the_only_checkpoint(tmp_path, mode):
    flags = f"{KEEP_ONE} --save {tmp_path} {mode}"
    pretrain_on(2, f"{flags} --exit-interval 1")
    for _, error in run_on_ranks(2, _fill_the_disk_at_step_two, flags):
        assert "iter_0000002/__1_0.distcp" in error
    assert saved(tmp_path) == (1, [1])
    assert figures(pretrain_on(2, f"{flags} --exit-interval 2")) == {
        key: value for key, value in figures(pretrain_on(2, f"{DENSE} --exit-interval 2")).items() if key[0] == 2
    }
    assert sorted(path.name for path in tmp_path.iterdir() if "metrics" not in path.name) == ["iter_0000002", TRACKER]


def _spoil_a_weight(run):
    if run.progress.iteration == 2:
        next(run.model[0].parameters()).data.view(-1)[-1] = float("inf")


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_state_that_is_not_finite_is_never_saved(tmp_path, mode):
    for _, error in run_on_ranks(2, train_with, f"{KEEP_ONE} --save {tmp_path} {mode}", _spoil_a_weight):
        assert "never saved" in error
    assert saved(tmp_path) == (1, [1])


def test_divergence_lets_a_background_save_finish(tmp_path):
    flags = f"{DENSE} --save {tmp_path} --save-interval 2 --async-save"
    for _, error in run_on_ranks(2, train_with, flags, None, _diverging_step):
        assert "--iterations-to-skip 3" in error
    assert saved(tmp_path) == (2, [2])


def _diverging_step(data_iterator, model):
    output, loss_func = gpt.forward_step(data_iterator, model)
    return output * (float("nan") if gpt.get_args().curr_iteration == 2 else 1), loss_func


def _train_until_killed(flags, delay):
    torch.set_num_threads(1)

    def arm(run):
        if not hasattr(run, "timer"):  # a save follows at once
            run.timer = threading.Timer(delay, functools.partial(os.kill, os.getpid(), signal.SIGKILL))
            run.timer.start()

    os.environ.pop("WORLD_SIZE", None)
    sys.exit(train_with(flags, arm)[1])


def test_kills_at_random_moments_of_saving_cost_nothing(tmp_path):
    flags = f"{KEEP_ONE} --hidden-dropout 0.1 --micro-batch-size 8 --train-iters 1000"
    start = time.monotonic()
    pretrain_on(1, f"{flags} --save {tmp_path} --exit-interval 1")
    span, moments, reached = min(time.monotonic() - start, 0.15), random.Random(0), 1
    for mode in ["", "--async-save"] * 3:
        arguments = f"{flags} --save {tmp_path} {mode}", moments.uniform(0, span)
        process = multiprocessing.get_context("forkserver").Process(target=_train_until_killed, args=arguments)
        process.start()
        process.join(100)
        status = process.exitcode
        process.kill()
        assert status == -signal.SIGKILL
        tracked, complete = saved(tmp_path)
        assert tracked in complete and tracked >= reached
        reached = tracked
    ending = f"{flags} --exit-interval {reached + 1}"
    assert figures(pretrain_on(1, f"{ending} --save {tmp_path}")) == figures(pretrain_on(1, ending), after=reached)
