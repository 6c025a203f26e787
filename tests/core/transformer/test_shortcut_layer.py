"""The shortcut layer against the serial model, and what runs while its rows travel."""

import collections
import contextlib
import re
from unittest import mock

import pytest

from megatron_npu.core.models.architecture import flops_per_token
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.runtime import collectives, turns
from megatron_npu.core.transformer.shortcut_layer import ShortcutLayer
from megatron_npu.errors import ConfigError
from tests.core.transformer.memory.copies import late_copies
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import LENGTH, MLA, MOE, MTP, OVERLAP, VOCABULARY, tiny_config, use_layout

WIDTH = 26  # of the dense MLPs, and of nothing else
LONGCAT = {**MOE, **MLA, "moe_shortcut": True, "num_zero_experts": 3, "moe_router_topk": 3, "ffn_hidden_size": WIDTH}
LONGCAT |= {"moe_router_pre_softmax": True, "moe_router_enable_expert_bias": True, "moe_router_topk_scaling_factor": 2}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
PAIRED = {**OVERLAP, "moe_fb_overlap": True}
SWAPPED = {"swap_attention": True, "swap_modules": ["self_attention", "mlp"], "offload_min_bytes": 0}
SHARDED = {"ddp_options": {"overlap_grad_reduce": True, "bucket_size": 500, "use_distributed_optimizer": True}}
slow = pytest.mark.slow


@contextlib.contextmanager
def dense_products_by_transfer():
    """For each transfer of rows, the products of dense MLPs that its own pass ran between its start and its wait."""
    hidden, in_flight = collections.defaultdict(list), {}
    start, wait = collectives.all_to_all, collectives.Pending.wait

    def starting(rows, sent, received, group, what="", out=None):
        pending = start(rows, sent, received, group, what, out)
        if kind := re.match("(rows|gradients|recomputed rows) (going|coming)", what):
            in_flight[id(pending)] = [kind[0], turns.is_paired("backward"), 0]
        return pending

    def waiting(pending):
        if entry := in_flight.pop(id(pending), None):
            hidden[entry[0]].append(entry[2])
        return wait(pending)

    def counting(product):
        def counted(self, first, second, *rest, **options):
            for entry in in_flight.values() if {WIDTH, 2 * WIDTH} & set(second.shape) else ():
                entry[2] += entry[1] == turns.is_paired("backward")
            return product(self, first, second, *rest, **options)

        return counted

    products = {name: counting(getattr(DenseProducts, name)) for name in ("forward", "input_grad")}
    with (
        mock.patch.object(collectives, "all_to_all", starting),
        mock.patch.object(collectives.Pending, "wait", waiting),
        mock.patch.multiple(DenseProducts, **products),
    ):
        yield hidden
    assert not in_flight


def watched_training(settings):
    pairs = mock.patch.object(turns, "run_in_turns", wraps=turns.run_in_turns)
    with dense_products_by_transfer() as hidden, late_copies() as copies, pairs as run:
        check_training({**LONGCAT, "ep": 2, "num_layers": 1, **settings}, steps=1)
    return {kind: set(counts) for kind, counts in hidden.items()}, copies.stored, run.call_count


# The first dense matrix runs beside the exchange of counts, and the other three beside the rows.
HIDDEN = {"rows going": {1}, "rows coming": {2}, "gradients going": {2}, "gradients coming": {2}}
OVERLAPS = {
    "plain": ({}, HIDDEN),
    "recomputed": (FULL, HIDDEN),
    "paired-offloaded": ({**PAIRED, **SWAPPED, "recompute_norm": True}, HIDDEN),
    "moe-recomputed": ({"moe_layer_recompute": True}, HIDDEN | {"recomputed rows going": {2}}),
    "groups": (OVERLAP, HIDDEN),
    "paired-recomputed": ({**PAIRED, **FULL, **MTP, "swap_layer_input": True, "offload_min_bytes": 0}, HIDDEN),
    "sequential": ({"moe_grouped_gemm": False, "moe_token_dispatcher_type": "alltoall_seq"}, HIDDEN),
    "mlps-recomputed": (
        {"recompute_granularity": "selective", "recompute_modules": ["mlp"]},
        {"rows going": {2}, "rows coming": {2}, "gradients going": {4}, "gradients coming": {4}},
    ),
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=[slow] * (n > 3)) for n, name in enumerate(OVERLAPS)])
def test_dense_products_hide_every_transfer_and_training_equals_the_reference(case):
    settings, expected = OVERLAPS[case]
    for hidden, stored, pairs in run_on_ranks(2, watched_training, settings):
        assert hidden == expected
        assert bool(stored) == ("offload_min_bytes" in settings) and bool(pairs) == ("moe_fb_overlap" in settings)


RING = {"cp": 2, "context_parallel_algo": "megatron_cp_algo"}
LAYOUTS = {
    "ring-mtp": (2, {**RING, **MTP, "ep": 2, "num_layers": 1, "mtp_num_layers": 1}, {"packed": True}),
    "one-rank": (1, {**MTP, "moe_layer_recompute": True}, {"steps": 2}),
    "tp-ep": (4, {"tp": 2, "ep": 2, "moe_router_load_balancing_type": "seq_aux_loss"}, {"packed": True, **SHARDED}),
    "tp-cp-ep": (4, {"tp": 2, "cp": 2, "ep": 4, "etp": 1, **FULL}, {}),
    "allgather": (2, {"ep": 2, "moe_token_dispatcher_type": "allgather"}, {}),
    "allgather-recomputed": (2, {"ep": 2, "moe_token_dispatcher_type": "allgather", "moe_layer_recompute": True}, {}),
    "level0": (2, {"ep": 2, **OVERLAP, "moe_zero_memory": "level0", "recompute_norm": True}, SHARDED),
    "swapped": (2, {"ep": 2, **SWAPPED, "recompute_num_layers": 1, "recompute_activation_function": True}, {}),
    "interleaved": (
        4,
        {**PAIRED, **MTP, "ep": 2, "pp": 2, "vpp": 2, "num_layers": 4, "noop_layers": [1]},
        {"global_micro_batches": 8},
    ),
    "dualpipev": (
        4,
        {**PAIRED, "ep": 2, "pp": 2, "vpp": 2, "num_layers": 4, "schedules_method": "dualpipev"},
        {"global_micro_batches": 8},
    ),
}


@pytest.mark.parametrize("case", [pytest.param(name, marks=[slow] * (n > 0)) for n, name in enumerate(LAYOUTS)])
def test_training_equals_the_reference(case):
    ranks, settings, options = LAYOUTS[case]
    options = {"steps": 1, "global_micro_batches": 2 * ranks} | options
    run_on_ranks(ranks, check_training, {**LONGCAT, **settings}, **options)


def with_hooks():
    calls, build = [], ShortcutLayer.__init__

    def hooked(self, *args, **options):
        build(self, *args, **options)
        for module in (self.mlp, self.dense_mlp):
            module.register_forward_hook(lambda module, *_: calls.append(type(module).__name__))

    with mock.patch.object(ShortcutLayer, "__init__", hooked):
        check_training({**LONGCAT, "num_layers": 1}, steps=1, global_micro_batches=1)
    use_layout(config := tiny_config(**LONGCAT))
    with pytest.raises(ConfigError, match="moe_shortcut needs the spec of a ShortcutLayer"):
        GPTModel(config, get_gpt_layer_local_spec(4, True, True, True), VOCABULARY, LENGTH)
    return calls


def test_a_users_hooks_run_and_a_plain_spec_is_refused():
    assert run_on_ranks(1, with_hooks) == [["MoELayer", "MLP"]]


def test_flops_count_both_halves_and_the_expected_share_of_real_experts():
    def flops(**settings):
        return flops_per_token(tiny_config(**settings), 0, 8) / (6 * 2)

    dense_layer, router, experts = flops(**MLA, ffn_hidden_size=WIDTH), 16 * 7, 3 * 4 / 7 * (3 * 16 * 8)
    assert flops(**LONGCAT) == pytest.approx(2 * dense_layer + router + experts)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_moe_experts": None}, r"longcat\) needs --num-experts"),
        ({"multi_latent_attention": False}, "needs --multi-latent-attention"),
        ({"first_k_dense_replace": 1}, "always has experts"),
        ({"n_shared_experts": 1}, "in place of a shared expert"),
        ({"norm_after_sublayers": True}, "combined with --norm-after-sublayers"),
        ({"enable_dsa_indexer": True}, "combined with --enable-dsa-indexer"),
        ({"full_attention_interval": 2}, "cannot have DeltaNet"),
        ({"linear_attention_freq": [0, 1]}, "cannot have DeltaNet"),
        ({"sliding_window": 4}, "--sliding-window cannot be combined"),
        ({"tp": 2, "ep": 2, "use_ascend_mc2": True}, "drop --use-ascend-mc2"),
        ({"tp": 2, "ffn_hidden_size": 23}, "--ffn-hidden-size 23"),
    ],
)
def test_refusals(settings, message):
    attention = MLA if settings.get("multi_latent_attention", True) else {}
    with pytest.raises(ConfigError, match=message):
        tiny_config(**{**MOE, **attention, "moe_shortcut": True, **settings})
