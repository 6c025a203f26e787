"""Which layers each flag takes, and that no choice changes the result."""

import pytest

from megatron_npu.core.transformer.activation_policy import PartChoices
from tests.core.transformer.memory.copies import late_copies
from tests.equivalence import build_chunks, check_training
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, MTP, OVERLAP, tiny_config, tiny_gpt, use_layout

SWAP = {"swap_attention": True}
BLOCK = {"recompute_method": "block", "recompute_num_layers": 2}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
PER_RANK = {"enable_recompute_layers_per_pp_rank": True}
NORM, ACTIVATION = {"recompute_norm": True}, {"recompute_activation_function": True}
FINE = {
    "fine_grained_activation_offloading": True,
    "offload_modules": ["attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm", "expert_fc1", "moe_act"],
}
SELECTIVE = {"recompute_granularity": "selective"}


@pytest.mark.parametrize(
    ("settings", "recomputed", "offloaded"),
    [
        (SWAP, {"mlp": ""}, {"self_attention": "01234+"}),
        ({**SWAP, "recompute_num_layers": 2}, {"mlp": "01", "moe": "01", "layer": ""}, {"self_attention": "01234+"}),
        ({**SWAP, **BLOCK}, {"moe": "01"}, {"self_attention": "01"}),
        ({**SWAP, **BLOCK, "recompute_method": "uniform"}, {"moe": "01234+"}, {"self_attention": "01234+"}),
        ({**SWAP, **FULL, **BLOCK}, {"moe": "", "layer": "01"}, {"layer": "01", "self_attention": "01234+"}),
        ({**SWAP, **BLOCK, **SELECTIVE}, {"moe": "", "core_attn": "01234+"}, {"self_attention": "01234+"}),
        ({**SWAP, "swap_modules": ["mlp,input_norm"]}, {}, {"self_attention": "", "attn_norm": "01234+"}),
        (BLOCK, {"moe": "", "layer": ""}, {}),
        ({**FULL, **BLOCK, **NORM}, {"attn_norm": "234+", "mlp_norm": "234+"}, {"layer": ""}),
        ({**SWAP, **BLOCK, **NORM, "recompute_norm_num_layers": 2}, {"mlp_norm": "23", "activation": ""}, {}),
        ({**ACTIVATION, "recompute_activation_function_num_layers": 3}, {"activation": "012", "moe_act": "012"}, {}),
        ({**SELECTIVE, "recompute_modules": ["layernorm"]}, {"attn_norm": "01234+", "core_attn": ""}, {}),
    ],
)
def test_the_layers_that_each_flag_takes(settings, recomputed, offloaded):
    """A digit is a layer's place, and + stands for MTP's layers."""
    config = tiny_config(**settings)
    choices = {mark: PartChoices.of(config, int(mark) if mark != "+" else None) for mark in "01234+"}
    for way, expected in (("recomputed", recomputed), ("offloaded", offloaded)):
        taken = {part: "".join(m for m, each in choices.items() if part in getattr(each, way)) for part in expected}
        assert taken == expected


def _recomputed_layers(settings):
    config = tiny_config(**{**FULL, **BLOCK, "recompute_num_layers": 3, **settings}, num_layers=12, pp=2, vpp=2)
    use_layout(config)
    layers = (layer for chunk in build_chunks(lambda: tiny_gpt(config)) for layer in chunk.decoder.layers)
    return [layer.layer_number - 1 for layer in layers if layer.part_policy.recomputes("layer")]


def test_a_count_per_rank_goes_round_the_chunks():
    assert run_on_ranks(2, _recomputed_layers, PER_RANK) == [[0, 1, 6], [3, 4, 9]]
    assert run_on_ranks(2, _recomputed_layers, {**PER_RANK, "schedules_method": "dualpipev"}) == [[0, 1, 9], [3, 4, 6]]
    assert run_on_ranks(2, _recomputed_layers, {"recompute_num_layers": 1}) == [[0, 6], [3, 9]]


def _check_with_late_copies(settings, options):
    with late_copies() as copies:
        check_training({"num_layers": 3, **settings, "offload_min_bytes": 0}, **options)
    assert not copies.on_host
    return copies.fetched


SHARED = {**MOE, "n_shared_experts": 1, "first_k_dense_replace": 1}
VIRTUAL = {"num_layers": 8, "pp": 2, "vpp": 2}
SHARDED = {"ddp_options": {"overlap_grad_reduce": True, "use_distributed_optimizer": True, "bucket_size": 500}}
QUICK = {
    "swap, mlps, per rank": (2, {**SHARED, **VIRTUAL, **SWAP, **BLOCK, **PER_RANK, "recompute_num_layers": 3}, {}),
    "swap, norms, tp": (2, {**SHARED, **SWAP, **NORM, **ACTIVATION, "tp": 2}, {}),
    "latent, mtp, overlap": (
        2,
        {**SHARED, **MLA, **MTP, **OVERLAP, **FINE, **NORM, "mla_swap_core_attn_out": True, "ep": 2},
        SHARDED,
    ),
    "layer input, mtp": (1, {**MOE, **MTP, **FULL, "recompute_num_layers": 2, "swap_layer_input": True}, {}),
}
WIDE = {
    "swap": (1, {**MOE, **SWAP}, {}),
    "swap, dense with biases": (1, {**SWAP, **NORM, "normalization": "LayerNorm", "add_bias_linear": True}, {}),
    "swap, full, virtual": (2, {**MOE, **VIRTUAL, **SWAP, **FULL}, {}),
    "swap, block": (1, {**MOE, **SWAP, **FULL, **BLOCK, **NORM}, {}),
    "swap, cp, packed": (2, {**MOE, **SWAP, "cp": 2}, {"packed": True}),
    "swap, selective": (1, {**SHARED, **SWAP, **SELECTIVE, "recompute_modules": ["core_attn", "moe", "layernorm"]}, {}),
    "swap all, level1": (
        2,
        {**SHARED, **OVERLAP, **SWAP, **NORM, **ACTIVATION, "ep": 2, "moe_zero_memory": "level1"}
        | {"swap_modules": ["input_norm,self_attention,post_attention_norm,mlp"]},
        SHARDED,
    ),
    "swap, uniform mlps, mtp": (1, {**MOE, **MTP, **SWAP, **NORM, **BLOCK, "recompute_method": "uniform"}, {}),
    "swap, up-projection": (2, {**MOE, **MLA, **SWAP, **NORM, "recompute_mla_up_proj": True, "tp": 2}, {}),
    "swap, no-op layers": (2, {**MOE, **VIRTUAL, **SWAP, **FULL, **BLOCK, "noop_layers": [0, 3]}, {}),
    "sequential experts": (2, {**SHARED, **FINE, **ACTIVATION, "moe_grouped_gemm": False, "ep": 2}, {}),
    "tp, pp, ep": (4, {**SHARED, **VIRTUAL, **SWAP, **BLOCK, "tp": 2, "ep": 2, "etp": 1}, {}),
}


@pytest.mark.parametrize(
    ("ranks", "settings", "options"),
    [pytest.param(*case, id=name, marks=[pytest.mark.slow] * (name in WIDE)) for name, case in (QUICK | WIDE).items()],
)
def test_training_equals_the_serial_reference(ranks, settings, options):
    assert all(run_on_ranks(ranks, _check_with_late_copies, settings, options))
