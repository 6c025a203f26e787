"""Real runs of four ranks with a delay planted in one. `python -m tests.training.health.delays` runs them all, prints
what each has said, and records their timings for the suite to judge. With names, it runs only those.
"""

import contextlib
import functools
import gzip
import json
import re
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

from megatron_npu.core.runtime import collectives
from megatron_npu.core.transformer.moe.router import TopKRouter
from megatron_npu.training import gpt
from megatron_npu.training.data.record_samples import RecordSamples
from megatron_npu.training.data.samples import Samples
from megatron_npu.training.engines.engine import Engine
from megatron_npu.training.health import stragglers
from tests.launcher import close_pools, run_on_ranks
from tests.training.checkpointing.runs import train_with
from tests.training.commands import DENSE, MOE, TP
from tests.training.engines.fsdp2 import commands as fsdp2

RECORDED = Path(__file__).with_name("recorded_timings.json.gz")
SECONDS = 0.25  # in a step
_CAUSES = {
    **dict.fromkeys(("compute", "hook", "compute beside torch's collective"), "compute"),
    **dict.fromkeys(("start", "wait", "wire"), "link"),
    "data": "data",
}


class Case(NamedTuple):
    flags: str
    plant: str | None = None
    rank: int | None = None

    @property
    def cause(self):
        """What the rank must be named for. None if it only has more work."""
        return _CAUSES.get(self.plant)


_PP = "--num-layers 4 --pipeline-model-parallel-size"
LAYOUTS = {
    "dp": DENSE,
    "tp": f"{DENSE} {TP}",
    "pp2": f"{DENSE} {_PP} 2",
    "pp4": f"{DENSE} {_PP} 4",
    "ep": f"{MOE} --expert-model-parallel-size 4",
    "fsdp": "--parallel.fsdp_size 4",
    "fsdp-ep": "--parallel.fsdp_size 4 --parallel.ep_size 2 --parallel.ep_fsdp_size 2 --parallel.recompute",
    "fsdp-tp": "--parallel.fsdp_size 2 --parallel.tp_size 2",
}
_LARGE, _TOP_1 = "--hidden-size 128 --seq-length 128", "--moe-router-topk 1 --moe-router-pre-softmax"
CASES = {
    **{f"{name}/none": Case(flags) for name, flags in LAYOUTS.items()},
    **{f"{name}/compute": Case(flags, "hook", index % 4) for index, (name, flags) in enumerate(LAYOUTS.items())},
    **{f"{name}/data": Case(flags, "data", (index + 2) % 4) for index, (name, flags) in enumerate(LAYOUTS.items())},
    "pp4/first-stage": Case(LAYOUTS["pp4"], "compute", 0),
    "pp4/last-stage-large-vocabulary": Case(f"{LAYOUTS['pp4']} --vocab-size 8000", "compute", 3),
    "pp4/large-vocabulary": Case(f"{LAYOUTS['pp4']} {_LARGE} --vocab-size 16000"),
    "pp4/uneven-layers": Case(f"{LAYOUTS['pp4']} {_LARGE} --seq-length 256 --num-layers 11 --num-layer-list 1,8,1,1"),
    "ep/busy": Case(f"{LAYOUTS['ep']} {_LARGE} --moe-ffn-hidden-size 2048 {_TOP_1}", "busy", 2),
    "fsdp/long-records": Case(f"{LAYOUTS['fsdp']} --data.cutoff_len 4000 --training.disable_shuffling", "long", 1),
    "tp/loss-waits": Case(LAYOUTS["tp"], "compute beside torch's collective", 2),
    "dp/link-start": Case(DENSE, "start", 1),
    "dp/link-wait": Case(DENSE, "wait", 2),
    "tp/link-wait": Case(LAYOUTS["tp"], "wait", 3),
    "tp/link-wire": Case(LAYOUTS["tp"], "wire", 1),
    "fsdp-ep/link-start": Case(LAYOUTS["fsdp-ep"], "start", 1),
}


def _before(function, pause):
    def delayed(*args, **kwargs):
        pause(*args)
        return function(*args, **kwargs)

    return delayed


def _route_all_to(expert):
    gating = TopKRouter.gating

    def lopsided(self, tokens):
        return gating(self, tokens) + 20 * (torch.arange(4) == expert)

    return mock.patch.object(TopKRouter, "gating", lopsided)


def _step_that_reduces_its_loss(batches, model):
    output, loss_func = gpt.forward_step(batches, model)
    return output, _before(loss_func, lambda _: dist.all_reduce(torch.zeros(1)))


@contextlib.contextmanager
def _planted(case, seconds):
    """Yields the forward step. The delay comes once in a step, at the first chance."""

    owed, owed_by_groups = [], []

    def pause(*_):
        if owed and dist.get_rank() == case.rank:
            time.sleep(owed.pop())

    def on_the_link(group):
        if case.plant == "wire" and case.rank in group.ranks and group.name in owed_by_groups:
            owed_by_groups.remove(group.name)
            time.sleep(2 * seconds)  # all members feel it
        elif case.plant != "wire" and group.name in ("dp-cp", "ep"):
            pause()

    def slow_launch(description, group, call, *args, launch=collectives._launch, **options):
        def slow_call(*tensors, **rest):
            if case.plant == "start":
                on_the_link(group)
                return call(*tensors, **rest)
            work = call(*tensors, **rest)
            return types.SimpleNamespace(wait=lambda: (work.wait(), on_the_link(group)))

        return launch(description, group, slow_call, *args, **options)

    def new_step(_):
        owed[:], owed_by_groups[:] = [seconds], ["tp", "dp-cp"]

    def in_layers(module, *_):
        return pause() if re.search("MLP|Moe|MoE", type(module).__name__) else None

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Engine, "train_step", _before(Engine.train_step, new_step)))
        if case.plant == "hook":
            stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(in_layers))
        elif case.plant == "data":
            for kind in (Samples, RecordSamples):
                stack.enter_context(mock.patch.object(kind, "__getitem__", _before(kind.__getitem__, pause)))
        elif case.plant == "busy":
            stack.enter_context(_route_all_to(case.rank))
        elif case.cause == "link":
            stack.enter_context(mock.patch.object(collectives, "_launch", slow_launch))
        forward_step = _step_that_reduces_its_loss if "collective" in str(case.plant) else gpt.forward_step
        yield _before(forward_step, pause) if str(case.plant).startswith("compute") else forward_step


def write_inputs(case, folder):
    if case.flags.startswith("--parallel"):
        fsdp2.write_model(Path(folder, "model"), "qwen3_moe")
        records = fsdp2.write_records(path := Path(folder, "records.jsonl"), count=56)
        if case.plant == "long":  # ranks take two records each, in turn
            for number, record in enumerate(records):
                record["response"] += " w1" * 3000 * (number // 2 % 4 == case.rank)
            path.write_text("".join(json.dumps(record) + "\n" for record in records))


def run_case(case, folder, more="", seconds=SECONDS):
    """On one rank: its output, and the timings that it judged last."""
    with (
        _planted(case, seconds) as forward_step,
        mock.patch.object(stragglers, "judge", wraps=stragglers.judge) as judge,
    ):
        if case.flags.startswith("--parallel"):
            paths = f"--model.model_name_or_path {folder}/model --data.dataset {folder}/records.jsonl"
            run = f"--training.output_dir {folder}/out --training.max_steps 7 --training.save_hf_weights false"
            log = fsdp2._train(f"{fsdp2.BASE} {paths} {run} --training.log_straggler {case.flags} {more}")
        else:
            log, error = train_with(f"{case.flags} --train-iters 7 --log-straggler {more}", forward_step=forward_step)
            assert error is None, error
    assert isinstance(log, str), log
    return log, judge.call_args and judge.call_args.args[0]


def _stored(timings):
    figures = {name: values.round(4).tolist() for name, values in timings.figures.items()}
    return figures, {name: firsts.tolist() for name, firsts in timings.groups.items()}, timings.stages


@functools.cache
def _recorded():
    return json.loads(gzip.decompress(RECORDED.read_bytes()))


def recorded(name):
    figures, groups, stages = _recorded()[name]
    figures, groups = ({key: np.array(x, dtype=float) for key, x in part.items()} for part in (figures, groups))
    return stragglers.Timings(figures, groups, [f"host-{n}" for n in "abcd"], [stragglers.Stage(*s) for s in stages])


def main(names):
    found = _recorded() if RECORDED.exists() else {}
    for name in names or CASES:
        with tempfile.TemporaryDirectory() as folder:
            write_inputs(CASES[name], folder)
            log, timings = run_on_ranks(4, run_case, CASES[name], folder)[-1]
        said = re.findall(r"\| ((?:straggler|busy-experts): .*)", log)
        print(f"{name}, planted on rank {CASES[name].rank}: {len(said)} lines", flush=True)
        for line in {re.sub(r"\d+\.\d|\d+ rows.*", "", line): line for line in said}.values():
            print(f"    {line}")
        found[name] = _stored(timings)
        RECORDED.write_bytes(gzip.compress(json.dumps(found).encode(), mtime=0))
    close_pools()


if __name__ == "__main__":
    from tests.training.health import delays  # ranks must find the functions under the module's name

    delays.main(sys.argv[1:])
