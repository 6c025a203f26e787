"""`evaluate --tasks`, against the harness's own model of transformers."""

import json
import os
import random
import shutil
import sys
from unittest import mock

import pytest
import yaml
from safetensors.torch import load_file, save_file

from megatron_npu.errors import UserError
from tests.tools.evaluate.commands import CP, EP, PP, TP, output_on, results_on
from tests.training.commands import DENSE, pretrain_on
from tests.training.engines.fsdp2.commands import TEMPLATE, WORDS, write_model
from tests.training.hugging_face.models import convert, refusal

pytest.importorskip("lm_eval")
NAMES = ["choice", "cloze", "rolling", "writing"]
CHAT = {"num_fewshot": 1, "apply_chat_template": True, "system_instruction": "w7 w8", "limit": 5}
CHAT_FLAGS = "--num-fewshot 1 --apply-chat-template --system-instruction 'w7 w8' --limit 5"
# Accuracy would hide a small error, so these metrics are functions of every number and every word that the model gives.
METRICS = """
import zlib
def likelihoods(doc, results):
    return {"total": sum(p * (1 + n) for n, (p, _) in enumerate(results)), "greedy": sum(g for _, g in results)}
def text(doc, results):
    return {"digest": zlib.crc32((doc["q"] + results[0]).encode()) % 1000, "words": len(results[0].split())}
"""


@pytest.fixture(autouse=True)
def _offline():
    with (
        mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False),
        mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"),
    ):
        yield


def write_task(folder, name, kind, metrics, **more):
    files = {"data_files": {"test": str(folder / "docs.jsonl")}, "cache_dir": str(folder / "cache")}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "output_type": kind}
    task |= {"doc_to_text": "{{q}}", "doc_to_target": "{{choices[0]}}", "metric_list": metrics, **more}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task).replace("FUNCTION", "!function"))


def means(*names):
    return [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """Some prompts and texts are longer than the model's 64 positions."""
    folder, draw = tmp_path_factory.mktemp("tasks"), random.Random(0)

    def words(count):
        return " ".join(draw.choices(WORDS, k=count))

    docs = [{"q": words(n), "choices": [words(3), *WORDS[:20]], "label": n % 3} for n in (3, 9, 70, 1, 150, 12, 9)]
    (folder / "docs.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in docs))
    (folder / "metrics.py").write_text(METRICS)
    choices = {"doc_to_choice": "choices", "doc_to_target": "label"}
    write_task(folder, "choice", "multiple_choice", means("acc", "acc_norm"), **choices)
    own = {"process_results": "FUNCTION metrics.likelihoods"}
    write_task(folder, "cloze", "multiple_choice", means("total", "greedy"), **choices, **own)
    write_task(
        folder, "rolling", "loglikelihood_rolling", [{"metric": "bits_per_byte"}], doc_to_target="q", num_fewshot=0
    )
    own = {"process_results": "FUNCTION metrics.text", "generation_kwargs": {"until": ["w1", "w2"], "max_gen_toks": 6}}
    write_task(folder, "writing", "generate_until", means("digest", "words"), **own)
    for name, rule in {"drawing": {"do_sample": True, "temperature": 1.0}, "beams": {"num_beams": 2}}.items():
        rules = {"generation_kwargs": {"until": [], "max_gen_toks": 3, **rule}, "repeats": 2}
        write_task(folder, name, "generate_until", means("digest", "words"), **own | rules)
    write_task(folder, "broken", "loglikelihood", means("acc"), process_results="FUNCTION metrics.text")
    write_task(folder, "absent", "loglikelihood", means("acc"), test_split="other")
    return folder


def figures(results):
    found = {(task, key): x for task, each in results["results"].items() for key, x in each.items() if "," in key}
    return {key: value for key, value in found.items() if value != "N/A"}


def figures_of_harness(folder, tasks, **options):
    from lm_eval import evaluator
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model, manager = HFLM(str(folder), device="cpu"), TaskManager(include_path=tasks, include_defaults=False)
    with mock.patch.object(evaluator, "add_env_info"), mock.patch.dict(os.environ, LOCAL_RANK="0"):  # it runs pip
        found = figures(evaluator.simple_evaluate(model, tasks=NAMES, task_manager=manager, **options))
    assert found["writing", "words,none"] > 0
    return pytest.approx(found, rel=1e-5)


@pytest.fixture(scope="module")
def moe(tasks, tmp_path_factory):
    """A folder, and the flags that score a checkpoint of it."""
    root = tmp_path_factory.mktemp("moe")
    folder = write_model(root / "hf", "qwen3_moe", eos_token_id=0)
    (folder / "chat_template.jinja").write_text(TEMPLATE + "{{ ' ' }}")  # an answer then starts a word of its own
    ours = convert(folder, root / "ours", "megatron")
    return folder, f"--load {ours} --include-path {tasks} --tasks {','.join(NAMES)} --micro-batch-size 3"


def test_all_three_kinds_of_request_score_as_under_the_harness_on_any_layout(moe, tasks):
    expected = figures_of_harness(moe[0], tasks)
    *table, last = output_on(1, f"{moe[1]} --json").splitlines()
    assert figures(json.loads(last)) == expected and any("|rolling" in line for line in table)
    for layout in (TP, PP, EP):
        assert figures(results_on(2, f"{moe[1]} {layout}")) == expected, layout


@pytest.mark.slow
@pytest.mark.parametrize("layout", [f"{TP} {PP}", f"{EP} {PP}", f"{TP} {EP}", f"{CP} {EP} --moe-grouped-gemm"])
def test_four_ranks(layout, moe, tasks):
    assert figures(results_on(4, f"{moe[1]} {layout}")) == figures_of_harness(moe[0], tasks)


def test_examples_a_limit_and_the_chat_template(moe, tasks):
    assert figures(results_on(1, f"{moe[1]} {CHAT_FLAGS}")) == figures_of_harness(moe[0], tasks, **CHAT)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("gpt2", "--fsdp-size 2"),
        *(
            pytest.param(*x, marks=pytest.mark.slow)
            for x in [("dots1", TP), ("dots1", EP), ("gpt_oss", EP), ("lfm2", ""), ("llama", PP)]
        ),
    ],
)
def test_other_architectures(family, layout, tasks, tmp_path):
    folder = write_model(tmp_path, family, eos_token_id=0)
    found = results_on(2, f"--load {folder} --include-path {tasks} --tasks {' '.join(NAMES)} {layout}")
    assert figures(found) == figures_of_harness(folder, tasks)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
def test_a_run_on_ids_with_learned_positions_and_biases(precision, tmp_path):
    docs = [{"q": " ".join(map(str, range(count))), "choices": ["7 8", "9"], "label": 0} for count in (2, 30, 5)]
    (tmp_path / "docs.jsonl").write_text("".join(json.dumps(doc) + "\n" for doc in docs))
    (tmp_path / "metrics.py").write_text(METRICS)
    own = {"process_results": "FUNCTION metrics.likelihoods", "doc_to_choice": "choices", "doc_to_target": "label"}
    write_task(tmp_path, "cloze", "multiple_choice", means("total"), **own)
    own = {"process_results": "FUNCTION metrics.text", "generation_kwargs": {"until": [], "max_gen_toks": 6}}
    write_task(tmp_path, "writing", "generate_until", means("digest"), **own)
    pretrain_on(1, f"{DENSE} --train-iters 1 --init-method-std 0.3 --save {tmp_path}/run")
    flags = f"--load {tmp_path}/run --include-path {tmp_path} --tasks cloze writing"
    alone, found = figures(results_on(1, flags)), figures(results_on(2, f"{flags} {PP} {precision}"))
    assert found["cloze", "total,none"] == pytest.approx(alone["cloze", "total,none"], rel=2e-2)
    assert (found == pytest.approx(alone, rel=1e-5)) == (precision == "--fp32")


def test_draws_follow_the_seed_and_not_the_layout(moe):
    flags = f"{moe[1]} --tasks drawing --limit 2"
    assert figures(results_on(1, flags)) == figures(results_on(2, flags)) != figures(results_on(1, f"{flags} --seed 1"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--tasks broken", "cannot run the tasks"),
        ("--tasks absent", "cannot load the tasks"),
        ("--tasks beams", "num_beams"),
        ("--tasks writing --seq-length 6", "max_gen_toks"),
        ("--tasks choice --seq-length 2", "has 3 tokens"),
        ("--include-path nowhere", "is no folder"),
        ("--apply-chat-template --tokenizer-type NullTokenizer --vocab-size 60", "needs a chat template"),
        pytest.param("--tasks choise", "did you mean choice", marks=pytest.mark.slow),
    ],
)
def test_an_error_fails_every_rank(flags, named, moe):
    with pytest.raises(UserError, match=named):
        output_on(2, f"{moe[1]} {flags}")


def test_weights_that_are_not_finite_give_no_score(moe, tmp_path):
    folder = shutil.copytree(moe[0], tmp_path / "hf")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] / 0}, folder / "model.safetensors")
    for flags in (f"{moe[1]} --tasks choice", f"{moe[1]} --tasks writing", "--mock-data --limit 1"):
        assert "use an earlier checkpoint" in refusal("evaluate", *flags.split(), "--load", folder)


def test_a_missing_extra_is_named(moe):
    with mock.patch.dict(sys.modules, {"lm_eval.tasks": None}):
        assert "megatron-npu[eval]" in refusal("evaluate", *moe[1].split())
