"""The headroom of `plan --suggest`, the place of the user's own layout, and the reasons for the order."""

import pytest

from megatron_npu.tools.plan.advice import advice_text
from megatron_npu.tools.plan.headroom import Headroom
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.training.arguments import core_transformer_config_from_args
from tests.tools.plan.launches import QWEN3_30B, command, plan

GIB = 2**30
MODEL = f"{QWEN3_30B} --num-layers 2 --num-experts 32 --padded-vocab-size 8192 --world-size 4 --devices-per-node 2"
ACROSS_NODES = f"{MODEL} --pipeline-model-parallel-size 1 --expert-model-parallel-size 4"


@pytest.fixture(autouse=True)
def default_buffers(monkeypatch):
    monkeypatch.delenv("HCCL_BUFFSIZE", raising=False)
    monkeypatch.delenv("P2P_HCCL_BUFFSIZE", raising=False)


def test_the_users_layout_is_ranked_and_the_winner_explained(capsys):
    report = plan(capsys, f"{ACROSS_NODES} --suggest --device-memory-gb 64")
    first, given = report["suggestions"][0], report["given_layout"]
    assert given["peak_bytes_per_rank"] == report["peak_bytes_per_rank"] and given["place"] > 1
    assert f"{1 - 1 / given['relative_step_time']:.1%} shorter than that of your layout" in report["why_first"]
    assert "EP traffic between nodes" in report["why_first"] and sum(given["time_shares"].values()) == pytest.approx(1)
    assert f"Your layout ranks number {given['place']}" in advice_text(report)

    # Who follows the advice is told to keep that layout, and it is listed once.
    launch = f"{' '.join(first['argv'])} --world-size 4 --devices-per-node 2 --suggest"
    again = plan(capsys, f"{launch} --device-memory-gb 64")
    assert [each["is_given"] for each in again["suggestions"]] == [True] + [False] * 7
    times = [[each["relative_step_time"] for each in found["suggestions"]] for found in (report, again)]
    assert times[0] == pytest.approx(times[1], rel=1e-3) and "ranks first" in advice_text(again)


def test_a_layout_that_only_just_fits_is_passed_over(capsys):
    roomy = plan(capsys, f"{ACROSS_NODES} --suggest --device-memory-gb 64")["suggestions"][0]
    flags = f"{ACROSS_NODES} --suggest --device-memory-gb {roomy['needed_bytes_per_rank'] / GIB * 64 / 60}"
    report = plan(capsys, flags)
    assert report["suggestions"] and report["passed_over"]["flags"] == roomy["flags"]
    for each in report["suggestions"]:
        assert each["needed_bytes_per_rank"] + each["uneven_routing_bytes"] <= 0.9 * report["device_memory_bytes"] + 1
    assert "--headroom-percent 10" in advice_text(report) and "Passed over" in advice_text(report)
    bare = plan(capsys, f"{flags} --headroom-percent 0 --routing-imbalance 1")
    assert bare["suggestions"][0]["flags"] == roomy["flags"] and bare["passed_over"] is None


def test_uneven_routing_costs_the_rows_that_the_busiest_rank_keeps(capsys):
    report = plan(capsys, f"{ACROSS_NODES} --suggest --device-memory-gb 64 --routing-imbalance 2")
    given, rows = report["given_layout"], 4096 * 8
    kept_by_a_layer = rows * (2048 + 2 * 768) * 2  # the experts' input and the first product, in bf16
    assert 2 * kept_by_a_layer <= given["uneven_routing_bytes"] <= 5 * kept_by_a_layer

    memory = (given["needed_bytes_per_rank"] + given["uneven_routing_bytes"] / 2) / GIB
    flags = f"--suggest --device-memory-gb {memory} --routing-imbalance 2 --headroom-percent 0"
    report = plan(capsys, f"{ACROSS_NODES} {flags}")
    assert report["fits"] and report["given_layout"]["place"] is None
    assert not any(each["is_given"] for each in report["suggestions"])
    assert "Your layout is not ranked, as it lacks" in advice_text(report)


@pytest.mark.parametrize(
    ("flags", "load"),
    [
        ("--expert-model-parallel-size 4", 3),
        ("--expert-model-parallel-size 2", 2),
        ("--expert-model-parallel-size 1", None),
        ("--expert-model-parallel-size 4 --moe-router-topk 4", 2),
        ("--expert-model-parallel-size 4 --moe-expert-capacity-factor 1.25", 1.25),
        ("--expert-model-parallel-size 4 --moe-expert-capacity-factor 1.25 --moe-pad-expert-input-to-capacity", None),
    ],
)
def test_a_rank_is_never_busier_than_it_can_be(flags, load):
    sizes = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --micro-batch-size 1"
    experts = "--num-experts 8 --disable-bias-linear --moe-token-dispatcher-type alltoall"
    args = Launch(tuple(f"{sizes} {experts} {flags}".split()), 4).completed()[0].checked()
    busiest = Headroom(GIB, 10, 3).busiest_rank_config(core_transformer_config_from_args(args))
    assert (busiest and busiest.moe_expert_capacity_factor) == load


@pytest.mark.parametrize("flag", ["--headroom-percent 100", "--headroom-percent nan", "--routing-imbalance 0.5"])
def test_a_senseless_headroom_is_refused(capsys, flag):
    status, _, errors = command(capsys, f"plan {ACROSS_NODES} --suggest --device-memory-gb 64 {flag}")
    assert status == 2 and flag.split()[0] in errors
