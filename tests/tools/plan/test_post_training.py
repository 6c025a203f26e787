"""`plan` and `verify` on launches of SFT, LoRA and DPO."""

import csv

import pytest

from megatron_npu.core.parameters.adapter import Adapter, LowRank
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.shrink import shrink
from megatron_npu.training import gpt
from megatron_npu.training.arguments import FOREIGN_FLAGS, build_parser
from tests.tools.plan.launches import DEEPSEEK_V3, QWEN3_30B, command, plan, recorded_launch

GPT = "--num-layers 24 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --micro-batch-size 1"
LORA = "--lora-target-modules linear_qkv linear_fc2"
LAUNCHES = "posttrain-launches.jsonl"
slow = pytest.mark.slow


def test_a_pair_costs_two_rows_and_no_second_model(capsys):
    flags = f"{QWEN3_30B} --pipeline-model-parallel-size 1"
    pairs = plan(capsys, f"{flags} --stage dpo --ref-model /no/reference")
    rows = plan(capsys, f"{flags} --stage sft --micro-batch-size 2")
    assert pairs["peak_bytes_per_rank"] == rows["peak_bytes_per_rank"]
    assert any("no second model" in text for text in pairs["assumptions"])


@pytest.mark.parametrize("index", range(10))
@pytest.mark.long
def test_plan_accepts_the_recorded_launches(capsys, index):
    assert plan(capsys, recorded_launch(index, LAUNCHES)[0])["peak_bytes_per_rank"] > 2**30


def test_each_recorded_flag_works_unless_it_is_of_a_method_or_a_model_that_we_lack(reference_dir):
    parser = build_parser()
    with open(reference_dir.parent / "posttrain-flags.tsv", encoding="utf-8") as file:
        for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE):
            foreign = FOREIGN_FLAGS.flags.get(row["flag"])
            assert parser.knows(row["flag"]), row
            if not row["meaning"].startswith(("Leave out", "Architecture")):
                assert not (foreign and foreign.is_refused and not foreign.harmless_values), row


@pytest.mark.parametrize(
    "flags",
    [
        "--stage sft --neat-pack --world-size 1 --expert-model-parallel-size 1",
        pytest.param(f"--stage dpo --dpo-loss-type ipo --pref-ftx 0.1 --no-pad-to-seq-lengths {LORA}", marks=slow),
        pytest.param("--stage dpo --dpo-loss-type hinge --context-parallel-size 2", marks=slow),
        pytest.param("--reset-attention-mask --eod-mask-loss", marks=slow),
    ],
)
@pytest.mark.long
def test_uneven_targets_pass_under_a_loss_per_token(capsys, flags):
    layout = "--world-size 32 --tensor-model-parallel-size 1 --pipeline-model-parallel-size 1"
    status, output, errors = command(capsys, f"verify {DEEPSEEK_V3} {layout} --calculate-per-token-loss {flags}")
    assert status == 0 and "slopes:" in output, output + errors


def _with_gradient_times(factor, values):
    return factor * values - (factor - 1) * values.detach()


def test_a_wrong_gradient_of_a_is_named_although_b_starts_at_zero(capsys, monkeypatch):
    wrong = property(lambda self: LowRank(_with_gradient_times(2, self.a), self.b, self.scale))
    monkeypatch.setattr(Adapter, "factors", wrong)  # the forked ranks inherit it
    flags = f"{GPT} --world-size 1 --stage sft {LORA} --no-gradient-accumulation-fusion"
    status, output, _ = command(capsys, f"verify {flags}")
    assert status == 1 and ".lora.a differs: on one rank its gradient promises 2 times" in output


def test_a_wrong_gradient_of_dpo_is_named(capsys, monkeypatch):
    right = gpt.log_probs_of
    monkeypatch.setattr(gpt, "log_probs_of", lambda losses: _with_gradient_times(1.1, right(losses)))
    status, output, _ = command(capsys, f"verify {GPT} --world-size 1 --stage dpo")
    assert status == 1 and "its gradient promises 1.1 times" in output


def test_a_target_in_one_layer_stands_for_all_layers_of_the_toy():
    launch, _ = Launch(tuple(f"{GPT} --lora-target-modules decoder.layers.20.mlp.linear_fc1".split()), 1).completed()
    assert shrink(launch, launch.checked()).serial.checked().lora_target_modules == ["mlp.linear_fc1"]


@slow
@pytest.mark.parametrize("index", range(10))
def test_verify_passes_the_recorded_launches(capsys, index):
    status, output, errors = command(capsys, f"verify {recorded_launch(index, LAUNCHES)[0]}")
    assert status == 0, output + errors
