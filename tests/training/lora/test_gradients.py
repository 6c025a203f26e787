"""Losses and gradients against peft's, and the same training on every layout."""

import functools
import re

import pytest
import torch

from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.record import record_training
from tests.launcher import run_on_ranks
from tests.training.commands import DENSE, EP, FAST, MOE, OVERLAP, TP, figures, pretrain_on, refusal_on
from tests.training.lora.runs import (
    CP,
    LORA,
    PARTS,
    PP,
    RUN,
    assembled,
    assert_near,
    first_step,
    loss_of,
    random_peft_model,
)

OURS = {
    r"self_attn\.[qkv]_proj": "self_attention.linear_qkv",
    r"self_attn\.q_a_proj": "self_attention.linear_q_down_proj",
    r"self_attn\.kv_a_proj_with_mqa": "self_attention.linear_kv_down_proj",
    r"self_attn\.o_proj": "self_attention.linear_proj",
    r"(gate|up)_proj": "linear_fc1",
    r"\bdown_proj": "linear_fc2",
    r"experts\.base_layer$": "experts.experts.linear_fc1",
    r"\.experts$": ".experts.experts.linear_fc2",
    r"base_model\.model\.model": "decoder",
}
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
SELECTIVE = "--recompute-granularity selective --recompute-modules"
EXTEND = "--moe-tp-extend-ep --moe-token-dispatcher-type alltoall_seq --moe-permutation-async-comm"
QUICK = {
    "one": (1, "--no-gradient-accumulation-fusion"),
    "tp": (2, f"{TP} {FAST} --use-ascend-mc2"),
    "ep": (2, f"{EP} {OVERLAP} {FAST} --moe-overlap-groups 2 {SHARDED}"),
    "pp": (2, f"{PP} --moe-grouped-gemm {FULL}"),
    "cp": (2, f"{CP} --recompute-activation-function"),
    "tp-ep": (4, f"{TP} {EP} {SHARDED} {FULL}"),
    "pp-ep": (4, f"{PP} {EP} {OVERLAP} --moe-zero-memory level1"),
}
WIDE = {
    "tp-cp": (4, f"{TP} {CP} --moe-grouped-gemm {SELECTIVE} core_attn mlp moe"),
    "tp-extends-ep": (4, f"{TP} {EP} {OVERLAP} {EXTEND}"),
    "whole-experts": (2, f"{TP} {EP} --expert-tensor-parallel-size 1 --moe-token-dispatcher-type allgather"),
    "level-0": (2, f"{TP} --moe-grouped-gemm --optimization-level 0"),
    "zero-memory": (2, f"{EP} {OVERLAP} --moe-zero-memory level0 {SELECTIVE} moe_act"),
}
CASES = [
    *(
        pytest.param(case, *layout, id=f"{case}-{name}", marks=[pytest.mark.slow] * (name in WIDE))
        for case in ("qwen3_moe", "deepseek_v3")
        for name, layout in (QUICK | WIDE).items()
    ),
    ("qwen2", 2, "--tensor-model-parallel-size 2"),
    ("qwen2", 2, PP),
    ("deepseek_v3_direct", 2, f"{SELECTIVE} mla_up_proj {SHARDED} --ddp-bucket-size 1"),
]


def our_name(theirs, is_latent):
    name = theirs.replace("self_attn.q_proj", "self_attention.linear_q_proj") if is_latent else theirs
    return functools.reduce(lambda name, pair: re.sub(*pair, name), OURS.items(), name)


@pytest.fixture(scope="module")
def peft_case(saved, tmp_path_factory):
    """peft's model in which the parts of each fused matrix have equal As, its layers by our names, and its folder."""

    @functools.cache
    def of(case):
        # Told of gate_proj and up_proj, peft would double the rank of the experts' gate_up_proj.
        same = {} if case == "qwen2" else {"rank_pattern": {"gate_up_proj": 4}, "alpha_pattern": {"gate_up_proj": 6}}
        model = random_peft_model(saved(case), target_modules=PARTS, **same)
        layers, first_a = {}, {}
        for name, module in model.named_modules():
            if hasattr(module, "lora_A"):
                layers.setdefault(ours := our_name(name, "deepseek" in case), []).append(module)
                holder = re.sub("linear_(q|q_down|kv_down)_proj", "linear_qkv", ours)
                module.lora_A.default.weight = first_a.setdefault(holder, module.lora_A.default.weight)
        tensors = {name: x.clone() for name, x in model.state_dict().items()}
        model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"), state_dict=tensors)
        return model, layers, folder

    return of


def peft_gradients(layers, groups):
    for name, parts in layers.items():
        a, bs = parts[0].lora_A.default.weight.grad, [part.lora_B.default.weight.grad for part in parts]
        b = torch.cat([b.unflatten(0, (groups if name.endswith("qkv") else 1, -1)) for b in bs], 1).flatten(0, 1)
        if ".experts.experts." in name:
            a, b = a.unflatten(0, (-1, 4)), b.unflatten(1, (4, -1)).permute(2, 0, 1)
        if not name.endswith("linear_kv_down_proj"):  # it has the A of the queries
            yield f"{name}.lora.a", a
        yield f"{name}.lora.b", b


@pytest.mark.parametrize(("case", "world_size", "layout"), CASES)
def test_the_loss_and_every_gradient_are_those_of_peft(case, world_size, layout, saved, peft_case):
    model, layers, folder = peft_case(case)
    step = first_step(world_size, f"{RUN} {LORA} --load {saved(case)} --lora-load {folder} {layout}")
    model.zero_grad()
    (loss := loss_of(model, step.batch)).backward()
    assert step.loss == pytest.approx(loss.item(), rel=1e-5)
    expected = dict(peft_gradients(layers, model.config.num_key_value_heads))
    assert step.grads.keys() == expected.keys()
    for name, grad in expected.items():
        assert_near(step.grads[name], grad, name)
    with model.disable_adapter():
        assert step.loss != step.base_loss == pytest.approx(loss_of(model, step.batch).item(), rel=1e-5)


LATENT = """--multi-latent-attention --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 4 --v-head-dim 6
    --num-query-groups 4"""
DEEPSEEK = f"""{MOE} {LATENT} --q-lora-rank 10 --first-k-dense-replace 1 --n-shared-experts 1 --mtp-num-layers 1
    --moe-router-enable-expert-bias --moe-router-score-function sigmoid"""
VIRTUAL = f"{PP} --num-virtual-stages-per-pipeline-rank 2 --moe-grouped-gemm"
STEPS = "--train-iters 3 --adam-eps 1e-3 --init-method-std 0.2"


@functools.cache
def trained(world_size, flags):
    """The first weights, and for each step its figures, gradients and weights."""
    records = run_on_ranks(world_size, record_training, Launch(tuple(f"{flags} {STEPS}".split())))
    steps = [
        (
            ranks[-1].figures,
            assembled(piece for step in ranks for piece in step.gradients),
            assembled(piece for step in ranks for piece in step.weights),
        )
        for ranks in zip(*(record.steps for record in records), strict=True)
    ]
    return assembled(piece for record in records for piece in record.initial_weights), steps


@pytest.mark.parametrize(
    ("model", "world_size", "layout"),
    [
        (f"{DEEPSEEK} {LORA}", 2, TP),
        pytest.param(
            f"{DEEPSEEK} {LORA} --num-layers 4",
            4,
            f"{PP} {EP} {OVERLAP} --schedules-method dualpipev --dualpipev-dw-detach --overlap-grad-reduce",
            marks=pytest.mark.slow,
        ),
        (f"{DEEPSEEK} {LORA}", 4, f"{TP} {EP} {OVERLAP}"),
        (
            f"{DENSE} {LATENT} --swiglu --disable-bias-linear "
            "--position-embedding-type rope --lora-target-modules linear_qkv linear_kv_up_proj",
            2,
            "--tensor-model-parallel-size 2 --mla-mm-split",
        ),
        (f"{MOE} --lora-target-modules layers.1.mlp.experts.experts.linear_fc2", 4, f"{PP} {EP} {OVERLAP}"),
        (f"{MOE} --lora-target-modules layers.0.self_attention.linear_proj", 2, f"{PP} --use-distributed-optimizer"),
        (
            f"{MOE} {LORA} --num-layers 4 --moe-apply-probs-on-input --moe-router-topk 1 --moe-router-pre-softmax",
            2,
            VIRTUAL,
        ),
    ],
    ids=[
        "tp",
        "dualpipev",
        "ep-and-expert-tp",
        "latent-without-sp",
        "frozen-first-stage",
        "frozen-last-stage",
        "virtual-stages",
    ],
)
def test_training_does_not_depend_on_the_layout_and_moves_only_the_adapters(model, world_size, layout):
    (first, steps), (expected_first, expected_steps) = trained(world_size, f"{model} {layout}"), trained(1, model)
    torch.testing.assert_close(first, expected_first, rtol=0, atol=0)
    for (results, grads, _), (expected_results, expected_grads, _) in zip(steps, expected_steps, strict=True):
        assert results == pytest.approx(expected_results, rel=1e-4)
        torch.testing.assert_close(grads, expected_grads, rtol=1e-3, atol=1e-6)
    moved = {name for name, weight in steps[-1][2].items() if not torch.equal(weight, first[name])}
    assert moved == {name for name in first if ".lora." in name} == steps[-1][1].keys()
    for name in moved:
        bound = first[name].shape[-1] ** -0.5 * name.endswith(".a")
        assert 0.9 * bound <= first[name].abs().max() <= bound


def test_a_run_in_bf16_follows_the_one_in_fp32():
    flags = f"{DEEPSEEK} {LORA} {STEPS} --moe-grouped-gemm"
    log = pretrain_on(2, f"{flags} {EP} {FAST} {SHARDED} --bf16 --reuse-fp32-param --lora-fusion")
    assert figures(log) == pytest.approx(figures(pretrain_on(1, flags)), rel=0.1)
    assert re.search(r"LoRA: +rank 4 and alpha 6 .* only these 6,\d+ parameters", log) and "--lora-fusion" in log


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("fc1", "'fc1', which is the end of no linear layer's name; those end in linear_fc1, "),
        ("layers.2.self_attention.linear_qkv", "the end of no linear layer's name"),
        ("output_layer", "names the ColumnParallelLinear output_layer"),
        ("router", "names the TopKRouter decoder.layers.0.mlp.router"),
    ],
)
def test_a_target_that_cannot_be_adapted_is_refused_on_every_stage(target, message):
    assert message in refusal_on(2, f"{MOE} {PP} --lora-target-modules linear_proj {target}")
