"""Each layout and feature gives the plain serial model's losses, gradients, norm and updated weights."""

import pytest
import torch.nn.functional as F

from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import MOE, OVERLAP

GPT2 = {
    "normalization": "LayerNorm",
    "gated_linear_unit": False,
    "activation_func": F.gelu,
    "add_bias_linear": True,
    "num_query_groups": None,
    "qk_layernorm": False,
}
LEARNED_AND_TIED = {"position_embedding_type": "learned_absolute", "share_embeddings_and_output_weights": True}
FUSED = {"gradient_accumulation_fusion": True, "gemm_gradient_accumulation_fusion": True}
EXPERTS = {
    "sequential": {"moe_grouped_gemm": False},
    "grouped": {},
    "fused": FUSED,
    "allgather": {"moe_token_dispatcher_type": "allgather"},
    "overlap": OVERLAP,
    "fused overlap": {**FUSED, **OVERLAP},
}
DENSE_LAYOUTS = [(1, {}), (2, {}), (2, {"tp": 2}), (2, {"tp": 2, "sequence_parallel": False}), (4, {"tp": 2})]
MOE_LAYOUTS = [
    *[(1, {}), (2, {}), (2, {"tp": 2}), (2, {"ep": 2}), (4, {}), (4, {"ep": 2}), (4, {"ep": 4})],
    *[(4, {"tp": 2, "ep": 2}), (4, {"tp": 2, "etp": 1}), (4, {"tp": 2, "etp": 1, "ep": 4}), (4, {"etp": 2, "ep": 2})],
]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(("world", "layout"), DENSE_LAYOUTS, ids=str)
def test_dense_models(world, layout, fused):
    settings = {**layout, "gradient_accumulation_fusion": fused}
    run_on_ranks(world, check_training, {**settings, "add_qkv_bias": True}, {"rotary_percent": 0.5})
    run_on_ranks(world, check_training, {**settings, **GPT2}, LEARNED_AND_TIED)


@pytest.mark.parametrize(
    ("world", "layout", "experts"),
    [(*layout, name) for layout in MOE_LAYOUTS for name in EXPERTS if "ep" in layout[1] or "overlap" not in name],
    ids=str,
)
def test_expert_gradients_have_the_serial_scale_and_count_once_in_the_norm(world, layout, experts):
    run_on_ranks(world, check_training, {**MOE, **layout, **EXPERTS[experts]})


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("balancing", ["aux_loss", "seq_aux_loss"])
@pytest.mark.parametrize("dispatcher", ["alltoall", "alltoall_seq"])
def test_router_losses_do_not_depend_on_tensor_parallelism(dispatcher, balancing, per_token):
    settings = {"moe_aux_loss_coeff": 5.0, "moe_z_loss_coeff": 1.0, "calculate_per_token_loss": per_token}
    routing = {"moe_router_load_balancing_type": balancing, "moe_token_dispatcher_type": dispatcher}
    run_on_ranks(4, check_training, {**MOE, **settings, **routing, "tp": 2, "ep": 2})


RECOMPUTE = [
    {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 2},
    {"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 2},
    {"recompute_granularity": "selective", "recompute_modules": ["core_attn", "mlp", "moe"]},
    {"recompute_granularity": "selective", "recompute_modules": ["moe_act"], "recompute_activation_function": True},
]
DEEPSEEK_STYLE = {
    **MOE,
    "num_layers": 3,
    "first_k_dense_replace": 1,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.05,
    "n_shared_experts": 2,
    "moe_shared_expert_overlap": True,
}


@pytest.mark.parametrize("experts", ["sequential", "fused overlap"])
@pytest.mark.parametrize("recompute", RECOMPUTE, ids=lambda settings: str(list(settings.values())))
def test_recompute_counts_losses_and_tokens_once(recompute, experts):
    run_on_ranks(2, check_training, {**DEEPSEEK_STYLE, **recompute, **EXPERTS[experts], "ep": 2})


@pytest.mark.parametrize("extra", [{}, RECOMPUTE[1], {"moe_zero_memory": "level1"}, {"tp": 2}], ids=str)
def test_overlapped_gradient_reduction(extra):
    settings = {**DEEPSEEK_STYLE, **FUSED, **OVERLAP, "ep": 2, **extra}
    tied = {"share_embeddings_and_output_weights": True}
    run_on_ranks(4, check_training, settings, tied, {"overlap_grad_reduce": True, "bucket_size": 300}, 8)


def test_experts_spread_over_tensor_and_expert_ranks():
    extend = {"moe_token_dispatcher_type": "alltoall_seq", "moe_tp_extend_ep": True, "moe_permutation_async_comm": True}
    settings = {**DEEPSEEK_STYLE, **extend, "moe_shared_expert_overlap": False, "tp": 2}
    run_on_ranks(4, check_training, {**settings, **OVERLAP, "ep": 2})
    run_on_ranks(4, check_training, settings)
