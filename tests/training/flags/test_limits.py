"""A size far beyond any real run is refused by name before anything is built, and no real size is."""

import json
import math
import sys

import pytest

from megatron_npu import limits
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.training.arguments import parse_args, validate_args
from megatron_npu.training.flags.config_file import read_settings
from megatron_npu.training.hugging_face.config import ModelConfig
from tests.core.datasets.corpora import build, random_documents, write_corpus
from tests.training.commands import DENSE, MOE, ROOT, launch

PRETRAIN = [sys.executable, "pretrain_gpt.py"]
KEYS = ["--model.model_name_or_path", "m", "--data.dataset", "d", "--training.output_dir", "o"]


def check(flags, world_size=1):
    validate_args(parse_args(argv=f"{MOE} {flags}".split()), world_size)


@pytest.mark.parametrize(
    "name",
    [
        *("num-layers", "num-experts", "hidden-size", "ffn-hidden-size", "moe-ffn-hidden-size", "kv-channels"),
        *("num-attention-heads", "seq-length", "max-position-embeddings", "vocab-size", "micro-batch-size"),
        *("global-batch-size", "train-iters", "eval-iters", "mtp-num-layers", "pipeline-model-parallel-size"),
    ],
)
def test_a_flag_past_its_limit_is_named(name):
    with pytest.raises(ConfigError, match=rf"--{name} is {10**12}, past the limit of"):
        check(f"--{name} {10**12}")


@pytest.mark.parametrize(
    ("flags", "what"),
    [
        ("--num-layers 4096 --num-experts 65536", "experts in all layers"),
        (f"--micro-batch-size 8 --seq-length {2**26}", "tokens in a micro-batch"),
        (f"--train-iters {10**9} --global-batch-size 2048", "samples in a run"),
        (f"--global-batch-size {2**24}", "micro-batches in a step"),
        (f"--seed {2**64}", "64 bits"),
    ],
)
def test_sizes_that_are_too_large_only_together(flags, what):
    with pytest.raises(ConfigError, match=f"past the limit of .*{what}"):
        check(flags)


def test_the_largest_real_launches_are_well_inside():
    model = "--num-layers 128 --hidden-size 16384 --num-attention-heads 128 --num-experts 1024 --vocab-size 262144"
    run = f"--seq-length {2**20} --global-batch-size 32768 --train-iters {10**7} --eval-interval {10**15}"
    check(f"{model} {run}", world_size=16384)


def test_infinity_is_accepted_only_where_it_means_never():
    check("--clip-grad inf --exit-duration-in-mins inf")
    for flag in ("--lr", "--weight-decay", "--rotary-base", "--moe-aux-loss-coeff"):
        with pytest.raises(ConfigError, match=f"{flag} is inf; give a finite number"):
            check(f"{flag} inf")
    with pytest.raises(ConfigError, match="invalid rope_theta inf"):
        ModelConfig({"model_type": "llama", "rope_theta": math.inf}, "config.json")


def test_a_model_within_the_limits_that_memory_cannot_hold():
    """Its embedding has 16 TiB."""
    flags = f"{DENSE} --train-iters 1 --vocab-size 16000000 --hidden-size 262144 --kv-channels 8"
    status, output = launch(["sh", "-c", f'ulimit -v {2**30} && exec "$@"', "", *PRETRAIN, *flags.split()])
    assert status == 2 and "memory cannot hold another" in output and "Traceback" not in output, output


def test_an_order_of_samples_that_memory_cannot_hold(tmp_path):
    with pytest.raises(DataError, match=r"the order of .* samples takes .* GiB"):
        build([write_corpus(tmp_path / "a", random_documents(1, 6))], [2**40, 0, 0])


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (json.dumps({"num_hidden_layers": 10**9}), "num_hidden_layers is 1000000000, past the limit"),
        (json.dumps({"text_config": {"n_routed_experts": 10**9}}), "n_routed_experts is 1000000000, past the limit"),
        (json.dumps({"state_size": 10**12}), "state_size is .* past the limit"),
        (json.dumps({"num_hidden_layers": 4096, "num_experts": 4096}), "experts in all layers"),
        ('{"a": ' * 40 + "1" + "}" * 40, "nesting is past the limit"),
        ("[" * 100_000, "nesting is past the limit"),
        (" " * (limits.MOST_CONFIG_BYTES + 1), "is past the limit of 16,777,216 bytes"),
    ],
    ids=range(7),
)
def test_a_config_past_a_limit(tmp_path, text, problem):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=rf"config\.json.*{problem}"):
        ModelConfig.of_folder(tmp_path)


def doubling(levels):
    return "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(levels))


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (doubling(30), "past the limit of 50,000 values"),
        ("a0: &a0 {x: y}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(30)), "50,000"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(40)), "past the limit of 32 levels"),
        ("a: " + "[" * 2000, "past the limit of 32 levels"),
        ("a: &a [*a]", "stands inside what it names"),
        ("#" * (limits.MOST_YAML_BYTES + 1), "past the limit of 1,048,576 bytes"),
        ("data: {cutoff_len: 1000000000000}", r"data\.cutoff_len is 1000000000000, past the limit"),
        ("training: {max_steps: 1000000000, gradient_accumulation_steps: 4096}", "samples in a run"),
    ],
    ids=range(8),
)
def test_yaml_past_a_limit(tmp_path, text, problem):
    (path := tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ConfigError, match=problem):
        read_settings([str(path), *KEYS])


def test_the_docs_state_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text().lower()
    every = {*limits.LIMITS, *(value for value in vars(limits).values() if isinstance(value, limits.Limit))}
    rows = [f"| {limit.what.lower().removeprefix('for ')} | {limit.most:,} |" for limit in every]
    assert [row for row in rows if row not in page] == []
