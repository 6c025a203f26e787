"""Every layout gives the losses, gradients, norm and weights of plain transformers in one process."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron_npu.core.fsdp2 import CPPlanConfig, EPPlanConfig, FSDPPlanConfig, ParallelEngine, TPPlanConfig, kernels
from tests.core.fsdp2.engine_cases import (
    Training,
    assert_close,
    compare,
    engine_config,
    micro_batch,
    tiny_model,
    train_both,
)
from tests.launcher import run_on_ranks

pytest.importorskip("transformers")

LAYOUTS = {
    "fsdp": {"fsdp": 4},
    "hsdp": {"fsdp": 2},
    "replicas": {},
    "tp2": {"fsdp": 2, "tp": 2},
    "cp2": {"fsdp": 4, "cp": 2},
    "cp2-tp2-recompute": {"fsdp": 2, "cp": 2, "tp": 2, "recompute": True},
    "ep2-replicas2": {"fsdp": 4, "ep": 2},
    "ep2-hsdp": {"fsdp": 2, "ep": 2},
    "ep4": {"fsdp": 4, "ep": 4},
    "ep2-efsdp2": {"fsdp": 4, "ep": 2, "efsdp": 2},
    "ep1-efsdp2": {"fsdp": 4, "efsdp": 2},
    "ep2-cp2": {"fsdp": 4, "cp": 2, "ep": 2},
    "ep2-tp2": {"fsdp": 2, "tp": 2, "ep": 2},
    "ep2-efsdp2-cp2-tp2-recompute": {"fsdp": 2, "ep": 2, "efsdp": 2, "cp": 2, "tp": 2, "recompute": True},
}
# EP of 1, 2 and 4 are among these: a mean over the experts' own mesh would leave their gradients EP times too large.
QUICK = {("qwen3_moe", "fsdp"), ("qwen3_moe", "ep4"), ("mixtral", "ep2-replicas2"), ("llama", "hsdp")}
AUX_LOSS = {"output_router_logits": True, "router_aux_loss_coef": 0.5}


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        pytest.param(family, layout, marks=() if (family, layout) in QUICK else pytest.mark.slow)
        for family in ("qwen3_moe", "mixtral", "llama")
        for layout in LAYOUTS
        if family != "llama" or not layout.startswith("ep")
    ],
)
def test_three_steps_equal_plain_transformers(family, layout):
    run_on_ranks(4, compare, family, LAYOUTS[layout], steps=3)


@pytest.mark.parametrize("optimizer", [{"foreach": True}, {"fused": True}], ids=str)
def test_everything_together_with_the_aux_loss_and_padding(optimizer):
    layout = LAYOUTS["ep2-efsdp2-cp2-tp2-recompute" if "fused" in optimizer else "ep2-tp2"]
    options = {"steps": 2, "micro_batches": 2, "kind": "padded", "length": 9, "optimizer": optimizer}
    run_on_ranks(4, compare, "qwen3_moe", layout, AUX_LOSS, **options)


@pytest.mark.parametrize("layout", [{"fsdp": 2, "cp": 2, "ep": 2}, {"fsdp": 4, "ep": 4}], ids=str)
def test_a_count_of_labels_gives_the_mean_over_all_ranks_and_micro_batches(layout):
    options = {"micro_batches": 2, "counts_labels": True, "skips_sync": True, "norm_type": 3.0}
    run_on_ranks(4, compare, "mixtral", layout, optimizer={"fused": True}, **options)


@pytest.mark.parametrize(
    ("cp", "kind", "window", "length"),
    [(4, "packed", None, 11), (2, "packed", 3, 9), (2, "padded", 3, 10), (4, "plain", None, 5)],
)
def test_ulysses_keeps_documents_windows_and_padding(cp, kind, window, length):
    layout = {"fsdp": cp, "cp": cp, "cp_plan": CPPlanConfig("ulysses", is_pack=kind == "packed")}
    run_on_ranks(cp, compare, "mixtral", layout, {"sliding_window": window, **AUX_LOSS}, kind=kind, length=length)


@pytest.mark.parametrize("kind", ["plain", "padded", "packed"])
def test_ulysses_keeps_attention_sinks(kind):
    run_on_ranks(2, compare, "gpt_oss", {"fsdp": 2, "cp": 2, "ep": 2}, kind=kind, length=9)


def whole_outputs():
    serial, engine = tiny_model("llama"), ParallelEngine(engine_config(cp=2, fsdp=2), tiny_model("llama"))
    tokens = micro_batch("plain", 0, 7)["input_ids"]
    ours, theirs = (model(tokens, output_hidden_states=True) for model in (engine, serial))
    assert all(hasattr(parameter, "full_tensor") for parameter in engine.parameters())
    assert_close(ours.logits, theirs.logits, "the logits")
    assert_close(ours.hidden_states[1], theirs.hidden_states[1], "the hidden states")
    for output in (ours, theirs):
        output.logits.square().mean().backward()
    for name, plain in serial.named_parameters():
        assert_close(engine.model.get_parameter(name).grad, plain.grad, name)
    with torch.no_grad():
        shifted = {"input_ids": tokens, "labels": tokens, "shift_labels": tokens.flip(1)}
        assert_close(engine(**shifted).loss, serial(**shifted).loss, "the loss of shifted labels")


def test_without_labels_ulysses_gives_whole_logits_for_a_loss_of_ones_own():
    run_on_ranks(2, whole_outputs)


def test_tied_embeddings_biases_and_plans_of_ones_own():
    layout = {
        "fsdp": 2,
        "tp": 2,
        "recompute": True,
        "recompute_plan": ["model.layers.{0-0}.mlp", "*.self_attn"],
        "tp_plan": TPPlanConfig(
            ["*.q_proj", "*.k_proj", "*.v_proj", "model.layers.0.mlp.up_proj"],
            ["*.o_proj", "model.layers.1.mlp.down_proj"],
            ["*.input_layernorm", "model.norm"],
        ),
        "fsdp_plan": FSDPPlanConfig(
            ignored_modules=["model.layers.1.mlp", "*.post_attention_layernorm"],
            apply_modules={"model.layers": {"reshard_after_forward": False}, "*.mlp": {}, "*tokens": {}, "lm_head": {}},
            num_to_forward_prefetch=1,
            num_to_backward_prefetch=2,
        ),
    }
    model = {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "intermediate_size": 22}
    run_on_ranks(4, compare, "llama", layout, model, steps=2, length=7, norm_type=math.inf)


@pytest.mark.parametrize("frozen", [("experts", "q_norm"), ("embed", "attn", "norm", "gate.", "down_proj")], ids=str)
def test_frozen_parameters(frozen):
    prefetch = FSDPPlanConfig(num_to_forward_prefetch=1, num_to_backward_prefetch=1)
    layout = {"fsdp": 2, "tp": 2, "ep": 2, "efsdp": 2, "fsdp_plan": prefetch}
    run_on_ranks(4, compare, "qwen3_moe", layout, steps=2, frozen=frozen)


def starve_a_rank():
    serial = tiny_model("mixtral")
    for layer in serial.model.layers:
        layer.mlp.gate.register_forward_hook(lambda _, args, routed: (*routed[:2], routed[2] % 2))
    train_both(serial, engine_config(fsdp=2, ep=2, recompute=True), Training(micro_batches=2))


def test_a_rank_whose_experts_get_no_tokens():
    run_on_ranks(2, starve_a_rank)


@pytest.mark.parametrize(("family", "model"), [("gpt_oss", {}), ("mixtral", {"hidden_act": "gelu"})])
def test_other_layouts_of_experts_and_other_activations(family, model):
    run_on_ranks(2, compare, family, {"fsdp": 2, "ep": 2}, model)


def fused_kernels(family, layout, kind):
    plan = FSDPPlanConfig(reshard_after_forward=False)
    config = engine_config(**layout, fsdp_plan=plan, use_fused_rmsnorm=True, use_flash_attn=True)
    with mock.patch.object(kernels, "attention_of", wraps=kernels.attention_of) as attention:
        training = Training(steps=2, micro_batches=2, kind=kind, skips_sync=True)
        engine = train_both(tiny_model(family, rms_norm_eps=0.01), config, training)
    return sum(isinstance(module, kernels.FusedRMSNorm) for module in engine.modules()), attention.call_count


@pytest.mark.parametrize(
    ("family", "layout", "kind", "counts"),
    [
        ("qwen3_moe", {"tp": 2, "ep": 2}, "plain", (9, 8)),
        ("llama", {"fsdp": 2, "recompute": True}, "packed", (5, 0)),
        ("gemma", {"fsdp": 2}, "padded", (0, 0)),  # whose norms add 1 to the weight
    ],
)
def test_fused_kernels_run_only_where_they_compute_the_same(family, layout, kind, counts):
    assert run_on_ranks(2, fused_kernels, family, layout, kind) == [counts] * 2


def dense_dispatcher(group, module, tokens, choices, weights):
    """Every rank gathers all experts."""
    assert dist.get_world_size(group) == 2
    partial = [torch.distributed.tensor.Partial()]
    first, second = (stack.full_tensor(grad_placements=partial) for stack in (module.gate_up_proj, module.down_proj))
    gate, up = torch.einsum("th,eih->tei", tokens, first).chunk(2, -1)
    shares = (F.one_hot(choices, module.num_experts) * weights.unsqueeze(-1)).sum(1)
    return torch.einsum("tei,ehi,te->th", module.act_fn(gate) * up, second, shares)


def test_a_dispatcher_of_ones_own():
    plan = EPPlanConfig(["*.experts"], dense_dispatcher, ["model.layers.{*}.mlp"])
    run_on_ranks(4, compare, "qwen3_moe", {"fsdp": 4, "ep": 2, "efsdp": 2, "ep_plan": plan})


def mixed_precision(layout):
    # Every token takes all experts, so that rounding cannot change the routing.
    serial = tiny_model("mixtral", num_experts_per_tok=4)
    plan = FSDPPlanConfig(param_dtype="bf16", reduce_dtype=torch.float32)
    engine = train_both(serial, engine_config(**layout, fsdp_plan=plan), Training(tolerance=0.1))
    batch = micro_batch("plain", 0)
    assert {parameter.dtype for parameter in engine.parameters()} == {torch.float32}
    with torch.no_grad():
        once, counted = (engine(**batch, num_items_in_batch=torch.tensor(count)) for count in (1.0, 257.0))
    assert once.logits.dtype == torch.bfloat16
    assert_close(counted.loss * 257, once.loss, "a count that bf16 cannot hold", 1e-6)


@pytest.mark.parametrize("layout", [{"fsdp": 2, "ep": 2, "cp": 2}, {"tp": 2, "efsdp": 2, "recompute": True}], ids=str)
def test_mixed_precision_computes_in_bf16_and_keeps_fp32_weights(layout):
    run_on_ranks(2, mixed_precision, layout)
