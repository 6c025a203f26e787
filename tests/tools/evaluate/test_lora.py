"""Checkpoints of LoRA score as their merged export does."""

import pytest

from tests.tools.evaluate.commands import PP, TP, loss_on
from tests.tools.evaluate.test_loss import alike
from tests.training.commands import pretrain_on
from tests.training.engines.fsdp2.commands import fsdp2_on, write_model, write_records
from tests.training.hugging_face.models import convert, random_model
from tests.training.lora.runs import LORA, RUN


@pytest.mark.parametrize("saving", ["--lora-ckpt-filter", pytest.param("", marks=pytest.mark.slow)])
def test_adapters_count_wherever_they_are_stored(saving, tmp_path):
    random_model("qwen3_moe").save_pretrained(base := tmp_path / "base")
    pretrain_on(1, f"{RUN} {LORA} {saving} --load {base} --save {tmp_path}/run")
    data = "--mock-data --seq-length 16 --limit 4"
    merged = alike(loss_on(1, f"--load {convert(tmp_path / 'run', tmp_path / 'hf', 'hf')} {data}"))
    assert loss_on(2, f"--load {tmp_path}/run {data} {TP}") == merged != loss_on(1, f"--load {base} {data}")
    assert loss_on(1, f"--load {tmp_path}/run {data} {LORA}") == merged
    adapters = convert(tmp_path / "run", tmp_path / "peft", "peft")
    assert loss_on(2, f"--load {base} --lora-load {adapters} {data} {PP}") == merged
    assert loss_on(1, f"--load {tmp_path}/run --lora-base {base.rename(tmp_path / 'moved')} {data}") == merged


@pytest.mark.parametrize("is_filtered", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_the_adapters_of_fsdp2_count_too(is_filtered, tmp_path):
    base, _ = write_model(tmp_path / "base", "qwen3_moe"), write_records(tmp_path / "data.jsonl")
    keys = f"--model.lora_target_modules all-linear --model.lora_r 2 --model.lora_ckpt_filter {is_filtered}"
    fsdp2_on(1, base, tmp_path / "data.jsonl", tmp_path / "run", keys)
    data = "--mock-data --seq-length 16 --limit 4"
    merged = alike(loss_on(1, f"--load {tmp_path}/run/huggingface {data}"))
    assert loss_on(1, f"--load {tmp_path}/run {data}") == merged != loss_on(1, f"--load {base} {data}")
    assert loss_on(1, f"--load {tmp_path}/run --lora-base {base.rename(tmp_path / 'moved')} {data}") == merged
