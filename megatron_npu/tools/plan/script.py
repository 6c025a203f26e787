"""Runs a user's entry script as far as its call of `pretrain`, and takes the job that the script gives."""

import argparse
import contextlib
import dataclasses
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn, TypeVar

import torch.distributed as dist

import megatron_npu
from megatron_npu.core import parallel_state
from megatron_npu.errors import ConfigError, UserError
from megatron_npu.options import typed_words
from megatron_npu.training.arguments import build_parser
from megatron_npu.training.flags.own_flags import own_actions
from megatron_npu.training.handover import handing_job_to
from megatron_npu.training.job import Job

Result = TypeVar("Result")
_OUR_FILES = (f"{Path(megatron_npu.__file__).parent}{os.sep}", "<frozen ", getattr(runpy, "__file__", "<frozen "))


@dataclasses.dataclass(frozen=True)
class Script:
    path: str
    job: Job  # its `argv` is the command line that `pretrain` would have read
    own_flags: list[argparse.Action]
    replaced_options: frozenset[str]  # options of ours whose names the script has taken for flags of its own

    @classmethod
    def of(cls, path: str, job: Job) -> "Script":
        with explaining_failure(f"the extra_args_provider of {path}", "fix that function"):
            parser = build_parser(job.extra_args_provider)
        job = dataclasses.replace(job, argv=typed_words(job.argv))
        return cls(path, job, own_actions(parser), frozenset(parser.get_default("replaced_options")))


def describe_exception(error: BaseException) -> str:
    """The exception, below the part of its traceback that lies outside this package."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OUR_FILES)]
    frames = [frame for frame in frames if frame.filename != contextlib.__file__]
    return "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()


@contextlib.contextmanager
def explaining_failure(what: str, fix: str) -> Iterator[None]:
    """Turns an exception or an exit in a user's code into a message."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and error.name in ("megatron", "mindspeed", "mindspeed_llm"):
            fix = "rewrite its imports with `megatron-npu upstream port`"
        verb = "exited" if isinstance(error, SystemExit) else "raised an exception"
        raise ConfigError(f"{what} {verb}; {fix}\n{describe_exception(error)}") from error


def rank_variables(rank: int, world_size: int) -> dict[str, str]:
    """Those that torchrun sets and that scripts read."""
    return {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(world_size)}


@contextlib.contextmanager
def _as_first_rank(path: Path, words: Sequence[str], world_size: int) -> Iterator[None]:
    """Without MASTER_ADDR, so that the script cannot join, or wait for, the real job that the shell is set up for."""
    argv, search_path, variables = sys.argv, sys.path[:], rank_variables(0, world_size)
    saved = {name: os.environ.pop(name, None) for name in (*variables, "MASTER_ADDR")}
    os.environ.update(variables)
    sys.argv = [str(path), *words]
    sys.path.insert(0, str(path.resolve().parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = argv, search_path
        for name in saved:
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in saved.items() if value is not None})


class _StopScript(BaseException):
    """Ends the script in its call of `pretrain`. It is no Exception, so that the script's handlers let it pass."""


def study_script(path: str, words: Sequence[str], world_size: int, study: Callable[[Script], Result]) -> Result:
    """`study` runs inside the script's call of `pretrain`, so all that the script has set up is still in place."""
    results: list[Result] = []
    errors: list[BaseException] = []
    stdout, stderr = sys.stdout, sys.stderr  # the script may send its own output to a file

    def receive(job: Job) -> NoReturn:
        try:
            if dist.is_initialized():  # the script has called `initialize_distributed`
                parallel_state.destroy_model_parallel()
                dist.destroy_process_group()
            if not (results or errors):
                with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
                    results.append(study(Script.of(path, job)))
        except BaseException as error:
            errors.append(error)
        raise _StopScript

    fix = "it must get as far as calling pretrain in one process, with no device and no process group"
    try:
        with (
            _as_first_rank(Path(path), words, world_size),
            contextlib.redirect_stdout(stdout),
            contextlib.redirect_stderr(stderr),
            handing_job_to(receive),
            explaining_failure(path, fix),
        ):
            runpy.run_path(os.path.abspath(path), run_name="__main__")
    except (_StopScript, UserError):
        if not (results or errors):  # or else it is the script's clean-up that has failed, after no training
            raise
    if errors:
        raise errors[0]
    if not results:
        raise ConfigError(
            f"{path} ended without calling megatron_npu.training.pretrain or posttrain; give the script that does"
        )
    return results[0]
