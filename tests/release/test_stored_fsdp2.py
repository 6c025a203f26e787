"""A checkpoint that the first release of `fsdp2` stored, with no config or tokenizer, resumes and converts.

`fsdp2_format_1` was written by that release and is never written again: a model, its records, the checkpoint of step 2,
and the log of the same run without a break.
"""

import shutil
from pathlib import Path

import pytest
import torch

from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from tests.training.commands import figures
from tests.training.engines.fsdp2.commands import fsdp2_on, write_model
from tests.training.hugging_face.models import convert, refusal, reopened, tensors_in

pytest.importorskip("transformers")
FLAGS = "--training.warmup_ratio 0.03 --training.adam_epsilon 1e-5 --training.lr 1e-2"


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(Path(__file__).parent / "fsdp2_format_1", tmp_path / "stored")


def test_it_goes_on_as_it_would_have_and_then_converts_alone(stored):
    log = fsdp2_on(1, stored / "model", stored / "records.jsonl", stored / "out", FLAGS)
    assert figures(log) == pytest.approx(figures((stored / "unbroken.log").read_text(), after=2), rel=1e-5)
    shutil.rmtree(stored / "model")
    reopened(convert(stored / "out", stored / "converted", "hf"))


def test_it_converts_given_its_model(stored):
    words = "convert", "--load-dir", stored / "out", "--save-dir", stored / "converted", "--to", "hf"
    assert "Add --hf-cfg-dir" in refusal(*words)
    assert "is not of the model in" in refusal(*words, "--hf-cfg-dir", write_model(stored / "other", "qwen3_moe"))
    converted = convert(stored / "out", stored / "converted", "hf", "--hf-cfg-dir", stored / "model")
    assert (converted / "tokenizer.json").read_bytes() == (stored / "model/tokenizer.json").read_bytes()
    fsdp2_on(1, stored / "model", stored / "records.jsonl", stored / "out", f"{FLAGS} --training.max_steps 2")
    torch.testing.assert_close(tensors_in(converted), tensors_in(stored / "out/huggingface"), rtol=0, atol=0)
    assert not torch.equal(*(reopened(each).lm_head.weight for each in (converted, stored / "model")))


def test_the_digest_by_which_checkpoints_know_their_first_weights_stays(stored):
    assert WeightFiles(stored / "model").digest() == "52e93e75d1878f078e9ca0cb105169e43df6f2d72533d823c8825ada5f30e77c"
