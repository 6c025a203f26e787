"""Running `megatron-npu evaluate` on pooled ranks."""

import contextlib
import io
import json
import os
import shlex
from unittest import mock

from megatron_npu.errors import UserError
from megatron_npu.tools.evaluate import run
from megatron_npu.tools.evaluate.flags import read_flags
from tests.launcher import run_on_ranks
from tests.training.hugging_face.models import command

TP, PP = "--tensor-model-parallel-size 2", "--pipeline-model-parallel-size 2"
EP, CP = "--expert-model-parallel-size 2", "--context-parallel-size 2"


def _evaluate(flags):
    with contextlib.redirect_stdout(io.StringIO()) as output, mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"):
        try:
            run(read_flags(shlex.split(flags)))
        except UserError as error:
            return error
    return output.getvalue()


def output_on(world_size, flags):
    """One rank is the command itself, in this process. An error must be the same on all ranks."""
    if world_size == 1:
        return command("evaluate", *shlex.split(flags))
    outputs = run_on_ranks(world_size, _evaluate, flags)
    if any(isinstance(output, UserError) for output in outputs):
        assert len(set(map(str, outputs))) == 1, outputs
        raise outputs[0]
    assert not any(outputs[1:])
    return outputs[0]


def results_on(world_size, flags):
    return json.loads(output_on(world_size, f"{flags} --json").splitlines()[-1])


def loss_on(world_size, flags):
    return results_on(world_size, flags)["lm loss"]
