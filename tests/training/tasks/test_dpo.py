"""DPO's loss, figures and gradients, from real files, against its formulas on transformers' models."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.training.commands import MOE, logged_steps, pretrain_on
from tests.training.data.chats import write_lines
from tests.training.hugging_face.models import reopened
from tests.training.tasks.comparison import (
    CP,
    LAYOUTS,
    PER_TOKEN,
    PP,
    VARIABLE,
    assert_gradients_equal,
    assert_step_equals,
    gradients_of,
    launch_step_on,
)
from tests.training.tasks.files import RUN, fsdp2_step_on, record_of, write_pairs

DPO = f"{RUN} --stage dpo --train-iters 1 --no-shuffle"
# The kind of loss, beta, the smoothing and the weight of the chosen answer's own loss.
SIGMOID, HINGE, IPO = ("sigmoid", 0.3, 0.1, 0.2), ("hinge", 2.0, 0, 0), ("ipo", 0.5, 0, 0.2)
NAMES = ("dpo-loss-type", "dpo-beta", "dpo-label-smoothing", "pref-ftx")


def by_the_formulas(model, reference, pairs, kind, beta, smoothing, ftx):
    """The mean loss with its graph, and the figures."""

    def log_probs(model):
        return torch.stack([-model(row.ids[None], labels=row.labels[None]).loss * row.answer for row in rows]).view(
            -1, 2
        )

    rows = [record_of(pair["prompt"], pair[side]) for pair in pairs for side in ("chosen", "rejected")]
    own, lengths = log_probs(model), torch.tensor([row.answer for row in rows]).view(-1, 2)
    chosen, rejected = ((own - log_probs(reference).detach()) / (lengths if kind == "ipo" else 1)).unbind(1)
    z = chosen - rejected
    losses = {
        "sigmoid": -(1 - smoothing) * F.logsigmoid(beta * z) - smoothing * F.logsigmoid(-beta * z),
        "hinge": (1 - beta * z).clamp(min=0),
        "ipo": (z - 1 / (2 * beta)) ** 2,
    }
    loss = (losses[kind] - ftx * own[:, 0] / lengths[:, 0]).mean()
    rewards = {"chosen": beta * chosen, "rejected": beta * rejected, "margins": beta * z, "accuracies": (z > 0).float()}
    return loss, {"lm loss": loss.item()} | {f"rewards/{name}": x.mean().item() for name, x in rewards.items()}


def assert_figures_equal(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=2e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", ["qwen3_moe", "deepseek_v3"])
def test_the_loss_and_every_gradient(case, layout, chat_model, tmp_path):
    turn = list(LAYOUTS).index(layout) + (case == "qwen3_moe")
    settings, pairs = (SIGMOID, HINGE, IPO)[turn % 3], write_pairs(tmp_path / "a.jsonl")
    folder, other, (ranks, flags) = chat_model(case), chat_model(case, is_other=True), LAYOUTS[layout]
    flags += "".join(f" --{name} {value}" for name, value in zip(NAMES, settings, strict=True))
    flags += f" {(VARIABLE, PER_TOKEN)[turn % 2]} --load {folder} --ref-model {other} --data-path {tmp_path}/a.jsonl"
    step = launch_step_on(ranks, f"{DPO} {flags}")
    loss, expected = by_the_formulas(model := reopened(folder), reopened(other), pairs, *settings)
    assert_figures_equal(step.losses, expected)
    assert_step_equals(step, model, loss, folder)


@pytest.mark.parametrize(
    ("case", "settings", "flags"),
    [
        ("qwen3_moe", SIGMOID, "--parallel.fsdp_size 2 --parallel.ep_size 2"),
        ("deepseek_v3", IPO, "--parallel.fsdp_size 2 --model.init_model_with_meta_device"),
        ("qwen3_moe", HINGE, "--parallel.cp_size 2 --training.gradient_accumulation_steps 2"),
        ("qwen3", SIGMOID, "--parallel.tp_size 2 --training.gradient_accumulation_steps 2"),
    ],
    ids=["ep", "fsdp", "cp", "tp"],
)
def test_the_loss_and_every_gradient_under_fsdp2(case, settings, flags, chat_model, tmp_path):
    pairs, other = write_pairs(data := tmp_path / "a.jsonl"), chat_model(case, is_other=True)
    flags += "".join(f" --training.{name.replace('-', '_')} {x}" for name, x in zip(NAMES, settings, strict=True))
    logged, found = fsdp2_step_on(
        2, chat_model(case), data, f"--training.stage dpo --training.ref_model {other} {flags}"
    )
    loss, expected = by_the_formulas(model := reopened(chat_model(case)), reopened(other), pairs, *settings)
    assert_figures_equal(logged, expected)
    assert_gradients_equal(found, gradients_of(model, loss))


@pytest.mark.parametrize(
    ("kind", "first", "layout"),
    [
        ("sigmoid", math.log(2), CP),
        ("hinge", 1, f"{PP} --num-layers-per-virtual-pipeline-stage 1"),
        ("ipo", 25, CP),
        pytest.param("hinge", 1, f"{PP} --schedules-method dualpipev", marks=pytest.mark.slow, id="dualpipev"),
    ],
)
def test_the_first_loss_is_that_of_no_margin_and_later_ones_agree(kind, first, layout, chat_model, tmp_path):
    write_pairs(tmp_path / "a.jsonl", 6)
    flags = f"{DPO} --load {chat_model('qwen3_moe_mixed')} --data-path {tmp_path}/a.jsonl --train-iters 3 --lr 1e-3"
    plain, split = (
        logged_steps(pretrain_on(n, f"{flags} --dpo-loss-type {kind} {x}")) for n, x in [(1, ""), (2, layout)]
    )
    for step, expected in {1: first, 2: plain[2]["lm loss"], 3: plain[3]["lm loss"]}.items():
        assert [plain[step]["lm loss"], split[step]["lm loss"]] == pytest.approx([expected] * 2, rel=1e-4)
    assert plain[3]["lm loss"] < first and plain[3]["rewards/accuracies"] > 0.5


def test_the_pairs_that_fill_a_last_batch_do_not_count(chat_model, tmp_path):
    folder, other = chat_model("qwen3_moe"), chat_model("qwen3_moe", is_other=True)
    corpora = {name: write_pairs(tmp_path / f"{name}.jsonl", count, count) for name, count in (("a", 3), ("b", 5))}
    data = f"--train-data-path {tmp_path}/a.jsonl --valid-data-path {tmp_path}/a.jsonl {tmp_path}/b.jsonl"
    flags = f"{DPO.replace('--split 100,0,0', '')} {data} --load {folder} --ref-model {other} --dpo-loss-type ipo"
    log = pretrain_on(2, f"{flags} --skip-train --eval-iters 3 --eval-fixed-samples")
    for name, pairs in corpora.items():
        expected = by_the_formulas(reopened(folder), reopened(other), pairs, "ipo", 0.1, 0, 0)[0].item()
        found = log.split(f"set {tmp_path}/{name}.jsonl | lm loss value: ")[1].split()[0]
        assert float(found) == pytest.approx(expected, rel=1e-4)


def test_mtp_learns_nothing_of_the_rejected_answers(chat_model, tmp_path):
    pairs, steps = write_pairs(tmp_path / "a.jsonl"), []
    write_lines(tmp_path / "b.jsonl", [pair | {"rejected": "w1 w2 w3"} for pair in pairs])
    for name in "ab":
        flags = f"{DPO} --load {chat_model('deepseek_v3')} --mtp-num-layers 1 --data-path {tmp_path}/{name}.jsonl {CP}"
        steps.append(launch_step_on(2, flags))
    first, second = ({name: x for name, x in step.gradients.items() if name.startswith("mtp.")} for step in steps)
    assert_gradients_equal(first, second)
    assert first["mtp.layers.0.eh_proj.weight"].any() and steps[0].losses["mtp_1 loss"] > 1


def test_start_up_names_what_changes_or_does_nothing():
    log = pretrain_on(1, f"{MOE} --stage dpo --train-iters 0 --hidden-dropout 0.1 --mtp-num-layers 1")
    assert "8 x 2 rows x up to 16 tokens" in log and "off in DPO's reference" in log and "chosen answers only" in log
    assert "without --stage dpo: --dpo-beta" in pretrain_on(1, f"{MOE} --stage sft --train-iters 0 --dpo-beta 1")
