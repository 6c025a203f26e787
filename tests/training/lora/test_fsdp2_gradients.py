"""LoRA on the FSDP2 engine gives peft's SFT and DPO losses and gradients, on every layout."""

import re
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from megatron_npu.core.fsdp2.lora import adapters_of, stored_name
from megatron_npu.core.lora import adapters_off
from megatron_npu.errors import UserError
from megatron_npu.training.data.batches import Padding
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from tests.launcher import run_on_ranks
from tests.training.engines.fsdp2 import commands
from tests.training.hugging_face.models import reopened
from tests.training.lora.runs import assert_near
from tests.training.tasks.files import fsdp2_step_on, write_pairs
from tests.training.tasks.test_dpo import IPO, NAMES, SIGMOID, assert_figures_equal, by_the_formulas

LAYOUTS = {
    "one": (1, 1, ""),
    "fsdp": (2, 2, "fsdp_size 2, recompute true"),
    "tp": (2, 1, "tp_size 2"),
    "ep": (2, 2, "fsdp_size 2, ep_size 2"),
    "cp": (2, 1, "cp_size 2"),
    "all": (4, 1, "fsdp_size 2, tp_size 2, cp_size 2, ep_size 2, ep_fsdp_size 2, recompute true"),
    "fsdp4-replicated-experts": (4, 4, "fsdp_size 4, ep_size 2"),
}
QUICK = {
    *(("qwen3_moe", name, name in ("tp", "cp")) for name in ("one", "fsdp", "tp", "ep", "cp", "all")),
    *(("deepseek_v3", name, name not in ("tp", "cp")) for name in ("one", "fsdp", "tp", "ep", "cp")),
}
CASES = [
    pytest.param(
        case,
        *layout,
        is_packed,
        id=f"{case}-{name}" + "-packed" * is_packed,
        marks=[pytest.mark.slow] * ((case, name, is_packed) not in QUICK),
    )
    for case in ("qwen3_moe", "deepseek_v3", "gpt_oss")
    for name, layout in LAYOUTS.items()
    for is_packed in (False, True)
    if not (case == "gpt_oss" and ("tp_size" in layout[2] or is_packed))
]


def _first_step(flags):
    found, compute = {}, Fsdp2Engine.compute_gradients

    def stop_after_gradients(engine):
        samples = [engine.datasets["train"][number] for number in range(engine.args.global_batch_size)]
        found["batch"] = engine.task.collate(samples, Padding())
        with adapters_off(engine.parallel.model):
            found["base loss"] = engine.score(engine.datasets["train"], len(samples))["lm loss"]
        found["loss"] = compute(engine)[0]["lm loss"][0].item()
        factors = {site.name: each[:2] for site, each in adapters_of(engine.parallel.model)}
        found["grads"] = {name: [x.grad.full_tensor() for x in pair] for name, pair in factors.items()}
        assert sum(p.grad is not None for p in engine.parallel.parameters()) == 2 * len(factors)
        raise UserError("enough")

    with mock.patch.object(Fsdp2Engine, "compute_gradients", stop_after_gradients):
        assert str(error := commands._train(flags)) == "enough", error
    return found


def sft_loss(model, batch):
    """Each record goes through the model alone."""
    total = 0
    for tokens, labels, mask, segments in zip(*map(batch.get, ("tokens", "labels", "loss_mask", "segment_ids"))):  # noqa: B905
        for record in (segments == number for number in segments[segments > 0].unique()):
            logits = model(tokens[record][None], use_cache=False).logits[0]
            total += (F.cross_entropy(logits, labels[record], reduction="none") * mask[record]).sum()
    return total / batch["loss_mask"].sum()


def grads_of(model):
    """By our names, and with the experts as the first axis of their factors."""
    grads = {}
    for name, module in model.base_model.model.named_modules():
        if hasattr(module, "lora_A"):
            a, b = module.lora_A.default.weight.grad, module.lora_B.default.weight.grad
            if key := getattr(module, "parameter_name", None):
                name = re.sub(r"(\.base_layer)?$", f".{key}", name, count=1)
                a, b = a.unflatten(0, (-1, 3)), b.unflatten(1, (3, -1)).permute(2, 0, 1)
            grads[name] = a, b
    return grads


@pytest.mark.parametrize(("case", "world_size", "data_size", "layout", "is_packed"), CASES)
def test_the_loss_and_gradients_equal_pefts(case, world_size, data_size, layout, is_packed, tuned, tmp_path):
    base, adapter, data, model = tuned(case)
    flags = " ".join(f"--parallel.{part.strip()}" for part in layout.split(",") if part)
    flags += f""" {commands.BASE} --model.model_name_or_path {base} --data.dataset {data} --data.packing {is_packed}
        --training.output_dir {tmp_path} --training.gradient_accumulation_steps {4 // data_size // (2 - data_size // 4)}
        --training.per_device_train_batch_size {2 - data_size // 4} --model.init_model_with_meta_device {not is_packed}
        --model.lora_target_modules all-linear --model.lora_r 3 --model.lora_alpha 5 --model.lora_load {adapter}"""
    found = run_on_ranks(world_size, _first_step, flags)[-1]
    assert (found["batch"]["segment_ids"].max() > 1) == is_packed
    with model.disable_adapter(), torch.no_grad():
        assert found["base loss"] == pytest.approx(sft_loss(model, found["batch"]).item(), rel=1e-5)
    model.zero_grad()
    (loss := sft_loss(model, found["batch"])).backward()
    assert found["loss"] == pytest.approx(loss.item(), rel=1e-5) != found["base loss"]
    expected = grads_of(model)
    assert found["grads"].keys() == expected.keys()
    for name, pair in expected.items():
        for own, theirs in zip(found["grads"][name], pair, strict=True):
            assert_near(own, theirs, name)


@pytest.mark.parametrize(
    ("case", "settings", "flags"),
    [
        ("qwen3_moe", SIGMOID, "--parallel.fsdp_size 2 --parallel.ep_size 2 --parallel.recompute true"),
        pytest.param(
            "deepseek_v3", IPO, "--parallel.cp_size 2 --training.gradient_accumulation_steps 2", marks=pytest.mark.slow
        ),
    ],
    ids=["ep", "cp"],
)
def test_dpo_against_the_base_follows_the_formulas_on_pefts_model(case, settings, flags, tuned, tmp_path):
    (base, adapter, _, model), pairs = tuned(case), write_pairs(data := tmp_path / "a.jsonl")
    flags += "".join(f" --training.{name.replace('-', '_')} {x}" for name, x in zip(NAMES, settings, strict=True))
    flags += f""" --training.stage dpo --training.ref_model {base} --model.lora_load {adapter}
        --model.lora_target_modules all-linear --model.lora_r 3 --model.lora_alpha 5"""
    logged, found = fsdp2_step_on(2, base, data, flags)
    model.zero_grad()
    loss, figures = by_the_formulas(model, reopened(base), pairs, *settings)
    loss.backward()
    assert_figures_equal(logged, figures)
    grads = grads_of(model).items()
    expected = {f"{name}.lora.{end}": grad for name, pair in grads for end, grad in zip("ab", pair, strict=True)}
    assert set(map(stored_name, found)) == expected.keys()
    for name, grad in found.items():
        assert_near(grad, expected[stored_name(name)], name)
