"""`megatron-npu COMMAND`: finds the sub-command and turns a user's mistake into a message and status 2."""

import contextlib
import importlib
import os
import select
import signal
import sys
from collections.abc import Iterator, Sequence

from megatron_npu import __version__
from megatron_npu.errors import USER_ERROR_STATUS, ConfigError, UserError, print_error
from megatron_npu.installation import explaining_torch_import
from megatron_npu.limits import explaining_lack_of_memory
from megatron_npu.options import typed_words

# Each is a module of this package with `main(argv)`, imported only when it is asked for.
COMMANDS = {
    "pretrain": "train a GPT or Mixture-of-Experts model",
    "preprocess": "tokenize text into .bin and .idx files",
    "convert": "turn a checkpoint into a Hugging Face folder, or back",
    "generate": "sample text from a checkpoint",
    "evaluate": "score a checkpoint on held-out data, or on benchmarks",
    "report": "draw runs on one HTML page, and find where their losses diverge",
    "plan": "check a launch, and estimate its memory and traffic, with no device",
    "verify": "shrink a launch, and compare its gradients with a serial run's",
    "fsdp2": "train a Hugging Face model as it is, from a YAML file",
    "doctor": "check the installation, each kernel and each collective",
    "bench": "measure speed on this machine",
    "upstream": "compare with a Megatron tree, or port a project's imports",
}


def _usage() -> str:
    commands = "".join(f"\n  {name:<12}{summary}" for name, summary in COMMANDS.items())
    return f"usage: megatron-npu COMMAND [--help] [FLAGS...]\n{commands}"


def _stdout_has_no_reader() -> bool:
    poller = select.poll()
    poller.register(1, select.POLLERR | select.POLLHUP)
    return bool(poller.poll(0))


@contextlib.contextmanager
def _ending_quietly_without_a_reader() -> Iterator[None]:
    """After `| head`, exit with the status of SIGPIPE. Letting that signal in would also hide a lost peer or worker."""
    try:
        try:
            yield
        except SystemExit:
            print(end="", flush=True)
            raise
        print(end="", flush=True)
    except BrokenPipeError:
        if not _stdout_has_no_reader():
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python flushes once more as it exits
        sys.exit(128 + signal.SIGPIPE)


@_ending_quietly_without_a_reader()
def main(argv: Sequence[str] | None = None) -> None:
    try:
        command, *flags = typed_words(argv) or ["--help"]
        if command in ("-h", "--help"):
            print(_usage())
        elif command == "--version":
            print(__version__)
        elif command in COMMANDS:
            with explaining_torch_import(), explaining_lack_of_memory():
                importlib.import_module(f"{__package__}.{command}").main(flags)
        else:
            raise ConfigError(f"unknown command {command!r}; use one of {', '.join(COMMANDS)}")
    except UserError as error:
        print_error(error)
        sys.exit(USER_ERROR_STATUS)
