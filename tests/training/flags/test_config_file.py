"""A YAML file and its flags give the clean file's settings, or a message that names the cause."""

import pytest

from megatron_npu.errors import ConfigError
from megatron_npu.tools import cli
from megatron_npu.training.flags.config_file import read_settings

CLEAN = """model:
  model_name_or_path: folder
data:
  dataset: a.jsonl
  split: 100,0,0
training:
  output_dir: out
  lr: 0.00002
  max_steps: 10
  disable_shuffling: true
"""


@pytest.fixture
def read(tmp_path):
    def read(content, *flags):
        (tmp_path / "run.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_settings([str(tmp_path / "run.yaml"), *flags])

    return read


@pytest.mark.parametrize(
    "variant",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.00002", "2e-05"),
        CLEAN.replace("0.00002", '"2E-5"'),
        CLEAN.replace("steps: 10", "steps: 010"),
        CLEAN.replace("steps: 10", "steps: 1e1"),
        CLEAN.replace("true", "1"),
        CLEAN.replace("a.jsonl", "[a.jsonl]"),
        CLEAN.replace("  max_steps: 10", "  <<: {max_steps: 10, lr: 1}"),
        f"---\n{CLEAN}  seed: null\n  save_steps:\nparallel:\n",
    ],
)
def test_other_spellings_of_one_file(read, variant):
    assert read(variant) == read(CLEAN)
    assert (read(variant).training.lr, read(variant).training.max_steps) == (2e-5, 10)


def test_flags_win(read):
    flags = "--training.lr=3e-4 --training.max_steps -1 --parallel.recompute --training.disable_shuffling false"
    flags += " --parallel.fsdp_modules model.layers.{*} lm_head --model.quant_recipe_name mxfp8 --data.split null"
    settings = read(CLEAN.replace("100,0", "9,1"), *flags.split(), "--data.dataset", '{"file_name": "b.parquet"}')
    assert (settings.training.lr, settings.training.max_steps, settings.data.split) == (3e-4, -1, "100,0,0")
    assert settings.parallel.recompute and not settings.training.disable_shuffling
    assert settings.parallel.fsdp_modules == ["model.layers.{*}", "lm_head"]
    assert (settings.data.dataset, settings.model.quant_recipe) == ({"file_name": "b.parquet"}, "mxfp8")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("- a", "should have the sections"),
        (CLEAN.replace("  lr", "\tlr"), "line 8.*no tab"),
        (CLEAN + "  lr: 1", "line 11: 'lr' is given twice, first on line 8"),
        (CLEAN + "data:\n  packing: true", "'data' is given twice"),
        (CLEAN + "  warmup_ration: 1", "training.warmup_ration; the nearest valid one is training.warmup_ratio"),
        (CLEAN + "  tp_size: 2", "the nearest valid one is parallel.tp_size"),
        (CLEAN + "paralel:\n  ep_size: 2", "paralel.ep_size; the nearest valid one is parallel.ep_size"),
        (CLEAN + "parallel: 2", "the section parallel is '2'"),
        (CLEAN + "  seed: 1.5\n  save_hf_weights: maybe", r"(?s)seed is '1.5'; give a whole number.*true or false"),
        (CLEAN + "  min_lr: nan", "training.min_lr is 'nan'; give a number"),
        (CLEAN + "  optimizer: muon", "training.optimizer is 'muon'; use one of adamw"),
        (CLEAN + "  logging_steps: 0", "training.logging_steps is 0; use 1 or more"),
        (CLEAN + "  seed: !!python/tuple [1]", "line 11: could not determine a constructor"),
        (CLEAN.replace("  output_dir: out\n", ""), "training.output_dir is not set"),
        (CLEAN.replace("out\n", "é\n").encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_mistakes_are_named(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_only_a_least_rate_that_was_given_can_be_too_high(read):
    assert [read(CLEAN, "--training.lr", rate).training.min_lr for rate in ("5e-7", "1")] == [5e-7, 1e-6]
    with pytest.raises(ConfigError, match=r"min_lr 0\.1 is above"):
        read(CLEAN + "  min_lr: 0.1")


def test_keys_that_do_nothing_are_listed(read):
    assert read(CLEAN).without_effect() == []
    (note,) = read(CLEAN, "--optimization.moe_grouped_gemm").without_effect()
    assert note.startswith("optimization.moe_grouped_gemm: ")


def test_help_lists_the_keys(capsys):
    cli.main(["fsdp2", "--help"])
    assert "gradient_accumulation_steps" in capsys.readouterr().out
