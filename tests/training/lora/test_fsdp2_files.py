"""The checkpoints and exports of LoRA on the FSDP2 engine, and the adapters that it loads."""

import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_npu.core import dist_checkpointing
from megatron_npu.errors import CheckpointError, ConfigError
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import metrics
from tests.training.commands import figures, logged_steps, refusal_on
from tests.training.engines.fsdp2 import commands
from tests.training.engines.fsdp2.commands import fsdp2_on
from tests.training.hugging_face.models import TOKENS, convert, refusal, reopened, tensors_in
from tests.training.lora.runs import RUN, assert_near, random_peft_model, with_adapter

LORA = "--model.lora_target_modules all-linear --model.lora_r 3 --model.lora_alpha 5"
FILTER, NO_EXPORT = "--model.lora_ckpt_filter", "--training.save_hf_weights false"
STILL = "--training.lr 0 --training.max_steps 1"
SLOW = pytest.mark.slow


def logits_of(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def keys_in(out, step):
    return list(dist_checkpointing.load_tensors_metadata(out / f"checkpoints/iter_{step:07}"))


def test_adapters_alone_resume_on_another_layout_and_only_over_their_base(tuned, tmp_path):
    original, _, data, _ = tuned("qwen3_moe")
    base, out = shutil.copytree(original, tmp_path / "base"), tmp_path / "out"
    save_file(load_file(base / "model.safetensors") | {"mtp.weight": torch.ones(3)}, base / "model.safetensors")
    flags = f"{LORA} --training.lr_scheduler_type constant"
    unbroken = fsdp2_on(1, base, data, tmp_path / "whole", f"{flags} --training.gradient_accumulation_steps 2")
    first = f"{flags} {FILTER} --parallel.fsdp_size 2 --parallel.ep_size 2 --model.init_model_with_meta_device"
    log = fsdp2_on(2, base, data, out, f"{first} --training.max_steps 2")
    assert all(".lora." in key for key in keys_in(out, 2))
    assert all(".lora." in key for key in keys_in(tmp_path / "whole", 4) if key.startswith("optimizer."))
    with pytest.raises(CheckpointError, match=r"trained on other weights.*name it with model\.model_name_or_path"):
        fsdp2_on(1, out / "huggingface", data, out, flags)
    moved, words = base.rename(tmp_path / "moved"), ["convert", "--load-dir", out, "--save-dir", tmp_path / "x"]
    assert "name its folder with --lora-base" in refusal(*words, "--to", "hf")
    again = tensors_in(convert(out, tmp_path / "again", "hf", "--lora-base", moved))
    torch.testing.assert_close(again, tensors_in(out / "huggingface"), rtol=0, atol=0)

    flags += " --training.gradient_accumulation_steps 2"
    log += fsdp2_on(2, moved, data, out, f"{flags} --parallel.tp_size 2 --training.max_steps 3 {NO_EXPORT}")
    log += fsdp2_on(1, moved, data, out, f"{flags} {FILTER}")
    assert "untrained.mtp.weight" in keys_in(out, 3) and all(".lora." in key for key in keys_in(out, 4))
    assert figures(log) == pytest.approx(figures(unbroken), rel=1e-4)
    found, expected = tensors_in(out / "huggingface"), tensors_in(tmp_path / "whole/huggingface")
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    for name, before in tensors_in(moved).items():
        assert torch.equal(found[name], before) != name.endswith("_proj.weight"), name
    for change in ("lora_r 2", "lora_alpha 1", "lora_target_modules q_proj"):
        with pytest.raises(ConfigError, match=f"model.{change.replace(' ', ' is ')}.*but was"):
            fsdp2_on(1, moved, data, out, f"{flags} --model.{change}")
    with pytest.raises(ConfigError, match="lora_target_modules is not given, but was all-linear"):
        fsdp2_on(1, moved, data, out)


def test_in_bf16_the_export_is_the_same_whether_or_not_checkpoints_hold_the_base(tuned, tmp_path):
    base, adapter, data, _ = tuned("deepseek_v3")
    flags = f"{LORA} --model.lora_load {adapter} --parallel.param_dtype bf16 --training.max_steps 1"
    for name, saving in (("whole", ""), ("alone", FILTER)):
        fsdp2_on(1, base, data, tmp_path / name, f"{flags} {saving} --optimization.use_fused_rmsnorm")
    whole, alone = (tensors_in(tmp_path / name / "huggingface") for name in ("whole", "alone"))
    torch.testing.assert_close(alone, whole, rtol=0, atol=0)
    assert whole["model.layers.1.mlp.experts.0.up_proj.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    "case", ["deepseek_v3", "gpt_oss", *(pytest.param(x, marks=SLOW) for x in ("qwen3_moe", "mixtral", "qwen2"))]
)
def test_pefts_adapters_come_back_as_they_were_and_merged(case, tuned, tmp_path):
    (base, adapter, data, model), out = tuned(case), tmp_path / "out"
    fsdp2_on(1, base, data, out, f"{LORA} --model.lora_alpha 2 {FILTER} --model.lora_load {adapter} {STILL}")
    expected, written = logits_of(model), convert(out, tmp_path / "peft", "peft")
    assert_near(logits_of(reopened(out / "huggingface")), expected, "merged")
    assert_near(logits_of(with_adapter(base, written)), expected, "loaded by peft")
    assert any(".experts.0." in key for key in tensors_in(written)) == (case not in ("gpt_oss", "qwen2"))
    for index, source in enumerate((written, out)):
        log = fsdp2_on(1, base, data, tmp_path / f"{index}", f"--model.lora_load {source} {STILL}")
        assert "merged the adapters" in log and "other weights" not in log
        assert_near(logits_of(reopened(tmp_path / f"{index}/huggingface")), expected, "merged on loading")


@pytest.mark.parametrize(
    ("case", "targets", "is_stacked"),
    [
        ("deepseek_v3", "all-linear", True),
        pytest.param("deepseek_v3", "down_proj", True, marks=SLOW),
        pytest.param("deepseek_v3", "experts.linear_fc1", False, marks=SLOW),
        pytest.param("deepseek_v3", "shared_experts.linear_fc1 mlp.linear_fc1", True, marks=SLOW),
        pytest.param("deepseek_v3", "shared_experts.linear_fc1 mlp.down_proj", False, marks=SLOW),
        pytest.param("gpt_oss", "down_proj", True, marks=SLOW),
        pytest.param("mixtral", "w1 w3 layers.1.self_attn.q_proj", False, marks=SLOW),
    ],
)
@pytest.mark.filterwarnings("error:Found missing adapter keys")
def test_peft_computes_with_trained_adapters_what_their_merged_export_does(case, targets, is_stacked, tuned, tmp_path):
    (original, _, data, _), base, out = tuned(case), tmp_path / "base", tmp_path / "out"
    reopened(original).save_pretrained(base, save_original_format=not is_stacked)
    commands.word_tokenizer().save_pretrained(base)
    fsdp2_on(1, base, data, out, f"{LORA} --model.lora_target_modules {targets} --training.max_steps 2")
    merged = logits_of(reopened(out / "huggingface"))
    assert (merged - logits_of(reopened(base))).abs().max() > 1e-3 * merged.abs().max()
    assert_near(logits_of(with_adapter(base, convert(out, tmp_path / "peft", "peft"))), merged, "loaded by peft")


def test_adapters_that_need_a_higher_rank_are_trained_on_and_resume_without_their_folder(tuned, tmp_path):
    (base, _, data, _), adapter, out = tuned("qwen3_moe"), tmp_path / "adapter", tmp_path / "out"
    model = random_peft_model(base, target_modules=["v_proj", "gate_proj", "up_proj"])
    model.save_pretrained(adapter)
    flags = f"--model.lora_load {adapter} --model.lora_r 4 {STILL} --model.lora_target_modules"
    with pytest.raises(ConfigError, match="add gate_up_proj"):
        fsdp2_on(2, base, data, out, f"{flags} v_proj")
    flags += " linear_qkv linear_fc1"
    assert "widened to rank 8" in fsdp2_on(2, base, data, out, f"{flags} --parallel.tp_size 2 {NO_EXPORT}")
    shutil.rmtree(adapter)
    assert list(logged_steps(fsdp2_on(1, base, data, out, f"{flags} --training.max_steps 2"))) == [2]
    assert_near(logits_of(with_adapter(base, convert(out, adapter, "peft"))), logits_of(model), "loaded by peft")
    assert "--to peft" in refusal_on(1, f"{RUN} --load {base} --lora-load {out}/checkpoints")


def _with_harm(flags):
    step = Fsdp2Engine.train_step

    def harmful(engine):
        result = step(engine)
        if engine.progress.iteration == 13 and not result.is_skipped:
            for param in filter(lambda each: each.requires_grad, engine.parallel.parameters()):
                param.data.fill_(torch.nan)
        return result

    with mock.patch.object(Fsdp2Engine, "train_step", harmful):
        return commands._train(flags)


def test_a_rollback_goes_back_to_adapters_alone(tuned, tmp_path):
    base, _, data, _ = tuned("llama")
    flags = f"""{commands.BASE} --model.model_name_or_path {base} --data.dataset {data} {LORA} {FILTER} {NO_EXPORT}
        --training.stage pt --data.cutoff_len 4 --training.max_steps 16 --training.save_steps 11
        --training.skip_nonfinite_steps --training.output_dir {tmp_path}"""
    run_on_ranks(1, _with_harm, f"{flags}/a --training.on_spike rollback --training.spike_patience 2")
    run_on_ranks(1, _with_harm, f"{flags}/b --training.iterations_to_skip 13 14 15")
    guarded, listed = (metrics(tmp_path / name / "checkpoints" / "metrics.jsonl") for name in "ab")
    assert guarded.pop(11)["event"] == "rollback" and guarded == listed
    assert all(".lora." in key for key in keys_in(tmp_path / "a", 11))


def test_keys_that_cannot_do_their_job_say_so(tuned, tmp_path):
    (base, adapter, data, _), step = tuned("llama"), f"--training.max_steps 1 {NO_EXPORT}"
    flags = f"{LORA} {FILTER} --model.train_from_scratch --parallel.param_dtype bf16"
    assert "checkpoints hold all weights" in fsdp2_on(1, base, data, tmp_path / "new", f"{flags} {step}")
    log = fsdp2_on(1, base, data, tmp_path / "new", f"{flags} --training.max_steps 2 --parallel.param_dtype fp32")
    assert list(logged_steps(log)) == [2]
    assert "in spite of model.lora_r" in fsdp2_on(1, base, data, tmp_path / "all", f"--model.lora_r 2 {step}")
    words = ["convert", "--load-dir", tmp_path / "all", "--save-dir", tmp_path / "x", "--to", "peft"]
    assert "holds no adapters" in refusal(*words)
    for keys, message in {
        f"{LORA} --model.quant_recipe mxfp8": "does not work with quantised",
        f"{LORA} --model.lora_r 0": "model.lora_r is 0",
        "--model.lora_target_modules qproj": "model.lora_target_modules has 'qproj'.*q_proj",
        f"--model.lora_load {tmp_path}/all": "holds no adapters",
        f"--model.lora_load {tuned('qwen3_moe')[1]}": "no such layer",
        f"{LORA} --training.resume_from_checkpoint {tmp_path}/all": "but was not given",
    }.items():
        with pytest.raises((ConfigError, CheckpointError), match=message):
            fsdp2_on(1, base, data, tmp_path / "x", keys)
    with pytest.raises(CheckpointError, match="is for a weight of shape"):
        fsdp2_on(
            1,
            commands.write_model(tmp_path / "m", "llama", head_dim=4),
            data,
            tmp_path / "x",
            f"--model.lora_load {adapter}",
        )
