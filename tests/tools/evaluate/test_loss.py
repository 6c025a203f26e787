"""The loss of checkpoints and folders: against training's own validation, across layouts, and against transformers."""

import json
import math
import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from megatron_npu.core import dist_checkpointing
from megatron_npu.errors import UserError
from megatron_npu.tools.evaluate import loss
from tests.core.datasets.corpora import write_corpus
from tests.tools.evaluate.commands import CP, EP, PP, TP, loss_on, output_on, results_on
from tests.training.checkpointing.test_upstream import MODEL, write_rank_files
from tests.training.commands import BASE, MOE, pretrain_on
from tests.training.engines.fsdp2.commands import fsdp2_on, write_model, write_records
from tests.training.hugging_face.models import CASES, convert, random_model, refusal, reopened
from tests.training.test_evaluation import scores

IDS = "--tokenizer-type NullTokenizer --vocab-size 60"


def alike(expected):
    return pytest.approx(expected, rel=2e-6)


def documents(seed, count):
    random = np.random.RandomState(seed)
    return [[*random.randint(60, size=random.randint(3, 20)).tolist(), 60] for _ in range(count)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A blend, and one document whose 7 samples of 16 tokens need no shuffling to be known."""
    root = tmp_path_factory.mktemp("data")
    a, b = write_corpus(root / "a", documents(0, 30)), write_corpus(root / "b", documents(1, 70))
    tokens = torch.randint(60, (7 * 16 + 5,), generator=torch.Generator().manual_seed(0))
    one = write_corpus(root / "one", [tokens.tolist()])
    return {"a": a, "b": b, "blend": f"--data-path 3 {a} 1 {b} --split 70,30,0", "one": one, "tokens": tokens}


@torch.no_grad()
def loss_of_transformers(folder, data):
    windows = data["tokens"].unfold(0, 17, 16)
    logits = reopened(folder).float()(windows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten()).item()


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """A run with dropout, recompute and a layout of its own, and what its validation printed."""
    root = tmp_path_factory.mktemp("run")
    flags = f"""{MOE.replace("--mock-data", data["blend"])} {TP} --sequence-parallel --hidden-dropout 0.3
        --init-method-std 0.3 --recompute-granularity selective --train-iters 2 --save-interval 1 --save {root}"""
    return root, scores(pretrain_on(2, f"{flags} --eval-iters 1 --eval-fixed-samples"))


def test_it_agrees_with_the_fixed_samples_of_training_for_each_corpus(run, data):
    found = results_on(1, f"--load {run[0]} {data['blend']} --eval-iters 1")
    losses = {"": found["lm loss"]} | {name: each["lm loss"] for name, each in found["corpora"].items()}
    assert losses == alike({corpus: value for (_, _, corpus), value in run[1].items()})
    assert found["samples"] == 8 and found["corpora"][data["a"]]["weight"] == 0.75
    assert found["lm loss ppl"] == pytest.approx(math.exp(found["lm loss"])) and found["seq length"] == 16
    assert loss_on(1, f"--load {run[0]} {data['blend']} --limit 8 --seed 5") == found["lm loss"]


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, f"{TP} {PP}"),
        (4, f"{EP} {CP} --micro-batch-size 3"),
        pytest.param(2, "--micro-batch-size 1", marks=pytest.mark.slow),
    ],
)
def test_no_layout_or_batch_changes_the_loss(run, data, ranks, layout):
    flags = f"--load {run[0]} {data['blend']}"
    alone, found = results_on(1, flags), results_on(ranks, f"{flags} {layout}")
    assert found["lm loss"] == alike(alone["lm loss"]) and found["samples"] == alone["samples"] > 8


def test_a_checkpoint_its_export_and_transformers_agree_and_nothing_is_written(run, data, tmp_path):
    before = {path: path.stat().st_mtime_ns for path in run[0].rglob("*")}
    exported, flags = convert(run[0], tmp_path / "hf", "hf"), f"--data-path {data['one']}"
    expected = alike(loss_of_transformers(exported, data))
    assert loss_on(1, f"--load {run[0]} {flags}") == expected
    assert loss_on(2, f"--load {exported} --valid-data-path {data['one']} {PP}") == expected
    assert loss_on(1, f"--load {convert(exported, tmp_path / 'back', 'megatron')} {flags}") == expected
    earlier = loss_on(1, f"--load {run[0]} --ckpt-step 1 {flags}")
    assert earlier == loss_on(1, f"--load {run[0]}/iter_0000001 {flags}") != expected
    assert before == {path: path.stat().st_mtime_ns for path in run[0].rglob("*")}


def test_no_gradient_or_optimizer_state_is_kept(run, data):
    with mock.patch.object(loss, "score_corpora", wraps=loss.score_corpora) as scoring:
        loss_on(1, f"--load {run[0]} {data['blend']} --bf16 --limit 2")
    engine = scoring.call_args.args[0]
    assert not engine.model[0].flat_buffers and not engine.optimizer.param_groups
    assert {param.dtype for param in engine.model[0].parameters()} == {torch.bfloat16}


def test_what_training_did_to_its_samples_is_named_and_applies_only_if_given(data, tmp_path):
    rules = "--reset-attention-mask --reset-position-ids --eod-mask-loss"
    flags = f"{BASE} {data['blend']} {rules} --num-layers 3 --noop-layers 1 --init-method-std 0.3 --train-iters 1"
    trained = scores(pretrain_on(1, f"{flags} --eval-iters 99 --eval-fixed-samples --save {tmp_path}"))
    load, expected = f"--load {tmp_path} {data['blend']}", alike(trained[1, "validation", ""])
    assert loss_on(2, f"{load} {rules} {PP}") == expected
    *lines, last = output_on(1, f"{load} --json --lr 1 --hidden-dropout 0.5").splitlines()
    assert json.loads(last)["lm loss"] != expected
    assert "note: without effect in an evaluation: --hidden-dropout, --lr" in lines
    assert any(f"the run had {rules.replace(' ', ', ')}" in line for line in lines)


def test_a_checkpoint_of_megatron(data, tmp_path):
    model = f"{MODEL} --init-method-std 0.3 --moe-expert-capacity-factor 0.5"
    pretrain_on(1, f"{model} --train-iters 1 --save {tmp_path}/ours")
    stored = dist_checkpointing.load_plain_tensors(tmp_path / "ours/iter_0000001")
    weights = {key: x for key, x in stored.items() if re.fullmatch(r"(?!optimizer).*\.(weight|bias)", key)}
    flags = {"hidden_size": 32, "moe_ffn_hidden_size": 16, "moe_shared_expert_intermediate_size": 8, "seq_length": 16}
    flags |= {"normalization": "RMSNorm", "norm_epsilon": 1e-5, "position_embedding_type": "rope", "qk_layernorm": True}
    flags |= {"group_query_attention": True, "num_query_groups": 2, "add_bias_linear": False, "add_qkv_bias": True}
    flags |= {"untie_embeddings_and_output_weights": True, "padded_vocab_size": 64, "moe_router_topk": 2}
    flags |= {"tokenizer_type": "GPTSentencePieceTokenizer", "tokenizer_model": str(tmp_path / "gone.model")}
    flags |= {"embedding_multiplier_scale": 1.0, "scale_emb": None}
    write_rank_files(tmp_path / "scaled", weights, flags=flags | {"embedding_multiplier_scale": 12.0})
    assert "--embedding-multiplier-scale" in refusal("evaluate", "--load", tmp_path / "scaled", "--mock-data")
    write_rank_files(tmp_path / "theirs", weights, tp=2, pp=2, noop=1, flags=flags)
    ours = output_on(1, f"--load {tmp_path}/ours {data['blend']} --json")
    assert "the run had --moe-expert-capacity-factor" in ours
    assert loss_on(2, f"--load {tmp_path}/theirs {data['blend']} {EP}") == alike(
        json.loads(ours.splitlines()[-1])["lm loss"]
    )


@pytest.mark.parametrize("case", [x if x == "deepseek_v3" else pytest.param(x, marks=pytest.mark.slow) for x in CASES])
def test_a_folder_and_a_run_that_began_from_it(case, data, tmp_path):
    random_model(case).save_pretrained(folder := tmp_path / "hf")
    flags, expected = f"--data-path {data['one']}", alike(loss_of_transformers(folder, data))
    assert loss_on(2, f"--load {folder} {flags} --seq-length 16 {TP}") == expected
    start = f"--load {folder} {IDS} --mock-data --seq-length 16 --micro-batch-size 1 --train-iters 0 --lr 0"
    pretrain_on(1, f"{start} --eval-iters 0 --save {tmp_path}/run")
    assert loss_on(1, f"--load {tmp_path}/run {flags}") == expected


@pytest.mark.parametrize("layout", ["--fsdp-size 2", *(pytest.param(x, marks=pytest.mark.slow) for x in (TP, EP, CP))])
def test_the_fsdp2_engine_scores_its_checkpoints_and_other_architectures(layout, data, tmp_path):
    folder = write_model(tmp_path / "model", "dots1")  # not of our families; an export keeps its routers in fp32
    write_records(tmp_path / "records.jsonl")
    fsdp2_on(
        2, folder, tmp_path / "records.jsonl", tmp_path / "out", "--training.max_steps 1 --parallel.param_dtype bf16"
    )
    shutil.rmtree(folder)
    flags, exported = f"--data-path {data['one']} --seq-length 16 --micro-batch-size 2", tmp_path / "out/huggingface"
    expected = alike(loss_of_transformers(exported, data))
    assert loss_on(2, f"--load {tmp_path}/out {flags} {layout}") == expected
    assert loss_on(1, f"--load {exported} {flags}") == expected
    with pytest.raises(UserError, match=r"drop --pipeline-model-parallel-size.*cannot apply --moe-router-topk"):
        loss_on(2, f"--load {exported} {flags} {PP} --moe-router-topk 1")


@pytest.mark.slow
def test_an_fsdp2_checkpoint_of_the_first_release_needs_its_model(data, tmp_path):
    stored, flags = Path(__file__).parents[2] / "release/fsdp2_format_1", f"--data-path {data['one']} --seq-length 16"
    assert "Add --hf-cfg-dir" in refusal("evaluate", "--load", stored / "out", *flags.split())
    exported = convert(stored / "out", tmp_path / "hf", "hf", "--hf-cfg-dir", stored / "model")
    found = loss_on(1, f"--load {stored}/out --hf-cfg-dir {stored}/model {flags}")
    assert found == alike(loss_of_transformers(exported, data))


@pytest.mark.slow
def test_the_checkpoint_that_megatron_wrote_holds_no_flags_and_needs_them(reference_dir, data):
    load = f"--load {reference_dir}/checkpoint/iter_0000001 {data['blend']}"
    assert "give the model flags" in refusal("evaluate", *load.split())
    model = MOE.replace("--qk-layernorm", "").replace("--mock-data", "")
    model += " --vocab-size 127 --moe-shared-expert-intermediate-size 16 --eval-iters 99"
    trained = scores(pretrain_on(1, f"{model} {load} --skip-train --eval-fixed-samples"))
    assert loss_on(2, f"{model} {load} {EP}") == alike(trained[1, "validation", ""])


def test_raw_text_is_tokenized_once_with_the_carried_tokenizer(tmp_path):
    ours = convert(folder := write_model(tmp_path / "model", "llama"), tmp_path / "ours", "megatron")
    write_records(text := tmp_path / "records.jsonl")
    flags = f"--data-path {text} --append-eod --seq-length 16"
    expected = loss_on(1, f"--load {folder} {flags}")
    shutil.rmtree(folder)
    assert loss_on(2, f"--load {ours} {flags}") == alike(expected) and len(list(tmp_path.glob("*.bin"))) == 1


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "nothing to score"),
        ("{blend} --tasks x", "--data-path, --tasks each"),
        ("{blend} --load {empty}", "neither a checkpoint nor"),
        ("{blend} --ckpt-step 7", "--ckpt-step is 7"),
        ("{blend} --split 1,0,0", "no validation data"),
        ("{blend} --num-fewshot 2", "--num-fewshot is for --tasks"),
        ("{blend} --limit 0.5", "whole number"),
        ("{blend} --bf16 --fp32", "give one"),
        ("{blend} --eval-ema", "convert --to hf --ema"),
        ("{blend} --stage dpo", "add --skip-train"),
        ("{blend} --seq-length 32", "--max-position-embeddings"),
        ("{blend} --moe-router-topk 3", "but was 2"),
        ("{blend} --tensor-model-parallel-size 2", "--tensor-model-parallel-size"),
        ("--data-path {empty}/none", "none"),
    ],
)
def test_mistakes_are_named(flags, named, run, data, tmp_path):
    assert named in refusal("evaluate", "--load", run[0], *flags.format(**data, empty=tmp_path).split())


def test_records_score_as_in_the_validation_of_the_run_that_tuned_on_them(tmp_path):
    write_model(tmp_path / "model", "qwen3_moe")
    lines = [{"instruction": each["prompt"], "output": each["response"]} for each in write_records(tmp_path / "all")]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    data = f"--stage sft --data-path {tmp_path}/chats.jsonl --split 60,40,0"
    run = "--seq-length 32 --micro-batch-size 2 --train-iters 2 --lr 1e-2 --eval-iters 9 --eval-fixed-samples"
    trained = scores(pretrain_on(1, f"{data} {run} --load {tmp_path}/model --save {tmp_path}/run"))
    results = results_on(2, f"--load {tmp_path}/run {data} {PP}")
    assert results["lm loss"] == alike(trained[2, "validation", ""]) and results["samples"] == 8
