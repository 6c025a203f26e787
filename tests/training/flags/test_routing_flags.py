"""MindSpeed-LLM's router flags, from the command line to the gradient, against their formulas."""

import pytest
import torch

from megatron_npu.core.transformer.moe.router import TopKRouter
from megatron_npu.training.arguments import core_transformer_config_from_args
from tests.launcher import run_on_ranks
from tests.models import assert_close, tiny_config, use_layout
from tests.training.commands import EP, MOE, TP, figures, pretrain_on
from tests.training.flags.test_flag_tables import checked

TYPE = "--moe-router-load-balancing-type"
PRE = "--moe-router-pre-softmax --norm-topk-prob"
SIGMOID = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias"
GROUPS = "--moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-topk-scaling-factor 3"
LENGTH, BATCH, EXPERTS, TOPK, COEFF = 10, 3, 8, 2, 0.7
# The flags; whether the chosen weights are divided by their sum; and what the balance loss is taken over.
CASES = [
    (f"{TYPE} aux_loss {PRE} --seq-aux", True, "batch"),
    (f"{TYPE} seq_aux_loss {PRE}", False, "sequence"),
    (f"{TYPE} none {PRE}", False, None),
    (f"{TYPE} none --seq-aux", True, "sequence"),
    (f"{TYPE} none --seq-aux --norm-topk-prob {SIGMOID}", True, "sequence"),
    (f"{TYPE} pai_megatron_aux_loss --norm-topk-prob --seq-aux {GROUPS}", False, "batch"),
    (f"{TYPE} softmax_topk --seq-aux", False, None),
    (f"{TYPE} softmax_topk --norm-topk-prob", True, None),
    (f"{TYPE} aux_loss --fix-router", True, "batch"),
]


def by_formula(logits, bias, flags, is_divided, scope, ranks):
    scores = logits.sigmoid() if "sigmoid" in flags else logits.softmax(-1)
    merit = scores + bias if "sigmoid" in flags else scores
    chosen = (merit >= merit.sort(-1, descending=True).values[..., TOPK - 1 : TOPK]).float()
    if "--fix-router" in flags:
        local = [[(e - t * TOPK) % EXPERTS < TOPK for e in range(EXPERTS)] for t in range(LENGTH * BATCH // ranks)]
        chosen = torch.tensor(local * ranks).view_as(scores).float()
    probs = scores * chosen / ((scores * chosen).sum(-1, keepdim=True) if is_divided else 1)
    shares, axes = merit / merit.sum(-1, keepdim=True), (0, 1) if scope == "batch" else 0
    balance = (EXPERTS * (chosen.mean(axes) / TOPK) * shares.mean(axes)).sum(-1).mean()
    return probs, COEFF * balance if scope else 0


def check_cases():
    ranks, rank = torch.distributed.get_world_size(), torch.distributed.get_rank()
    base = f"{MOE} --num-experts {EXPERTS} --moe-aux-loss-coeff {COEFF} --moe-z-loss-coeff 0 {TP if ranks > 1 else ''}"
    for seed, (flags, *formula) in enumerate(CASES):
        config = core_transformer_config_from_args(checked(f"{base} {flags}", ranks))
        use_layout(config)
        router, generator = TopKRouter(config), torch.Generator().manual_seed(seed)
        logits, weights = torch.randn(2, LENGTH, BATCH, EXPERTS, generator=generator)
        bias = 0.3 * torch.rand(EXPERTS, generator=generator)
        if router.expert_bias is not None:
            router.expert_bias.copy_(bias)
        whole, own = logits.clone().requires_grad_(), logits.chunk(ranks)[rank].clone().requires_grad_()
        expected, balance = by_formula(whole, bias, flags, *formula, ranks)
        (0.01 * (expected * weights).sum() + balance).backward()
        probs = router.routing(own)[0].view_as(own)
        (0.01 * (probs * weights.chunk(ranks)[rank]).sum()).backward()
        assert_close(probs, expected.chunk(ranks)[rank], flags)
        assert_close(own.grad, whole.grad.chunk(ranks)[rank], f"the gradient of {flags}")


@pytest.mark.parametrize("world_size", [1, 2])
def test_weights_and_gradients_follow_the_formulas(world_size):
    run_on_ranks(world_size, check_cases)


def test_a_program_gets_the_routing_of_its_balancing_type():
    settings = {"num_moe_experts": 4, "moe_router_topk_scaling_factor": 2.0, "norm_topk_prob": True}
    config = tiny_config(**settings, moe_router_load_balancing_type="pai_megatron_aux_loss")
    assert config.moe_router_pre_softmax
    assert not (config.moe_router_topk_scaling_factor or config.features.norm_topk_prob)


def test_the_layout_does_not_change_a_run_with_these_flags():
    flags = f"{MOE} --train-iters 2 {TYPE} none --seq-aux {SIGMOID} --moe-grouped-gemm --moe-fb-overlap"
    expected = figures(pretrain_on(1, flags))
    assert (1, "load_balancing_loss") in expected
    parallel = pretrain_on(4, f"{flags} {TP} {EP} --context-parallel-size 2 --moe-zero-memory level0")
    assert figures(parallel) == pytest.approx(expected, rel=1e-4)


def test_a_model_that_was_trained_with_divided_weights_keeps_them(tmp_path):
    flags = f"{MOE} {PRE} --moe-aux-loss-coeff 0 --train-iters 2"
    unbroken = pretrain_on(1, flags)
    pretrain_on(1, f"{flags} --save {tmp_path} --exit-interval 1")
    assert figures(pretrain_on(1, f"{flags} --save {tmp_path} {TYPE} none")) == figures(unbroken, after=1)
