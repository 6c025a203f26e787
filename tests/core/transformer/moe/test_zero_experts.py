"""Zero experts on every path against the serial layer, and what they do not cost."""

import pytest
import torch

from megatron_npu.core.transformer.moe.metrics import collect_moe_metrics
from megatron_npu.errors import ConfigError
from megatron_npu.training.metrics.interval import Interval
from tests.core.transformer.moe.costs import SYNCS, of_a_pass
from tests.core.transformer.moe.layers import build_layer, check_layer
from tests.core.transformer.moe.test_layer import PATHS, SHARED
from tests.counting import watching
from tests.launcher import run_on_ranks
from tests.models import MOE, OVERLAP, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore:.*turns on --moe-shared-expert-overlap")

ZERO = {"num_zero_experts": 3, "moe_router_topk": 3, "moe_router_pre_softmax": True}
ZERO |= {"moe_router_topk_scaling_factor": 2.5}
BIAS = {"moe_router_enable_expert_bias": True}
DROPPING = {"moe_expert_capacity_factor": 0.7}
ROUTERS = (
    BIAS,
    DROPPING,
    {**DROPPING, "moe_pad_expert_input_to_capacity": True, "moe_router_load_balancing_type": "seq_aux_loss"},
    {"moe_router_pre_softmax": False, "moe_router_topk": 5, **SHARED},
    {"moe_router_score_function": "sigmoid", **BIAS},
    {"moe_router_topk": 1, "moe_apply_probs_on_input": True},
)


def each_routing(settings):
    # Some tokens choose zero experts alone; then the second rank gets no rows; then no rank does.
    for starved in ((), (2, 3), (0, 1, 2, 3)):
        check_layer({**ZERO, **settings}, lengths=(4, 3), starved=starved, in_flight=2)
    check_layer({**ZERO, **settings}, lengths=(4, 0))


def mostly_slow(names, *quick):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]


@pytest.mark.parametrize("path", mostly_slow(PATHS, "allgather", "alltoall", "alltoall, overlap"))
def test_every_dispatcher(path):
    run_on_ranks(2, each_routing, {"ep": 2, **PATHS[path]})


@pytest.mark.slow
@pytest.mark.parametrize("path", PATHS)
def test_every_dispatcher_with_tensor_parallelism(path):
    run_on_ranks(4, each_routing, {"ep": 2, "tp": 2, **PATHS[path]})


def each_router(settings):
    for router in ROUTERS:
        check_layer({**ZERO, **settings, **router})


@pytest.mark.parametrize("path", mostly_slow(["one rank", "alltoall", "alltoall, overlap", "allgather"], "alltoall"))
def test_other_routers_and_a_capacity(path):
    run_on_ranks(2, each_router, {"ep": 2, **PATHS[path]} if path in PATHS else {})


def hook_the_router(layer):
    layer.router.register_forward_hook(lambda *_: None)


def override_the_dispatcher(layer):
    dispatcher = layer.token_dispatcher
    permute, depart = dispatcher.token_permutation, dispatcher.depart
    dispatcher.token_permutation, dispatcher.depart = lambda *args: permute(*args), lambda *args: depart(*args)


def with_a_users_parts():
    each_routing({})
    each_routing({"moe_grouped_gemm": False})
    for prepare in (hook_the_router, override_the_dispatcher):
        for path in ({}, OVERLAP):
            check_layer({**ZERO, "ep": 2, **path}, prepare=prepare)


def test_all_experts_on_one_rank_and_a_users_router_or_dispatcher():
    run_on_ranks(2, with_a_users_parts)


def rows_and_metrics(path):
    config, layer, _ = build_layer({**ZERO, "ep": 2, **path})
    x = torch.randn(8, 2, config.hidden_size, generator=torch.Generator().manual_seed(torch.distributed.get_rank()))
    real = int((layer.router.choose(x).chosen.experts < config.num_moe_experts).sum())
    with watching() as activity:
        layer(x.requires_grad_())[0].sum().backward()
    sent = sum(part.nbytes for part in activity.sent if part.shape[1:] == (config.hidden_size,))
    return real, sent // (4 * config.hidden_size), collect_moe_metrics([layer], config)


@pytest.mark.parametrize("path", [{}, OVERLAP], ids=["plain", "overlap"])
def test_only_the_choices_of_real_experts_travel_and_load_a_rank(path):
    real, sent, (metrics, _) = zip(*run_on_ranks(2, rows_and_metrics, path), strict=True)
    choices = 2 * 16 * 3
    assert 0 < sum(real) < choices and sum(sent) == 4 * sum(real)  # there and back, in both passes
    (interval := Interval()).add({}, 1, metrics)
    for each in (metrics, interval.whole(metrics)):
        assert each.load.shape == (1, 7) and each.load.sum() == choices and each.dropped_share == 0
        assert each.rank_load.tolist() == [[each.load[0, :2].sum(), each.load[0, 2:4].sum()]]
        assert each.zero_share == pytest.approx(1 - sum(real) / choices)


def syncs(settings):
    return [len(of_a_pass(torch.float32, {**settings, **extra}).syncs) for extra in ({}, ZERO)]


@pytest.mark.parametrize("case", mostly_slow(SYNCS, "EP=1", "EP=2", "EP=2, fixed capacity"))
def test_the_host_waits_no_more_often(case):
    ranks, settings, _ = SYNCS[case]
    for without, with_them in run_on_ranks(ranks, syncs, settings):
        assert with_them == without


def biased_choice():
    router = build_layer({**ZERO, **BIAS})[1].router
    router.expert_bias.copy_(torch.tensor([0, 0, 0, 0, 2, 2, 2]))
    choice = router.choose(x := torch.randn(5, 1, 16))
    assert choice.chosen.counts.tolist() == [0, 0, 0, 0, 5, 5, 5]
    expected = 2.5 * (x[:, 0] @ router.weight.T).softmax(-1).gather(1, choice.chosen.experts.long())
    torch.testing.assert_close(choice.chosen.weights, expected)


def test_the_bias_moves_the_choice_and_not_the_weights():
    run_on_ranks(1, biased_choice)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_moe_experts": None}, "--num-zero-experts needs --num-experts"),
        ({"moe_router_num_groups": 2, "moe_router_group_topk": 2}, "they are in no group"),
        ({"moe_router_topk": 8}, "--num-experts 4 and --num-zero-experts 3 together"),
        ({"moe_router_pre_softmax": False, **BIAS}, "sigmoid or --moe-router-pre-softmax"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config(**{**MOE, **ZERO, **settings})
