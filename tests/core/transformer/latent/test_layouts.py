"""Latent attention, multi-token prediction and RoPE scaling give the plain serial model's results on each layout."""

import itertools

import pytest

from megatron_npu.core.transformer.rotary_embedding import YarnScaling
from tests import reference
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, MTP, OVERLAP

DEEPSEEK = {
    **MLA,
    **MTP,
    **MOE,
    "first_k_dense_replace": 1,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "n_shared_experts": 1,
}
TIED = {"share_embeddings_and_output_weights": True}
SHARDED = {"use_distributed_optimizer": True, "overlap_grad_reduce": True, "bucket_size": 300}
FUSED = {"gradient_accumulation_fusion": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
VARIANTS = {"q_lora_rank": None, "mla_rope_interleave": False, "enable_mla_scale_kv_lora": True, "rope_type": "rope"}
SPLIT = {"mla_mm_split": True}
NO_SP = {"tp": 2, "sequence_parallel": False}
CASES = {
    "plain ops": (1, {**DEEPSEEK, "optimization_level": 0, "enable_mla_scale_q_lora": True}, {}),
    "tp": (2, {**MLA, **MTP, **NO_SP, "mla_norm_epsilon": 0.1, "mtp_mem_efficient_logits": True}, {}),
    "sp, cp, packed": (4, {**DEEPSEEK, **SPLIT, "tp": 2, "cp": 2, "recompute_mla_up_proj": True}, {"packed": True}),
    "sp, ep, variants": (4, {**DEEPSEEK, **VARIANTS, **FULL, **FUSED, "tp": 2, "ep": 2}, {"model_options": TIED}),
    "pp, untied, sharded": (4, {**DEEPSEEK, **FUSED, "pp": 2, "ep": 2}, {"ddp_options": SHARDED}),
    "interleaved, tied, no-op, per token": (
        4,
        {**DEEPSEEK, "num_layers": 4, "noop_layers": [3], "pp": 2, "vpp": 2, "cp": 2, "calculate_per_token_loss": True},
        {"model_options": TIED, "ddp_options": SHARDED},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_deepseek_models(case):
    world, settings, options = CASES[case]
    run_on_ranks(world, _check, settings, options)


def _check(settings, options):
    check_training(settings, **options)


def test_yarn_without_latent_attention():
    rope = {"rotary_base": 20, "rotary_percent": 0.5, "rope_scaling": YarnScaling(4, 64, 20, beta_fast=4)}
    options = {"model_options": rope, "scaled": reference.yarn(8, 20, 4, 64, beta_fast=4), "steps": 1}
    run_on_ranks(4, _check, {**MTP, "kv_channels": 16, "tp": 2, "cp": 2}, options)


LAYOUTS = [
    *[{}, {"tp": 2}, {"tp": 4}, {"cp": 4}, {"ep": 4}, {"ep": 2, "cp": 2, **OVERLAP}, {"tp": 2, "pp": 2}],
    *[{"pp": 4, "num_layers": 4}, {"pp": 2, "vpp": 2, "num_layers": 4}, {"pp": 2, "num_layer_list": [2, 0]}],
]
EXTRAS = [
    SPLIT,
    {**FULL, **FUSED, **VARIANTS},
    {"recompute_granularity": "selective", "calculate_per_token_loss": True},
]


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "extra"), list(itertools.product(LAYOUTS, EXTRAS)), ids=str)
def test_sweep(layout, extra):
    for options in ({"ddp_options": SHARDED, "packed": True}, {"model_options": TIED}):
        run_on_ranks(4, _check, {**DEEPSEEK, **layout, **extra}, options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "extra", [{}, VARIANTS | SPLIT, {"qk_layernorm": False, "normalization": "LayerNorm"}], ids=str
)
def test_dense_sweep(extra):
    for layout in (NO_SP, {**NO_SP, "pp": 2}, {**NO_SP, "cp": 2, **FULL}, {"tp": 2, "add_bias_linear": True}):
        run_on_ranks(4, _check, {**MLA, **MTP, **layout, **extra}, {"ddp_options": SHARDED})
