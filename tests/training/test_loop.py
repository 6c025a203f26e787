"""The one loop, under both engines: a task of one's own, and what `fsdp2` has from it."""

import contextlib
import io
import json
import math
import re
import shlex
from unittest import mock

import pytest
import torch

from megatron_npu.errors import ConfigError, DivergenceError
from megatron_npu.training.engines.fsdp2 import training as fsdp2_training
from megatron_npu.training.engines.fsdp2.loss import TaskLoss
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.flags.config_file import read_settings
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.tasks.task import Task
from megatron_npu.training.training import train
from tests.launcher import run_on_ranks
from tests.training.commands import DENSE, figures, logged_steps
from tests.training.engines.fsdp2 import commands as fsdp2
from tests.training.engines.fsdp2.commands import fsdp2_on

transformers = pytest.importorskip("transformers")


class Counting(Task):
    """Count up in a cycle of 8 tokens. Each sequence's loss is that of its least likely token."""

    def datasets(self, sample_counts):
        return [[self.sample(number) for number in range(count or 6)] for count in sample_counts[:2]] + [None]

    def sample(self, number):
        ids, positions = 3 + torch.arange(number, number + 17) % 8, torch.arange(16)
        return {"tokens": ids[:-1], "labels": ids[1:], "loss_mask": torch.ones(16), "position_ids": positions}

    def count(self, batch):
        return batch["tokens"].new_tensor(len(batch["tokens"]))

    def loss(self, batch, log_probs):
        return -log_probs.amin(1).sum(), {"mean probability": (log_probs.exp().sum(), log_probs.numel())}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    fsdp2.write_model(folder / "model", "qwen3_moe")
    fsdp2.write_records(folder / "records.jsonl")
    return folder


def on_megatron(folder, out, steps, layout):
    flags = f"{DENSE} --train-iters 12 --exit-interval {steps} --eval-interval 6 --eval-iters 1 --save {out}"
    train(MegatronEngine.for_task(initialize_megatron(argv=f"{flags} {layout}".split()), Counting()))


def on_fsdp2(folder, out, steps, layout):
    flags = f"""{fsdp2.BASE} --model.model_name_or_path {folder}/model --data.dataset unused --training.output_dir {out}
        --training.max_steps {steps} --training.eval_steps 6 --training.lr 1e-2 --training.warmup_ratio 0
        --training.lr_scheduler_type constant --training.save_hf_weights false"""
    fsdp2_training.train(read_settings(shlex.split(f"{flags} {layout}")), Counting())


def printed(function, *args):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*args)
    return output.getvalue()


def evaluations(log):
    found = re.findall(r"validation loss at iteration (\d+)(?: on (\w+) set)? \| lm loss value: (\S+)", log)
    return {(int(iteration), split): float(loss) for iteration, split, loss in found}


@pytest.mark.parametrize(
    ("engine", "split"), [(on_megatron, "--context-parallel-size 2"), (on_fsdp2, "--parallel.cp_size 2")]
)
def test_a_task_trains_evaluates_and_resumes(engine, split, folder, tmp_path):
    def log(name, steps, layout="", ranks=1):
        return "".join(run_on_ranks(ranks, printed, engine, folder, tmp_path / name, steps, layout))

    whole, _, resumed = log("whole", 12), log("cut", 6), log("cut", 12)
    steps = logged_steps(whole)
    assert steps[12]["lm loss"] < 0.8 * steps[1]["lm loss"]
    assert steps[12]["mean probability"] > 2 * steps[1]["mean probability"] > 0
    assert evaluations(whole)[12, ""] == evaluations(resumed)[12, ""] < evaluations(whole)[6, ""]
    assert figures(resumed) == figures(whole, after=6)
    spread = log("spread", 6, split, ranks=2)
    assert figures(spread) == pytest.approx({key: x for key, x in figures(whole).items() if key[0] <= 6}, rel=1e-3)
    assert evaluations(spread)[6, ""] == pytest.approx(evaluations(whole)[6, ""], rel=1e-3)


def test_fsdp2_evaluates_each_held_out_record_once_on_any_layout(folder, tmp_path):
    records = [json.loads(line) for line in (folder / "records.jsonl").read_text().splitlines()][:20]
    (data := tmp_path / "data.jsonl").write_text("".join(json.dumps({"text": r["text"]}) + "\n" for r in records))
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", output_router_logits=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")

    def mean_loss(part):
        rows = [torch.tensor([[*tokenizer(record["text"]).input_ids, tokenizer.eos_token_id]]) for record in part]
        totals = [model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows]
        return sum(totals) / sum(ids.numel() - 1 for ids in rows)

    flags = "--data.split 50,35,15 --data.cutoff_len 64 --training.eval_steps 5 --training.max_steps 1 --training.lr 0"
    log = fsdp2_on(2, folder / "model", data, tmp_path / "out", f"{flags} --parallel.fsdp_size 2 --parallel.ep_size 2")
    expected = {(1, "validation"): mean_loss(records[10:17]), (1, "test"): mean_loss(records[17:])}
    assert evaluations(log) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ConfigError, match="no data is held out"):
        fsdp2_on(1, folder / "model", data, tmp_path / "none", "--training.eval_steps 5")


def test_evaluating_and_side_outputs_leave_fsdp2s_training_alone(folder, tmp_path):
    def log(name, flags=""):
        text = "--training.stage pt --data.cutoff_len 8 --data.split 70,30,0 --training.max_steps 3"
        return fsdp2_on(1, folder / "model", folder / "records.jsonl", tmp_path / name, f"{text} {flags}")

    pytest.importorskip("tensorboard")
    outputs = f"""--training.eval_steps 2 --training.tensorboard_dir {tmp_path}/board --training.plot_dir {tmp_path}
        --training.profile --training.profile_step_start 1 --training.profile_save_path {tmp_path}/trace"""
    watched = log("watched", outputs)
    plain = log("plain", "--training.eval_iters 1")
    assert "training.eval_iters: It needs training.eval_steps" in plain
    assert figures(watched) == figures(plain) and set(evaluations(watched)) == {(2, ""), (3, "validation")}
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG") and list(tmp_path.glob("trace/*.json"))
    assert b"lm loss validation" in next(tmp_path.glob("board/events*")).read_bytes()


def train_with_a_nan_at_step(step, flags):
    calls, forward = [], TaskLoss.forward

    def spoiled(self, batch, inputs, divisor):
        calls.append(batch)
        return forward(self, batch, inputs, math.nan if len(calls) == step else divisor)

    with mock.patch.object(TaskLoss, "forward", spoiled):
        return fsdp2._train(flags)


def test_fsdp2_skips_steps_and_resumes_after_them(folder, tmp_path):
    def log(name, flags, nan_at=0):
        paths = f"--model.model_name_or_path {folder}/model --data.dataset {folder}/records.jsonl"
        run = f"{fsdp2.BASE} {paths} --training.output_dir {tmp_path}/{name} --training.max_steps 5"
        return run_on_ranks(1, train_with_a_nan_at_step, nan_at, f"{run} --training.save_steps 3 {flags}")[0]

    error = log("stopped", "", nan_at=2)
    assert isinstance(error, DivergenceError) and "or training.iterations_to_skip 2," in str(error)
    listed, found = log("stopped", "--training.iterations_to_skip 2"), log("a", "--training.skip_nonfinite_steps", 2)
    assert logged_steps(listed)[2]["number of skipped iterations"] == 1
    assert logged_steps(found)[2]["number of nan iterations"] == 1
    resumed = log("b", f"--training.resume_from_checkpoint {tmp_path}/a/checkpoints/iter_0000003")
    assert figures(listed, after=3) == figures(found, after=3) == figures(resumed)


def test_a_message_has_the_keys_names_and_leaves_a_path_as_it_is(folder, tmp_path):
    (path := tmp_path / "tensor_parallel_size" / "--save").parent.mkdir()
    path.touch()
    with pytest.raises(Exception, match=re.escape(f"training.resume_from_checkpoint {path} is a file")):
        resume = f"--training.resume_from_checkpoint {path}"
        fsdp2_on(1, folder / "model", folder / "records.jsonl", tmp_path / "out", resume)
