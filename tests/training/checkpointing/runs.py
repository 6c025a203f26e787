"""Runs that something happens to, and a look at what they leave behind."""

import contextlib
import io
import json
import re

from megatron_npu.errors import UserError
from megatron_npu.training import gpt
from megatron_npu.training.checkpointing.folders import TRACKER, own_checkpoints
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.training import train


def build_run(flags, forward_step=gpt.forward_step):
    return MegatronEngine(
        initialize_megatron(argv=flags.split()), gpt.datasets_provider, gpt.model_provider, forward_step
    )


def train_with(flags, after_step=None, forward_step=gpt.forward_step):
    """On one rank: its output, and the user's error if there was one. `after_step(run)` follows each step."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            run = build_run(flags, forward_step)
            step = run.train_step

            def step_and_meddle():
                result = step()
                after_step(run)
                return result

            if after_step:
                run.train_step = step_and_meddle
            train(run)
        except UserError as error:
            return output.getvalue(), str(error)
    return output.getvalue(), None


def saved(root):
    """The iteration that the tracker names, and those that are complete."""
    return int((root / TRACKER).read_text()), list(own_checkpoints(root))


def metrics(path):
    """The lines of a metrics file, without the figures that depend on the machine."""
    entries = map(json.loads, path.read_text().splitlines())
    return [{name: x for name, x in entry.items() if not re.search("time|/s|memory", name)} for entry in entries]


def kill_after(iteration, run):
    if run.progress.iteration == iteration:
        raise UserError("killed")
