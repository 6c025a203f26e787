"""Our checkpoints of a Hugging Face model stand in for its folder."""

import shutil

import pytest

from megatron_npu.training.arguments import parse_args
from megatron_npu.training.flags.model import architecture_of
from megatron_npu.training.hugging_face import read_assets
from tests.training.commands import figures, pretrain_on, refusal_on
from tests.training.data import vocabularies
from tests.training.hugging_face.models import CASES, convert

STEPS = "--seq-length 16 --micro-batch-size 2 --train-iters 2 --lr 1e-2 --log-interval 1 --eval-iters 0 --mock-data"
RUN = f"{STEPS} --tokenizer-type NullTokenizer --vocab-size 60"


@pytest.mark.parametrize("case", CASES)
def test_a_conversion_trains_as_its_folder_does(case, saved, tmp_path):
    ours = convert(saved(case), tmp_path / "ours", "megatron")
    assert figures(pretrain_on(1, f"{RUN} --load {ours}")) == figures(pretrain_on(1, f"{RUN} --load {saved(case)}"))


def test_typed_flags_stay_and_are_checked(saved, tmp_path):
    flags = f"{RUN} --load {convert(saved('qwen2'), tmp_path / 'ours', 'megatron')}"
    assert "--padded-vocab-size is 128, but was 61" in refusal_on(1, f"{flags} --padded-vocab-size 128")
    assert "is 0.1, but was 1e-06" in refusal_on(1, f"{flags} --norm-epsilon 0.1")


@pytest.mark.parametrize("case", ["llama3", "mixtral", "qwen3_moe_mixed"])
def test_the_same_command_resumes_once_the_folder_has_gone(case, saved, tmp_path):
    folder = shutil.copytree(saved(case), tmp_path / "model")
    flags = f"{RUN} --load {folder} --noop-layers 1"
    unbroken, architecture = pretrain_on(1, flags), architecture_of(parse_args(argv=flags.split()))
    pretrain_on(1, flags := f"{flags} --save {tmp_path}/run --exit-interval 1")
    shutil.rmtree(folder)
    assert figures(pretrain_on(1, flags)) == figures(unbroken, after=1)
    assert architecture_of(parse_args(argv=["--load", f"{tmp_path}/run"])) == architecture


def test_the_tokenizer_outlives_the_folder(saved, tmp_path):
    vocabularies.hugging_face(tmp_path)
    folder = shutil.copytree(tmp_path / "hf", tmp_path / "model")
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.from_pretrained(saved("llama3"), vocab_size=1024)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    flags, files = f"{STEPS} --load {folder}", read_assets(folder)
    unbroken = pretrain_on(2, flags)
    pretrain_on(2, flags := f"{flags} --save {tmp_path}/run --exit-interval 1")
    shutil.rmtree(folder)
    assert figures(pretrain_on(2, flags)) == figures(unbroken, after=1)
    assert read_assets(convert(tmp_path / "run", tmp_path / "out", "hf")) == files
