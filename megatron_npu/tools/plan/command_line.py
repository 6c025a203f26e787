"""The command line of `plan` and `verify`: their own flags, perhaps an entry script, and the flags of the launch."""

import argparse
import dataclasses
import itertools
import os
from collections.abc import Callable, Sequence
from typing import TypeVar

from megatron_npu.errors import ConfigError
from megatron_npu.options import FlagParser, typed_words
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.plan.script import Script, study_script
from megatron_npu.training.arguments import build_parser

Result = TypeVar("Result")
_HELP = ("-h", "--help")
_ABOUT_THE_REST = (
    "FLAGS are those of `megatron-npu pretrain`. SCRIPT.py is an entry script of your own, as you give it to torchrun. "
    "It is executed as far as its call of pretrain, and FLAGS may then hold the flags that it adds. "
    "Words after `--` always go to the launch."
)


@dataclasses.dataclass(frozen=True)
class CommandLine:
    own: argparse.Namespace  # the values of the command's own flags
    script: str | None
    words: tuple[str, ...]  # the flags of the launch
    own_after_script: frozenset[str]  # flags that the command has taken, though torchrun would have passed them on

    def study(self, study: Callable[[Launch], Result]) -> Result:
        """Calls `study` with the launch. If there is a script, this runs it."""
        world_size = self.own.world_size
        if self.script is None:
            return study(Launch(self.words, world_size))

        def with_script(script: Script) -> Result:
            declared = {flag for action in script.own_flags for flag in action.option_strings}
            if shared := sorted(declared & self.own_after_script):
                raise ConfigError(
                    f"both this command and {script.path} have {' and '.join(shared)}; put this command's flags before "
                    "the script, and `--` between the script and its flags"
                )
            return study(Launch(tuple(script.job.argv or ()), world_size, script))

        return study_script(self.script, self.words, world_size or 1, with_script)


def read_command_line(command: str, description: str, flags_class: type, argv: Sequence[str] | None) -> CommandLine:
    """For `--help` it prints the help, with the script's own flags, and exits."""
    usage = "%(prog)s [OPTIONS] [SCRIPT.py] FLAGS..."
    parser = FlagParser(f"megatron-npu {command}", f"{description} {_ABOUT_THE_REST}", usage=usage)
    parser.add_options(flags_class, command)
    words = typed_words(argv)
    head = list(itertools.takewhile(lambda word: word != "--", words))
    own, rest = parser.parse_known_args([word for word in head if word not in _HELP])
    rest += words[len(head) + 1 :]
    script = _script_among(rest)
    if any(word in _HELP for word in head):
        parser.print_help()
        if script is not None:
            print(f"\n{study_script(script, rest[1:], 1, _describe_own_flags)}", end="")
        parser.exit()
    if script is None:
        return CommandLine(own, None, tuple(rest), frozenset())
    later = (word.split("=")[0] for word in head[words.index(rest[0]) :])
    return CommandLine(own, script, tuple(rest[1:]), frozenset(filter(parser.knows, later)))


def _script_among(words: list[str]) -> str | None:
    """Only the first word can be the script. Any later word that ends in .py may be the value of a flag."""
    if not words or words[0].startswith("-"):
        _refuse_misplaced_script(words)
        return None
    path = os.path.expanduser(words[0])
    if path.endswith((".sh", ".bash")):
        raise ConfigError(f"{path} is a shell script; inside it, put this command in place of torchrun and its flags")
    if os.path.isfile(path):
        return path
    if path.endswith(".py") or os.path.isdir(path):
        raise ConfigError(f"{path} is not a file; give the path of the Python script that you give to torchrun")
    return None  # the parser of the launch reports the stray word


def _refuse_misplaced_script(words: list[str]) -> None:
    if not any(word.endswith(".py") for word in words):
        return
    _, unknown = build_parser().parse_known_args(words)
    for before, word in itertools.pairwise(words):
        is_value = before in unknown and before.startswith("-") and "=" not in before
        if word.endswith(".py") and word in unknown and not (is_value or word.startswith("-")):
            raise ConfigError(
                f"{word} must come before the flags of the launch; put it first, and give --world-size in place of "
                "torchrun's flags"
            )


def _describe_own_flags(script: Script) -> str:
    formatter = argparse.HelpFormatter(script.path)
    formatter.start_section(f"flags that {script.path} adds")
    formatter.add_arguments(script.own_flags)
    formatter.end_section()
    return formatter.format_help()
