"""A command whose reader has gone, as after `| head`, ends like other Unix tools."""

import os
import subprocess
import sys

import pytest

from tests.training.commands import ROOT

COMMAND = ["-m", "megatron_npu"]


def run_without_a_reader(words):
    reader, writer = os.pipe()
    os.close(reader)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with open(writer, "wb") as pipe:
        result = subprocess.run(
            [sys.executable, *words], cwd=ROOT, env=environment, stdout=pipe, stderr=subprocess.PIPE, text=True
        )
    return result.returncode, result.stderr


@pytest.mark.parametrize(
    "words",
    [[*COMMAND, "--help"], ["-u", *COMMAND, "--help"], [*COMMAND, "report", "--help"]],
    ids=["buffered", "unbuffered", "leaves through SystemExit"],
)
def test_a_closed_output_ends_a_command_quietly_but_not_as_a_success(words):
    assert run_without_a_reader(words) == (141, "")


def test_a_mistake_is_still_reported():
    status, errors = run_without_a_reader([*COMMAND, "plna"])
    assert status == 2 and "unknown command 'plna'" in errors


def test_another_broken_pipe_is_not_hidden():
    program = """
from megatron_npu.tools import cli, report
def lose_a_worker(flags):
    raise BrokenPipeError("the worker's pipe")
report.main = lose_a_worker
cli.main(["report"])
"""
    result = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1 and "BrokenPipeError: the worker's pipe" in result.stderr
