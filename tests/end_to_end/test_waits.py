"""Every wait ends with a message, and a side output that fails is only a warning."""

import multiprocessing
import os
import re
import shutil
import signal
import threading
from unittest import mock

import pytest
import torch.distributed as dist

from megatron_npu.core.dist_checkpointing import storage
from megatron_npu.core.pipeline_parallel import links
from megatron_npu.core.runtime import failure, job
from megatron_npu.errors import DataError
from megatron_npu.training import gpt, pretrain
from megatron_npu.training.data import loader as data
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.metrics import tensorboard
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import saved, train_with
from tests.training.commands import DENSE, free_port, logged_steps

SHORT = f"{DENSE} --train-iters 3"


def _be_a_node(rank, port, log, ready, flags, fault):
    """Node 0 holds the store, as torchrun's first agent does."""
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MEGATRON_NPU_DEVICE="cpu", OMP_NUM_THREADS="1")
    _store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False) if rank == 0 else None
    failure._STORE_SECONDS = links._STORE_SECONDS = failure._ROLL_CALL_SECONDS = 1
    fault(rank)
    ready.wait(100)
    pretrain(gpt.datasets_provider, gpt.model_provider, None, gpt.forward_step, argv=flags.split())


def ending_of_node_1(tmp_path, flags, fault):
    context, port = multiprocessing.get_context("forkserver"), free_port()
    ready = context.Barrier(2)
    nodes = [
        context.Process(target=_be_a_node, args=(rank, port, tmp_path / f"{rank}.log", ready, flags, fault))
        for rank in range(2)
    ]
    try:
        for node in nodes:
            node.start()
        nodes[1].join(100)
        log = (tmp_path / "1.log").read_text()
        assert "Traceback" not in log, log
        return nodes[1].exitcode, log
    finally:
        for node in nodes:
            node.kill()
            node.join()


def _after_the_first_step(action):
    step = MegatronEngine.train_step

    def train_step(run):
        if run.progress.iteration == 1:
            action()
        return step(run)

    MegatronEngine.train_step = train_step


def _freeze_node_0(rank):
    if rank == 0:
        _after_the_first_step(lambda: os.kill(os.getpid(), signal.SIGSTOP))


@pytest.mark.long
def test_a_frozen_node_that_holds_the_store_ends_the_others(tmp_path):
    flags = f"{SHORT} --pipeline-model-parallel-size 2 --distributed-timeout-minutes 0.1"
    status, log = ending_of_node_1(tmp_path, flags, _freeze_node_0)
    assert status == 1 and re.search(r"rank 1 on \S+ gave up waiting for .*rank 0", log), log


def _freeze_node_0_and_meet_bad_data(rank):
    def fail():
        threading.Event().wait(1)
        raise DataError("a bad record")

    _freeze_node_0(rank) if rank == 0 else _after_the_first_step(fail)


def test_a_mistake_is_told_though_the_store_is_frozen(tmp_path):
    status, log = ending_of_node_1(tmp_path, SHORT, _freeze_node_0_and_meet_bad_data)
    assert status == 2 and log.count("error: a bad record") == 1, log


def _die_in_the_second_save(rank):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    write = storage.write_payload
    if rank == 0:
        storage.write_payload = lambda path, entries: (die if "iter_0000002" in str(path) else write)(path, entries)


@pytest.mark.parametrize("mode", ["", "--async-save"])
def test_a_peer_lost_during_a_save_is_named_and_costs_only_that_save(tmp_path, mode):
    flags = f"{SHORT} --train-iters 2 --save {tmp_path}/run --save-interval 1 {mode}"
    status, log = ending_of_node_1(tmp_path, flags, _die_in_the_second_save)
    assert status == 1 and re.search(r"rank 1 on \S+ gave up waiting for .*checkpoint", log), log
    assert saved(tmp_path / "run") == (1, [1])


def _hang(*_):
    threading.Event().wait()


def _stop_the_disk(rank):
    job.timeout_seconds = lambda: 2.0
    storage.write_payload = _hang


@pytest.mark.parametrize("mode", ["", "--async-save"])
@pytest.mark.long
def test_a_save_that_is_stuck_on_all_ranks_ends(tmp_path, mode):
    flags = f"{SHORT} --train-iters 1 --save {tmp_path}/run {mode}"
    status, _ = ending_of_node_1(tmp_path, flags, _stop_the_disk)
    logs = "".join(log.read_text() for log in tmp_path.glob("*.log"))  # the first to give up is a lost peer
    assert status == 1 and f"gave up waiting for the save to {tmp_path}/run/iter_0000001" in logs, logs


def _save_on_a_slow_disk(flags):
    write = storage.write_payload

    def write_slowly(path, entries):
        for size in range(25):
            path.write_bytes(b"x" * (size + 1))
            threading.Event().wait(0.1)
        return write(path, entries)

    with (
        mock.patch.object(storage, "write_payload", write_slowly),
        mock.patch.object(job, "timeout_seconds", lambda: 1),
    ):
        return train_with(flags)[1]


def test_a_save_that_is_only_slow_is_waited_for(tmp_path):
    assert run_on_ranks(1, _save_on_a_slow_disk, f"{SHORT} --train-iters 1 --async-save --save {tmp_path}") == [None]
    assert saved(tmp_path) == (1, [1])


def _stop_the_data(rank):
    job.timeout_seconds = lambda: 1.0
    data.default_collate = _hang


def test_data_that_is_stuck_on_all_ranks_ends_the_run(tmp_path):
    status, log = ending_of_node_1(tmp_path, SHORT, _stop_the_data)
    assert status == 1 and re.search(r"rank 1 on \S+ has waited \d+ s for its next samples.*the disk", log), log


def _lose_the_folder_for_two_steps(flags, folder):
    def meddle(run):
        if run.progress.iteration == 2:
            shutil.rmtree(folder)
            folder.touch()
        if run.progress.iteration == 4:
            folder.unlink()
            folder.mkdir()

    with mock.patch.object(tensorboard, "_RETRY_SECONDS", 0):
        return train_with(flags, meddle)


def test_side_outputs_that_fail_are_one_warning_each_and_tensorboard_comes_back(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    pytest.importorskip("matplotlib")
    folder = tmp_path / "side"
    flags = f"{DENSE} --tensorboard-dir {folder} --plot-dir {folder} --profile-save-path {folder}"
    flags += " --profile --profile-step-start 1 --profile-step-end 2"
    ((log, error),) = run_on_ranks(1, _lose_the_folder_for_two_steps, flags, folder)
    assert error is None and list(logged_steps(log)) == [1, 2, 3, 4, 5]
    warned = re.findall(r"warning: cannot write to (\S+)", log)
    assert sorted(warned) == ["--plot-dir", "--profile-save-path", "--tensorboard-dir"], log
    assert [event.step for event in events.EventAccumulator(str(folder)).Reload().Scalars("lm loss")] == [4, 5]
