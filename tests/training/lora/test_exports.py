"""Merged exports and peft's folders, in both directions."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.lora import LowRank
from megatron_npu.core.lora.factors import stacked, summed, with_one_a
from megatron_npu.tools.convert import find_checkpoint
from megatron_npu.tools.generate import load_stored
from megatron_npu.training.hugging_face.stored import StoredModel
from tests.launcher import run_on_ranks
from tests.training.commands import EP, TP, logged_steps, pretrain_on, refusal_on
from tests.training.hugging_face.models import TOKENS, convert, refusal, reopened, tensors_in
from tests.training.lora.runs import (
    LORA,
    PARTS,
    RUN,
    assert_near,
    first_step,
    loaded_engine,
    loss_of,
    random_peft_model,
    with_adapter,
)

TRAIN = f"{RUN} --train-iters 2 --lr 0.1"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@torch.no_grad()
def _logits(flags):
    return loaded_engine(flags).model[0].eval()(TOKENS, None, None)


def logits_of(flags):
    return run_on_ranks(1, _logits, flags)[0]


@pytest.mark.parametrize(
    ("case", "world_size", "more"),
    [
        ("qwen3_moe", 4, f"{TP} {EP} --moe-grouped-gemm --lora-ckpt-filter"),
        ("deepseek_v3", 1, "--num-layers 3 --noop-layers 0"),
        ("deepseek_v3", 1, "--lora-target-modules linear_q_up_proj linear_kv_down_proj shared_experts.linear_fc1"),
        ("mixtral", 1, "--lora-ckpt-filter --num-layers 3 --noop-layers 1"),
        ("qwen3_moe_mixed", 1, "--lora-target-modules layers.0.self_attention.linear_qkv experts.linear_fc2"),
        ("qwen3_moe", 1, "--lora-target-modules 1.mlp.experts.experts.linear_fc1"),
    ],
)
def test_transformers_on_the_merged_model_and_peft_on_the_adapter_give_our_logits(
    case, world_size, more, saved, tmp_path
):
    flags = f"{TRAIN} {LORA} --load {saved(case)} --save {tmp_path}/run {more}"
    pretrain_on(world_size, flags)
    ours = logits_of(flags.replace(f"{TP} {EP}", ""))
    merged, adapter = (convert(tmp_path / "run", tmp_path / kind, kind) for kind in ("hf", "peft"))
    assert (ours - reopened(saved(case))(TOKENS).logits).abs().max() > 0.1
    assert_near(reopened(merged)(TOKENS).logits, ours, "merged")
    assert_near(with_adapter(saved(case), adapter)(TOKENS).logits, ours, "peft")
    assert_near(load_stored(StoredModel(find_checkpoint(tmp_path / "run")))(TOKENS, None, None), ours, "generate")
    assert json.loads((adapter / CONFIG).read_text())["base_model_name_or_path"] == str(saved(case))
    if world_size > 1:
        factors, base = dist_checkpointing.load_plain_tensors(tmp_path / "run/iter_0000002"), tensors_in(saved(case))
        for name, matrix, rows in [("gate", 1, slice(12)), ("up", 1, slice(12, 24)), ("down", 2, slice(None))]:
            a, b = (factors[f"decoder.layers.1.mlp.experts.experts.linear_fc{matrix}.lora.{x}"] for x in "ab")
            for expert in range(4):
                key = f"model.layers.1.mlp.experts.{expert}.{name}_proj.weight"
                torch.testing.assert_close(tensors_in(merged)[key], base[key] + 6 / 4 * b[expert, rows] @ a[expert])
        assert_near(logits_of(f"{RUN} {LORA} --load {saved(case)} --lora-load {adapter}"), ours, "loaded again")


def test_an_export_of_the_moving_average_in_bf16_does_not_depend_on_the_filter(saved, tmp_path):
    flags = f"{TRAIN} {LORA} --load {saved('deepseek_v3')} --bf16 --optimizer-selection fused_ema_adamw"
    pretrain_on(1, f"{flags} --save {tmp_path}/whole")
    pretrain_on(1, f"{flags} --save {tmp_path}/part --lora-ckpt-filter --enable-mg2hf-convert")
    whole, part = (tensors_in(convert(tmp_path / x, tmp_path / f"{x}_hf", "hf", "--ema")) for x in ("whole", "part"))
    torch.testing.assert_close(part, whole, rtol=0, atol=0)
    trained, key = tensors_in(tmp_path / "part/mg2hf_iteration2"), "model.layers.1.self_attn.kv_a_proj_with_mqa.weight"
    assert trained[key].dtype == torch.bfloat16 and not torch.equal(trained[key], whole[key])


PATTERNS = {"rank_pattern": {"layers.1.self_attn.v_proj": 2}, "alpha_pattern": {"o_proj": 1}, "use_rslora": True}


@pytest.mark.parametrize(
    ("case", "settings", "flags"),
    [
        ("qwen3_moe", {"target_modules": PARTS}, f"{LORA} {TP} --moe-grouped-gemm"),
        ("deepseek_v3", {"target_modules": PARTS}, f"{LORA} {EP} --lora-alpha 1"),
        ("qwen2", {"target_modules": ["q_proj", "v_proj", "o_proj"], **PATTERNS}, f"{LORA} {TP} --lora-r 8"),
        ("mixtral", {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]}, f"{LORA} {EP}"),
        ("qwen3_moe_mixed", {"target_modules": "all-linear"}, f"{TP} --moe-grouped-gemm"),
    ],
    ids=["stacked", "latent", "patterns", "gate-up-alone", "merged-with-routers"],
)
def test_an_adapter_of_peft_computes_the_same_here(case, settings, flags, saved, tmp_path):
    (model := random_peft_model(saved(case), **settings)).save_pretrained(tmp_path)
    step = first_step(2, f"{RUN} --load {saved(case)} --lora-load {tmp_path} {flags}")
    assert step.loss == pytest.approx(loss_of(model, step.batch).item(), rel=1e-5)


@pytest.fixture(scope="module")
def adapter(saved, tmp_path_factory):
    random_peft_model(saved("qwen2"), target_modules=PARTS).save_pretrained(folder := tmp_path_factory.mktemp("peft"))
    return folder


def test_a_run_that_has_widened_its_rank_resumes_without_the_folder_and_exports(saved, adapter, tmp_path):
    shutil.copytree(adapter, copy := tmp_path / "copy")
    flags = f"{TRAIN} {LORA} --load {saved('qwen2')} --lora-load {copy} --save {tmp_path}/run --lora-ckpt-filter"
    assert "widened to rank 12" in pretrain_on(1, f"{flags} --exit-interval 1")
    shutil.rmtree(copy)
    assert list(logged_steps(pretrain_on(1, flags))) == [2]
    exported = with_adapter(saved("qwen2"), convert(tmp_path / "run", tmp_path / "out", "peft"))
    assert_near(exported(TOKENS).logits, logits_of(flags), "peft")
    assert all(x.any(dim=int("lora_A" in name)).all() for name, x in tensors_in(tmp_path / "out").items())


Q = "base_model.model.model.layers.0.self_attn.q_proj."


@pytest.mark.parametrize(
    ("config", "tensors", "more", "message"),
    [
        ({"use_dora": True}, {}, "", "has use_dora True, and only plain LoRA"),
        ({"peft_type": "IA3"}, {}, "", "has peft_type 'IA3'"),
        ({"init_lora_weights": "pissa"}, {}, "", "init_lora_weights 'pissa'"),
        ({"modules_to_save": ["lm_head"]}, {}, "", "modules_to_save"),
        ({"r": 2}, {}, "", "do not have the rank 2"),
        ({"lora_alpha": "8"}, {}, "", "the lora_alpha '8'"),
        ({"rank_pattern": {"(": 2}}, {}, "", "invalid rank_pattern"),
        ({}, {f"{Q}lora_B.bias": torch.ones(32)}, "", "lora_B.bias, which is no LoRA factor"),
        ({}, {f"{Q}lora_B.weight": torch.ones(30, 4)}, "", "is for a weight of shape [30, 32]"),
        ({}, {f"{Q}lora_B.weight": torch.full((32, 4), torch.nan)}, "", "are not finite"),
        ({}, {f"{Q.replace('.0.', '.7.')}lora_B.weight": torch.ones(32, 4)}, "", "no linear layer of this model"),
        ({}, {}, "--lora-target-modules linear_qkv linear_fc1", "add linear_fc2 linear_proj"),
    ],
)
def test_an_adapter_that_we_cannot_compute_is_refused_by_name(config, tensors, more, message, saved, adapter, tmp_path):
    (tmp_path / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | config))
    save_file(load_file(adapter / WEIGHTS) | tensors, tmp_path / WEIGHTS)
    assert message in refusal_on(2, f"{RUN} {LORA} --load {saved('qwen2')} --lora-load {tmp_path} {more}")


def test_what_is_no_adapter_is_not_taken_for_one_nor_the_reverse(saved, adapter, tmp_path):
    assert "is not a folder with" in refusal_on(1, f"{RUN} --load {saved('qwen2')} --lora-load {tmp_path}/none")
    sizes = "--num-layers 1 --hidden-size 16 --num-attention-heads 2"
    assert str(adapter) in refusal_on(1, f"{RUN} {sizes} --load {adapter}")
    assert "drop --lora-load" in refusal_on(1, f"{RUN} {sizes} --load {tmp_path}/none --lora-load {adapter}")
    plain = convert(saved("qwen2"), tmp_path / "plain", "megatron")
    assert "holds no adapters" in refusal_on(1, f"{RUN} --load {plain} --lora-load {plain}")
    assert "holds no adapters" in refusal("convert", "--load-dir", plain, "--save-dir", tmp_path / "x", "--to", "peft")


@pytest.mark.parametrize("seed", range(8))
def test_rewriting_products_keeps_their_value(seed):
    generator = torch.Generator().manual_seed(seed)

    def draw(below):
        return int(torch.randint(below, (), generator=generator))

    def value(each):
        return each.scale * each.b @ each.a

    def term():
        (a, _), (_, b) = pools[rank := draw(2)][draw(3)], pools[rank][draw(3)]
        return LowRank(a, b, 0.5 + draw(3))

    pools = [[[torch.randn(x, generator=generator) for x in ((r, 5), (7, r))] for _ in range(3)] for r in (1, 3)]
    experts = [[term() for _ in range(count)] for count in (1 + draw(6), 0, draw(4))]
    expected = torch.stack([sum(map(value, terms), torch.zeros(7, 5)) for terms in experts])
    torch.testing.assert_close(value(stacked(experts)), expected)
    assert summed([experts[0][0]] * 3).rank == experts[0][0].rank
    for part, original in zip(parts := with_one_a(experts[0]), experts[0], strict=True):
        torch.testing.assert_close(value(part), value(original))
        assert torch.equal(part.a, parts[0].a)
