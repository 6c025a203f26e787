"""DPO's reference stays the first model whatever happens to the run, and scoring it changes nothing else."""

import math
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_npu.core.runtime.rng import get_cuda_rng_tracker
from megatron_npu.errors import UserError
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.record import start_engine
from megatron_npu.training.engines.engine import Engine
from megatron_npu.training.engines.megatron.reference import reference_of
from tests.launcher import run_on_ranks
from tests.training import commands
from tests.training.commands import EP, MOE, TP, logged_steps, pretrain_on, refusal_on
from tests.training.data.chats import write_lines
from tests.training.engines.fsdp2 import commands as fsdp2
from tests.training.engines.fsdp2.commands import fsdp2_on
from tests.training.hugging_face.models import convert
from tests.training.lora.runs import LORA
from tests.training.tasks.comparison import PP
from tests.training.tasks.files import RUN, texts, write_pairs

LN2 = pytest.approx(math.log(2), abs=1e-5)
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"


def results(log, after=0):
    names = ("lm loss", "rewards/chosen", "rewards/rejected", "grad norm")
    found = {(i, name): step[name] for i, step in logged_steps(log).items() for name in names if i > after}
    assert found, log
    return found


def like(log, after):
    return pytest.approx(results(log, after), rel=1e-3, abs=1e-5)


@pytest.fixture
def run(tmp_path):
    write_pairs(tmp_path / "a.jsonl", 16)
    return f"{RUN} --stage dpo --data-path {tmp_path}/a.jsonl"


def test_a_resumed_run_needs_the_first_model_only_for_new_pairs(run, chat_model, tmp_path):
    first = shutil.copytree(chat_model("deepseek_v3"), tmp_path / "first")
    run += " --split 75,25,0 --eval-interval 1 --eval-iters 1"
    whole = pretrain_on(1, f"{run} --load {first} --train-iters 3")
    log = pretrain_on(1, f"{run} --load {first} --train-iters 2 --exit-interval 1 --save {tmp_path}/run")
    assert "0 pairs have its scores, and 12 need them" in log and results(log)[1, "lm loss"] == LN2
    moved, resumed = first.rename(tmp_path / "moved"), f"{run} --load {tmp_path}/run"
    assert results(pretrain_on(2, f"{resumed} {PP} --train-iters 2"))[2, "lm loss"] == pytest.approx(
        results(whole)[2, "lm loss"], rel=1e-4
    )
    assert "name them with --ref-model" in refusal_on(2, f"{resumed} --train-iters 3")
    assert "another model than this run's" in refusal_on(2, f"{resumed} --train-iters 3 --ref-model {tmp_path}/run")
    log = pretrain_on(2, f"{resumed} {EP} {SHARDED} --train-iters 3 --ref-model {moved}")
    assert "12 pairs have its scores, and 4 need them" in log and results(log) == like(whole, 1)


def test_other_data_is_scored_by_the_first_model(run, chat_model, tmp_path):
    flags = f"{run} --load {chat_model('qwen3_moe')} --save {tmp_path}/run"
    pretrain_on(1, f"{flags} --train-iters 1")
    write_pairs(tmp_path / "a.jsonl", 4, seed=1)
    resumed = results(pretrain_on(2, f"{flags} {TP} --train-iters 2"))
    anew = f"{run} --load {tmp_path}/run --ckpt-step 1 --finetune --train-iters 1"
    against_first = results(pretrain_on(1, f"{anew} --ref-model {chat_model('qwen3_moe')}"))[1, "lm loss"]
    assert resumed[2, "lm loss"] == pytest.approx(against_first, rel=1e-4) != LN2
    assert results(pretrain_on(1, anew))[1, "lm loss"] == LN2


def test_a_model_that_differs_in_one_matrix_is_not_taken_for_it(run, chat_model, tmp_path):
    first = shutil.copytree(chat_model("qwen3_moe_mixed"), tmp_path / "first")
    pretrain_on(1, f"{run} --load {first} --train-iters 1 --save {tmp_path}/run")
    tensors = load_file(first / "model.safetensors")
    tensors["model.layers.2.self_attn.v_proj.weight"] += 0.01
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").replace(first / "model.safetensors")
    assert "no longer there" in refusal_on(1, f"{run} --load {tmp_path}/run --train-iters 2")


def test_lending_the_model_to_the_reference_keeps_the_master_weights(run, chat_model, tmp_path):
    flags = f"{run} --load {chat_model('qwen2')} --bf16 --reuse-fp32-param {SHARDED} --lr 1e-4"
    whole = pretrain_on(2, f"{flags} --train-iters 3")
    assert results(whole)[1, "lm loss"] == LN2
    pretrain_on(2, f"{flags} --train-iters 1 --save {tmp_path}/run")
    assert results(pretrain_on(2, f"{flags} --train-iters 3 --save {tmp_path}/run")) == results(whole, 1)


def test_under_fsdp2_random_first_weights_are_drawn_again_and_dropout_goes_on(tmp_path):
    write_pairs(data := tmp_path / "a.jsonl", 8)
    model = fsdp2.write_model(tmp_path / "model", "llama", attention_dropout=0.2)
    flags = """--training.stage dpo --model.train_from_scratch --training.lr_scheduler_type constant
        --training.save_hf_weights false --training.max_steps"""
    whole = fsdp2_on(1, model, data, tmp_path / "whole", f"{flags} 3")
    assert "off in DPO's reference" in whole
    fsdp2_on(1, model, data, tmp_path / "run", f"{flags} 1")
    assert results(fsdp2_on(1, model, data, tmp_path / "run", f"{flags} 3")) == results(whole, 1)


def test_random_first_weights_are_drawn_again(tmp_path):
    flags = f"{MOE} --stage dpo --lr-decay-style constant --adam-eps 1e-3 --init-method-std 0.2"
    pretrain_on(1, f"{flags} --train-iters 1 --save {tmp_path}")
    longer = f"{flags} --train-iters 2 --load {tmp_path}"
    assert results(pretrain_on(2, f"{longer} {TP}")) == like(pretrain_on(1, f"{flags} --train-iters 2"), 1)
    assert "only at a start with --seed 1234" in refusal_on(1, f"{longer} --seed 5")


@pytest.mark.parametrize("start", ["base", "checkpoint", pytest.param("peft", marks=pytest.mark.slow)])
def test_under_lora_it_is_the_base_with_the_adapters_that_the_run_began_with(start, run, chat_model, tmp_path):
    base, run = chat_model("qwen3_moe"), f"{run} {LORA} --lora-ckpt-filter"
    load = f"--load {base}"
    if start != "base":
        data = write_lines(tmp_path / "b.jsonl", texts(("prompt", "response"), 4))
        pretrain_on(1, f"{run} --stage sft --data-path {data} {load} --train-iters 2 --save {tmp_path}/sft")
        adapters = f"{load} --lora-load {convert(tmp_path / 'sft', tmp_path / 'peft', 'peft')}"
        load = adapters if start == "peft" else f"--load {tmp_path}/sft"
        assert results(pretrain_on(1, f"{run} {load} --train-iters 1 --ref-model {base}"))[1, "lm loss"] != LN2
    whole = pretrain_on(1, f"{run} {load} --train-iters 3")
    assert results(whole)[1, "lm loss"] == LN2 and ("is the base of the adapters" in whole) == (start == "base")
    pretrain_on(1, f"{run} {load} --train-iters 1 --save {tmp_path}/run")
    assert results(pretrain_on(2, f"{run} {PP} --load {tmp_path}/run --train-iters 3")) == like(whole, 1)


def test_it_stays_the_base_when_the_run_goes_on_with_its_adapters_merged(run, chat_model, tmp_path):
    flags = f"{run} {LORA} --lora-ckpt-filter --load {chat_model('qwen3_moe')} --save {tmp_path}/run"
    pretrain_on(1, f"{flags} --train-iters 1")
    merged = results(pretrain_on(1, f"{run} --load {tmp_path}/run --train-iters 2"))
    expected = results(pretrain_on(1, f"{flags} --train-iters 2"))[2, "lm loss"]
    assert merged[2, "lm loss"] == pytest.approx(expected, rel=1e-5) != LN2


def test_under_fsdp2_it_is_the_first_model_too(chat_model, tmp_path):
    write_pairs(data := tmp_path / "a.jsonl", 16)
    first = shutil.copytree(chat_model("qwen3_moe"), tmp_path / "first")
    flags = (
        "--training.stage dpo --training.lr_scheduler_type constant --training.max_steps -1 --training.train_samples"
    )
    alone = "--training.gradient_accumulation_steps 2"
    whole = fsdp2_on(1, first, data, tmp_path / "whole", f"{flags} 12 {alone} --training.save_hf_weights false")
    assert results(fsdp2_on(1, first, data, tmp_path / "run", f"{flags} 4 {alone}"))[1, "lm loss"] == LN2
    moved, export = first.rename(tmp_path / "moved"), tmp_path / "run/huggingface"
    with pytest.raises(UserError, match=r"name them with training\.ref_model"):
        fsdp2_on(1, export, data, tmp_path / "run", f"{flags} 12 {alone}")
    with pytest.raises(UserError, match="this stage cannot resume it"):
        fsdp2_on(1, moved, data, tmp_path / "run")
    assert results(fsdp2_on(2, moved, data, tmp_path / "run", f"{flags} 12 --parallel.fsdp_size 2")) == like(whole, 1)


@pytest.mark.parametrize("start", ["base", "adapters", pytest.param("merged", marks=pytest.mark.slow)])
def test_under_fsdp2_it_has_the_adapters_that_the_run_began_with(start, chat_model, tmp_path):
    write_pairs(data := tmp_path / "a.jsonl", 8)
    base, lora = chat_model("qwen3_moe"), "--model.lora_target_modules all-linear --model.lora_ckpt_filter"
    flags = "--training.lr_scheduler_type constant --training.save_hf_weights false --training.max_steps"
    if start != "base":
        records = write_lines(tmp_path / "b.jsonl", texts(("prompt", "response"), 2))
        fsdp2_on(1, base, records, tmp_path / "sft", f"{lora} {flags} 2")
        lora = f"{lora * (start == 'adapters')} --model.lora_load {tmp_path}/sft"
    flags = f"--training.stage dpo {lora} {flags}"
    whole = fsdp2_on(1, base, data, tmp_path / "whole", f"{flags} 3")
    assert results(whole)[1, "lm loss"] == LN2 and ("is the base of the adapters" in whole) == (start == "base")
    fsdp2_on(1, base, data, tmp_path / "run", f"{flags} 1")
    split = "--parallel.fsdp_size 2 --training.per_device_train_batch_size 1"
    assert results(fsdp2_on(2, base, data, tmp_path / "run", f"{flags} 3 {split}")) == like(whole, 1)


def _state_around_scoring(flags):
    def state():
        buffers = [buffer.clone() for chunk in engine.model for buffer in chunk.buffers()]
        counts = [x.local_tokens_per_expert.clone() for x in engine.model[0].modules() if hasattr(x, "expert_bias")]
        return [torch.get_rng_state(), *get_cuda_rng_tracker().get_states().values(), *buffers, *counts]

    engine = start_engine(Launch(tuple(flags.split())))
    before = state()
    reference_of(engine).score_own_model()
    losses, moe = engine.mean_losses([])
    is_unchanged = all(map(torch.equal, before, state())) and engine.model[0].training
    return is_unchanged, len(engine.task.reference), losses.get("mtp_1 loss"), moe.load.sum() if moe else 0


def test_scoring_leaves_no_trace():
    noisy = "--hidden-dropout 0.1 --attention-dropout 0.1 --moe-input-jitter-eps 0.1 --mtp-num-layers 1 --train-iters 1"
    flags = f"{MOE} --stage dpo {noisy} --moe-router-enable-expert-bias --moe-router-score-function sigmoid {TP}"
    assert run_on_ranks(2, _state_around_scoring, flags) == [(True, 8, None, 0)] * 2


def _with_spikes(train, flags):
    """Steps 13 and 14 are spikes, until the run has gone back."""
    update = Engine.train_step

    def harmful(engine):
        is_spike = engine.progress.iteration in (12, 13) and not engine.spikes.rollbacks
        with mock.patch.object(engine, "_checked_loss", return_value=1e3 if is_spike else 1.0):
            return update(engine)

    with mock.patch.object(Engine, "train_step", harmful):
        return train(flags)


@pytest.mark.parametrize("stage", ["sft", "dpo"])
@pytest.mark.parametrize("engine", ["megatron", "fsdp2"])
def test_a_rollback_names_its_records_and_goes_on_as_if_they_had_been_skipped(engine, stage, chat_model, tmp_path):
    keys = ("prompt", "response") if stage == "sft" else ("prompt", "chosen", "rejected")
    data, model = write_lines(tmp_path / "a.jsonl", texts(keys, 20)), chat_model("qwen2")
    if engine == "megatron":
        train, corpus, option = commands._train, data, lambda name: "--" + name.replace("_", "-")
        flags = f"""{RUN} --load {model} --data-path {data} --split 90,10,0 --no-shuffle --lr 1e-3 --save-interval 11
            --micro-batch-size 1 --global-batch-size 1 --train-iters 15 --eval-iters 3 --save {tmp_path}"""
    else:
        train, corpus, option = fsdp2._train, "data.dataset", "--training.{}".format
        flags = f"""{fsdp2.BASE} --model.model_name_or_path {model} --data.dataset {data} --data.split 90,10,0
            --training.disable_shuffling --training.lr 1e-3 --training.save_steps 11 --training.save_hf_weights false
            --training.per_device_train_batch_size 1 --training.max_steps 15 --training.eval_steps 20
            --training.output_dir {tmp_path}"""
    common = f"{option('stage')} {stage} {option('eval_fixed_samples')} {option('spike_norm_factor')} 1000"
    guarded = f"{flags}/a {common} {option('on_spike')} rollback {option('spike_patience')} 2"
    (log,) = run_on_ranks(1, _with_spikes, train, guarded)
    assert f"samples 11 to 13, from {corpus} (documents 11, 12, 13)" in log
    (listed,) = run_on_ranks(1, train, f"{flags}/b {common} {option('iterations_to_skip')} 12 13 14")
    assert "on validation set" in log and log.splitlines()[-1] == listed.splitlines()[-1]
