"""Mistakes, lost peers and timeouts end with a message on every rank, never with a hang."""

import re
import socket
import sys
import textwrap
import time

import pytest
import torch
import torch.distributed as dist

from examples import multi_parameter_pipeline as example
from megatron_npu.core import parallel_state
from megatron_npu.errors import CommunicationError, ConfigError
from tests.core.pipeline_parallel import toys
from tests.launcher import run_on_ranks
from tests.models import tiny_config, use_layout
from tests.training.commands import EP, MOE, launch, torchrun


def wrongly_declared(shapes, wrong_ranks):
    use_layout(tiny_config(num_layers=8, pp=dist.get_world_size()))
    chunks = example.build_chunks()
    declared = shapes if dist.get_rank() in wrong_ranks else example.SHAPES
    chunks[0].config = tiny_config(use_multiparameter_pipeline_model_parallel=True, pipeline_tensor_shapes=declared)
    with pytest.raises(ConfigError) as caught:
        example.run_step(chunks, 4)
    return str(caught.value)


@pytest.mark.parametrize(("world", "wrong_ranks"), [(2, [0, 1]), (2, [1]), (4, [2])])
@pytest.mark.parametrize(
    ("last", "message"),
    [
        (
            [{"shape": (11, 2), "dtype": torch.int64}],
            "tensor 3: expected (11, 2) torch.int64, actual (12, 2) torch.int64",
        ),
        (
            [{"shape": (12, 2), "dtype": torch.int32}],
            "tensor 3: expected (12, 2) torch.int32, actual (12, 2) torch.int64",
        ),
        ([], "torch.float32]; actual 4 tensors"),
    ],
    ids=["shape", "dtype", "count"],
)
def test_a_wrong_declaration_stops_every_rank(world, wrong_ranks, last, message):
    for text in run_on_ranks(world, wrongly_declared, example.SHAPES[:3] + last, wrong_ranks, timeout=40):
        assert message in text


def mistake(settings, lengths_by_rank):
    chunks = toys.toy_chunks(**settings)
    with pytest.raises(ConfigError) as caught:
        toys.run(chunks, lengths_by_rank[dist.get_rank()])
    with pytest.raises(ConfigError, match="an earlier error closed"):
        toys.run(chunks, [4, 4])
    chunks = toys.toy_chunks(pp=2)
    toys.assert_equals_serial(chunks, [4, 4], toys.run(chunks, [4, 4]))
    return str(caught.value)


@pytest.mark.parametrize(
    ("settings", "lengths", "message"),
    [
        ({"vpp": 2}, [[4, 4, 4, 3]] * 2, r"micro-batch 3.*expected \(4, 3\).*actual \(3, 3\).*--variable-seq-lengths"),
        ({}, [[4, 4, 5, 4]] * 2, r"micro-batch 2.*expected \(4, 3\).*actual \(5, 3\)"),
        ({}, [[4] * 4, [4] * 3], "num_microbatches is 4 on rank 0, but 3"),
        ({"use_multiparameter_pipeline_model_parallel": False}, [[4]] * 2, "set --use-multiparameter"),
    ],
)
def test_a_mistake_in_a_step_stops_both_ranks_and_new_links_work(settings, lengths, message):
    for text in run_on_ranks(2, mistake, {"pp": 2, **settings}, lengths, timeout=40):
        assert re.search(message, text)


def stalled_first_stage():
    chunks = toys.toy_chunks(pp=2)
    parallel_state.destroy_model_parallel()
    dist.barrier()  # the short timeout holds for connecting too
    parallel_state.initialize_model_parallel(1, 2, distributed_timeout_minutes=3 / 60)
    delays = iter([0, 4 * (dist.get_rank() == 0), 0])

    def step(data_iterator, model):
        time.sleep(next(delays))
        return toys.step(data_iterator, model)

    with pytest.raises(CommunicationError) as caught:
        toys.run(chunks, [4] * 3, step)
    return str(caught.value)


def test_a_timeout_names_host_action_peer_micro_batch_and_tensor():
    _, waiting = run_on_ranks(2, stalled_first_stage, timeout=40)
    assert waiting.startswith(f"rank 1 on {socket.gethostname()} gave up waiting for ")
    assert re.search(r"tensor 0, \(4, 3\) torch.float32.*for the \w+ pass of micro-batch [01] on stage", waiting)
    assert "rank 0" in waiting


def pretrain_with_a_fault_on_rank_1(folder, fault, flags):
    (script := folder / "faulty.py").write_text(
        textwrap.dedent(f"""
        import itertools, os, signal, time
        from megatron_npu.core.enums import ModelType
        from megatron_npu.training import gpt, pretrain

        passes = itertools.count()

        def forward_step(data_iterator, model):
            if next(passes) == 5 and os.environ["RANK"] == "1":
                {fault}
            return gpt.forward_step(data_iterator, model)

        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # so that each rank has to end by itself
        pretrain(gpt.datasets_provider, gpt.model_provider, ModelType.encoder_or_decoder, forward_step)
        """)
    )
    status, output = torchrun(2, f"{MOE} {flags}", script=str(script))
    assert status != 0, output
    return output


def test_a_killed_rank_ends_the_job(tmp_path):
    fault = "os.kill(os.getpid(), signal.SIGKILL)"
    output = pretrain_with_a_fault_on_rank_1(tmp_path, fault, "--pipeline-model-parallel-size 2")
    assert re.search(r"rank 0 on \S+ gave up waiting for .*rank 1.* of micro-batch \d", output), output


@pytest.mark.long
def test_a_stalled_rank_ends_the_job_and_the_moe_layer_is_named(tmp_path):
    output = pretrain_with_a_fault_on_rank_1(tmp_path, "time.sleep(600)", f"{EP} --distributed-timeout-minutes 0.1")
    assert re.search(r"rank 0 on \S+ gave up waiting for .*layer 1.*forward pass of micro-batch 1", output), output
    assert re.search(r"rank 1 on \S+ stops, since rank 0 on \S+ gave up", output), output


def test_the_watchdog_reports_device_work_that_never_ends_and_then_ends_the_process():
    program = """
import time, types, torch
from unittest import mock
from megatron_npu.core.runtime import collectives, watchdog
group = collectives.Group("ep", (0, 1), 0, object(), timeout_seconds=2)
def start(what, is_done):
    work = types.SimpleNamespace(wait=lambda: None, is_completed=lambda: is_done)
    with mock.patch("torch.distributed.all_reduce", return_value=work), watchdog.during("pass 3"):
        return collectives.all_reduce(torch.ones(1), group, what=what)
with mock.patch.object(watchdog, "needs_watching", return_value=True):
    start("what has ended", True)
    start("what the stream has passed", False).wait()
    start("the dispatch of MoE layer 7", False)
time.sleep(30)
"""
    status, output = launch([sys.executable, "-c", program])
    (line,) = re.findall(r"rank 0 on \S+ has waited \d+ s for (.*)", output)
    assert status == 1 and line.startswith("the dispatch of MoE layer 7 in the ep group") and "during pass 3" in line
