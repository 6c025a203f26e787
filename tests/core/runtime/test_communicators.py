"""Which groups share a communicator, their buffers, and HCCL's timeouts."""

import os
import random
import sys
import types
from datetime import timedelta

import pytest
import torch.distributed as dist

from megatron_npu.core import device, parallel_state
from megatron_npu.core.fsdp2.config import ParallelEngineConfig
from megatron_npu.core.fsdp2.parallel_state import ParallelState
from megatron_npu.core.runtime import hccl
from megatron_npu.core.runtime.groups import GroupOptions, communicators_of
from megatron_npu.core.runtime.job import join_job
from megatron_npu.core.runtime.topology import Topology
from megatron_npu.errors import ConfigError
from megatron_npu.training.initialize import initialize_megatron
from tests.launcher import run_on_ranks
from tests.training.commands import EP, MOE, TP, pretrain_on, refusal_on

VARIABLES = ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT", "HCCL_BUFFSIZE", "P2P_HCCL_BUFFSIZE")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if name not in VARIABLES})
    monkeypatch.setattr(hccl, "_set_by_us", {})


@pytest.mark.parametrize("seed", range(40))
def test_transfers_that_run_side_by_side_never_share(seed):
    draw = random.Random(seed)
    tp, cp, pp, dp = (draw.choice([1, 1, 2, 3, 4]) for _ in range(4))
    etp = draw.choice([1, tp])
    ep = draw.choice([size for size in range(1, 65) if tp * cp * dp // etp % size == 0])
    layout, overlaps = Topology(tp * cp * pp * dp, tp, pp, cp, ep, etp), draw.random() < 0.5
    chosen = communicators_of(layout, GroupOptions(overlaps_data_parallel=overlaps, pairs_passes=seed % 2 == 1))
    links = [kind for kind in chosen if kind.startswith("link")]
    apart = [(["tp", "etp"], ["ep", "etp-ep"]), *(([kind], chosen.keys() - {kind}) for kind in ["pp", *links])]
    if overlaps:
        apart.append((["dp-cp", "edp"], ["tp", "etp", "cp", "tp-cp", "ep", "etp-ep"]))
    if seed % 2:
        apart.append((["cp", "tp-cp"], ["ep", "etp-ep"]))
    for some, others in apart:
        assert all(chosen[a] != chosen[b] or len(chosen[a].members[0]) == 1 for a in some for b in others)
    for kind in chosen.keys() - {"embedding", *links}:
        assert sorted(map(list, chosen[kind].members)) == sorted(layout.groups(kind))
    assert all(chosen[kind].megabytes is None for kind in ("tp", "etp", "cp", "ep", "dp-cp", "edp", "embedding"))


def _sharers(flags):
    initialize_megatron(argv=flags.split())
    by_handle = {}
    for kind in ("tp", "etp", "tp-cp", "ep", "etp-ep", "dp", "dp-cp", "edp", "tp-dp-cp"):
        if (group := parallel_state.get_group(kind)).size > 1:
            by_handle.setdefault(group.handle, []).append(group.name)
    return sorted(" ".join(kinds) for kinds in by_handle.values())


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (EP, ["ep etp-ep dp dp-cp tp-dp-cp"]),
        (f"{EP} --overlap-grad-reduce", ["dp dp-cp", "ep etp-ep tp-dp-cp"]),
        (f"{TP} {EP} --expert-tensor-parallel-size 1", ["ep etp-ep", "tp tp-cp tp-dp-cp"]),
        ("--overlap-grad-reduce", ["dp dp-cp edp tp-dp-cp"]),
    ],
)
def test_groups_of_equal_ranks_are_one_process_group(flags, expected):
    assert run_on_ranks(2, _sharers, f"{MOE} {flags}") == [expected] * 2


def _engine_groups():
    sizes = {"fully_shard_parallel_size": 2, "context_parallel_size": 2}
    states = [ParallelState(ParallelEngineConfig(**sizes, **{name: 2})) for name in ENGINE_EXPERTS]
    return [{name: state.group(name).handle.group_name for name in ("fsdp", "efsdp", "ep", "cp")} for state in states]


ENGINE_EXPERTS = ("expert_fully_shard_parallel_size", "expert_parallel_size")


def test_the_engine_keeps_the_transfers_of_fsdp_apart_from_those_of_the_layers():
    sharded, split = run_on_ranks(2, _engine_groups)[0]
    assert sharded["fsdp"] == sharded["efsdp"] == split["fsdp"] != sharded["cp"]
    assert split["cp"] == split["ep"] != split["fsdp"]


def _sizes(text, **options):
    chosen = communicators_of(Topology(32, tp=2, pp=2, ep=2), GroupOptions(text, **options))
    return {kind: communicator.megabytes for kind, communicator in chosen.items()}


def test_small_messages_get_small_buffers_and_the_flag_sets_any():
    plain = _sizes(None, expert_tp_ep_carries_tokens=False)
    assert [plain[kind] for kind in ("etp-ep", "tp-dp-cp", "tp-pp", "pp")] == [16] * 4
    assert _sizes(None)["etp-ep"] is None
    given = _sizes(" dp:50; tp:300,exp:400 ;tp_dp_cp:4;dp_modulo_exp:9;dp_modulo_exp:7;")
    assert [given[kind] for kind in ("dp-cp", "tp", "etp", "ep", "tp-dp-cp", "edp")] == [50, 300, 300, 400, 4, 7]
    assert _sizes("tp_cp:4")["tp"] == 200, "the size for a few counts must not become that of the activations"
    os.environ["HCCL_BUFFSIZE"] = "8"
    assert _sizes(None)["pp"] == 8


@pytest.mark.parametrize("text", ["tensor:10", "tp", "tp:0", "tp:1.5", "tp:-3", "tp:10 dp:10", f"tp:{'9' * 5000}"])
def test_a_bad_size_or_name_is_refused(text):
    with pytest.raises(ConfigError, match="--hccl-group-buffer"):
        hccl.buffer_sizes(text)


def test_start_up_says_where_the_flag_does_nothing():
    log = pretrain_on(1, f"{MOE} --train-iters 0 --hccl-group-buffer tp:9;cp_ring:9")
    assert "no effect on cp_ring" in log and "no effect without an NPU" in log
    assert "names the group 'xp'" in refusal_on(1, f"{MOE} --hccl-group-buffer xp:9")


@pytest.mark.parametrize(
    ("minutes", "users", "expected"),
    [
        (10, {}, ("720", "1836")),
        (45.01, {}, ("2821", "2821")),
        (600, {}, ("7200", "36120")),
        (60, {"HCCL_CONNECT_TIMEOUT": "150", "HCCL_EXEC_TIMEOUT": "0"}, ("150", "0")),
    ],
)
def test_hccl_gives_up_later_than_we_do_unless_the_user_says_otherwise(minutes, users, expected):
    os.environ.update(users)
    for timeout in (1, minutes, 2):
        hccl.raise_timeouts(timedelta(minutes=timeout))
    assert tuple(os.environ[name] for name in VARIABLES[:2]) == expected


def test_on_an_npu_the_sizes_and_timeouts_reach_the_backend(monkeypatch):
    __import__("torch.testing._internal.distributed.fake_pg")
    c10d = types.SimpleNamespace(ProcessGroupHCCL=types.SimpleNamespace(Options=types.SimpleNamespace))
    monkeypatch.setitem(
        sys.modules, "torch_npu", types.SimpleNamespace(_C=types.SimpleNamespace(_distributed_c10d=c10d))
    )
    made, start, create = {}, dist.init_process_group, dist.new_group

    def init_process_group(backend, pg_options, **_):
        made["world"] = pg_options.hccl_config, os.environ["HCCL_CONNECT_TIMEOUT"]
        start("fake", store=dist.HashStore(), rank=0, world_size=8)

    def new_group(ranks, timeout, pg_options, group_desc):
        made[group_desc] = pg_options and pg_options.hccl_config["hccl_buffer_size"]
        return create(ranks, timeout)

    monkeypatch.setattr(device, "distributed_backend", lambda: "hccl")
    for function in (init_process_group, new_group):
        monkeypatch.setattr(dist, function.__name__, function)
    monkeypatch.setattr(dist, "get_backend_config", lambda *_: "cpu:gloo,npu:hccl")
    join_job(timedelta(minutes=10), buffer_megabytes=16)
    try:
        parallel_state.initialize_model_parallel(2, 2, group_options=GroupOptions("tp:64;pp:32"))
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()
    assert made["world"] == ({"hccl_buffer_size": 16}, "720")
    assert (made["tp"], made["dp-cp"], made["tp-pp"]) == (64, None, 16)
    assert (os.environ["P2P_HCCL_BUFFSIZE"], os.environ["HCCL_CONNECT_TIMEOUT"]) == ("32", "1920")
