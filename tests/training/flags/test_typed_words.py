"""Flags and paths as people type them mean what they meant, or are named."""

import csv
import os
from pathlib import Path

import pytest

from megatron_npu.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron_npu.errors import ConfigError
from megatron_npu.options import flags_of, options_of
from megatron_npu.tools import cli, convert, generate, preprocess
from megatron_npu.training.arguments import FOREIGN_FLAGS, OPTION_GROUPS, build_parser, inert_flags, parse_args
from megatron_npu.training.flags.config_file import read_settings
from tests.training.commands import ROOT, launch

KEYS = ["--model.model_name_or_path", "m", "--data.dataset", "d", "--training.output_dir", "o"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ada")


def test_carriage_returns_are_dropped(capsys):
    typed = ["\r", "--bf16\r", "--normalization", "RMSNorm\r", "--save", "runs\r/first\r", "--lr=0.5\r"]
    clean = ["--bf16", "--normalization", "RMSNorm", "--save", "runs/first", "--lr=0.5"]
    assert parse_args(argv=typed) == parse_args(argv=clean)
    assert read_settings([f"{word}\r" for word in KEYS]) == read_settings(KEYS)
    cli.main(["--version\r"])
    assert capsys.readouterr().out[0].isdigit()


@pytest.mark.parametrize("read", [lambda words: parse_args(argv=words), read_settings])
def test_a_command_that_a_carriage_return_has_cut_short_is_refused(read):
    with pytest.raises(ConfigError, match=r"carriage return.*dos2unix"):
        read(["--bf16", "\r"])


@pytest.mark.parametrize("name", ["run\r", "~/run"])
def test_a_run_whose_folder_really_has_such_a_name_still_finds_it(name):
    os.makedirs(name)
    assert parse_args(argv=[f"--save={name}"]).save == name
    assert read_settings([*KEYS, "--data.dataset", name]).data.dataset == [name]


def test_every_path_flag_expands_a_tilde_and_nothing_else():
    groups = (*OPTION_GROUPS, *preprocess.OPTION_GROUPS, convert.ConvertFlags, generate.GenerateFlags)
    fields = {field.name: (field, spec) for group in groups for field, spec in options_of(group) if not spec.inert}
    looks_like_path = [name for name in fields if name.endswith(("_path", "_dir", "_file", "_prefix"))]
    assert [name for name in looks_like_path if not fields[name][1].path] == []
    for field, spec in (pair for group in OPTION_GROUPS for pair in options_of(group)):
        if spec.path and not spec.inert:
            value = getattr(build_parser().parse_flags([f"{flags_of(field)[0]}=~/$HOME a"]), field.name)
            assert value in ("/home/ada/$HOME a", ["/home/ada/$HOME a"])


def test_paths_in_a_yaml_file_have_the_shell_s_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("SCRATCH", "/fast")
    (tmp_path / "run.yaml").write_text(
        "model: {model_name_or_path: ~/m}\ndata: {dataset: {file_name: [~/a, $SCRATCH/b]}}\n"
        "training:\n  output_dir: ${SCRATCH}/out\n"
    )
    settings = read_settings(["~/run.yaml"])
    assert settings.model.model_name_or_path == f"{tmp_path}/m"
    assert settings.data.dataset == {"file_name": [f"{tmp_path}/a", "/fast/b"]}
    assert settings.training.output_dir == "/fast/out"
    assert read_settings(["run.yaml", "--training.output_dir", "$SCRATCH"]).training.output_dir == "$SCRATCH"
    monkeypatch.delenv("SCRATCH")
    with pytest.raises(ConfigError, match=r"training\.output_dir: .*SCRATCH}, which is not set"):
        read_settings(["run.yaml"])


def test_an_empty_path_or_a_url_is_never_a_local_folder():
    args = parse_args(argv=["--save", "", "--data-cache-path", ""])
    assert (args.save, args.data_cache_path) == (None, None) and "--save is empty" in args.parse_notices[0]
    with pytest.raises(ConfigError, match="--input: the path is empty"):
        preprocess.main(["--input", "", "--output-prefix", "a"])
    with pytest.raises(ConfigError, match=r"--save: 'obs://bucket/run' is a URL"):
        parse_args(argv=["--save", "obs://bucket/run"])


def test_the_examples_clean_their_variables(tmp_path):
    (python := tmp_path / "python").write_text('#!/bin/sh\n[ "$1" = -c ] || printf "%s|" "$@"\n')
    python.chmod(0o755)
    variables = {"PYTHON": f"{python}\r", "DATA_PATH": "a\r", "TOKENIZER_MODEL": "~/t\r", "OUTPUT_DIR": "~/out\r"}
    output = launch(["bash", str(ROOT / "examples" / "pretrain_mixtral_8x7b.sh")], NNODES="2\r", **variables)[1]
    for words in ("--nnodes|2|", "--data-path|a|", "model|/home/ada/t|", "--save|/home/ada/out/checkpoints|"):
        assert words in output


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--num_layers", "--num-layers"),
        ("--Seq-Length", "--seq-length"),
        ("--seq-lenght", "--seq-length"),
        ("--use-distibuted-optimiser", "--use-distributed-optimizer"),
        ("--size-hidden", "--hidden-size"),
        ("--use-comet", None),
        ("--moe-router-temperature", None),
        ("--log-losses-to-tensorboard", None),
        ("--tp", None),
    ],
)
def test_only_a_slip_gets_a_suggestion(typed, meant):
    fix = f"did you mean {meant}?" if meant else "remove it, or see --help"
    assert build_parser().describe_unknown(typed) == f"unknown flag {typed}; {fix}"


@pytest.mark.parametrize(
    "read", [lambda words: parse_args(argv=words), lambda words: read_settings(["a.yaml", *words])]
)
def test_a_dash_from_a_word_processor_is_named(read):
    Path("a.yaml").write_text("training:")
    with pytest.raises(ConfigError, match="two plain hyphens"):
        read(["\N{EN DASH}lr", "0.1"])


def test_a_share_of_the_split_may_have_an_exponent():
    assert parse_and_normalize_split("3e3,1000") == parse_and_normalize_split("0.75,25E-2") == [0.75, 0.25, 0]


def test_a_refused_flag_is_never_suggested():
    parser, refused = build_parser(), [name for name, flag in FOREIGN_FLAGS.flags.items() if flag.is_refused]
    suggested = {parser.describe_unknown(f"{name}s").split()[-1].rstrip("?") for name in refused[::4]}
    assert suggested.isdisjoint(refused)


def test_flags_of_other_programs_are_named_for_what_they_are():
    assert inert_flags(parse_args(argv=["--use-swanlab"])) == ["--use-swanlab"]
    args = parse_args(argv=["--lora-modules-to-save", "linear_qkv", "linear_proj", "--te-rng-tracker"])
    assert [text.split(";")[0] for text in FOREIGN_FLAGS.refusals(args)] == [
        "--lora-modules-to-save is not supported",
        "--te-rng-tracker is not supported",
    ]
    for key in ("--use-swanlab", "--training.report_to"):
        with pytest.raises(ConfigError, match="remove it, or see --help"):
            read_settings([*KEYS, key])


def test_every_flag_of_the_post_training_scripts_is_known(reference_dir):
    with (reference_dir.parent / "posttrain-flags.tsv").open() as file:
        flags = [row["flag"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
    parser = build_parser()
    assert len(flags) > 60 and [flag for flag in flags if not parser.knows(flag)] == []
