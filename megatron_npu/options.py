"""An option is declared once, as a dataclass field; its flag, type and help are generated from that."""

import argparse
import dataclasses
import difflib
import functools
import math
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn, TypeVar

from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.limits import MAY_BE_INFINITE, limit_of, past_limit
from megatron_npu.paths import shell_path, without_carriage_return

Config = TypeVar("Config")
REQUIRED: Any = dataclasses.MISSING


@dataclasses.dataclass(frozen=True)
class Option:
    help: str
    flags: tuple[str, ...]
    parse: Callable[[str], Any] | None
    least: float | None
    above: float | None
    most: float | None
    level: int
    inert: bool
    path: bool
    changes_model: bool


def option(
    default: Any,
    help: str,
    *,
    flags: Sequence[str] = (),
    parse: Callable[[str], Any] | None = None,
    least: float | None = None,
    above: float | None = None,
    most: float | None = None,
    level: int = 0,
    inert: bool = False,
    path: bool = False,
    changes_model: bool = True,
) -> Any:
    """A dataclass field that is also a flag.

    The flag is the field's name with hyphens (`--no-NAME` for a switch that is on by default), unless `flags` lists
    other spellings. `least`, `above` and `most` bound a number. `level` is the optimization level a feature is in.
    An `inert` option is accepted, cannot change a result and does nothing here; start-up lists those that are set.
    A `path` is read as a shell would read it. Sizes are bounded by their names too, in `limits.py`.

    `changes_model` means that with another value the same weights compute another function. Such an option is part of
    the model's `Architecture`. It is the default, except for an option that has a level or is inert.
    """
    changes_model = changes_model and not (level or inert)
    metadata = {"option": Option(help, tuple(flags), parse, least, above, most, level, inert, path, changes_model)}
    if isinstance(default, list):
        return dataclasses.field(default_factory=default.copy, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


# An option of a model's config that only says how the model is run or trained, and so may change on resuming.
run_option = functools.partial(option, changes_model=False)


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def options_of(*configs: Any) -> Iterator[tuple[dataclasses.Field[Any], Option]]:
    """The options of dataclasses, or of their instances."""
    fields = (field for config in configs for field in dataclasses.fields(config))
    return ((field, field.metadata["option"]) for field in fields if "option" in field.metadata)


def fields_by_name(*configs: Any) -> dict[str, dataclasses.Field[Any]]:
    """The options' fields. As in the parser, the first class that declares a name gives its flags."""
    return {field.name: field for field, _ in options_of(*reversed(configs))}


def flag_of_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def flags_of(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    negation = "no-" if field.default is True else ""
    return field.metadata["option"].flags or (flag_of_name(negation + field.name),)


def value_problems(config: Any, values: Any = None) -> Iterator[str]:
    """Options that are out of bounds or not among the choices: of an instance, or of a class with these `values`."""
    return (problem for _, problem in bad_values(config, values))


def bad_values(config: Any, values: Any = None) -> Iterator[tuple[dataclasses.Field[Any], str]]:
    """As `value_problems`, with the field of each."""
    hints = typing.get_type_hints(config if isinstance(config, type) else type(config))
    for field, spec in options_of(config):
        value, flag, hint = getattr(values or config, field.name), flags_of(field)[0], without_none(hints[field.name])
        if value is None:
            continue
        if typing.get_origin(hint) is Literal and value not in typing.get_args(hint):
            yield field, f"{flag} is {value!r}; use one of {', '.join(map(str, typing.get_args(hint)))}"
        if problem := past_limit(limit_of(field.name), value):
            yield field, f"{flag} {problem}"
            continue
        if value != value and spec.least is spec.above is None:
            yield field, f"{flag} is nan; give a number"
        if value in (math.inf, -math.inf) and field.name not in MAY_BE_INFINITE:
            yield field, f"{flag} is {value}; give a finite number"
            continue
        # Written as `not (ok)` so that NaN is out of bounds too.
        if spec.least is not None and not value >= spec.least:
            yield field, f"{flag} is {value}; use {spec.least} or more"
        if spec.above is not None and not value > spec.above:
            yield field, f"{flag} is {value}; use more than {spec.above}"
        if spec.most is not None and not value <= spec.most:
            yield field, f"{flag} is {value}; use {spec.most} or less"


def problems_of(args: argparse.Namespace, *checks: Callable[[argparse.Namespace], object]) -> Iterator[str]:
    """Runs every check, even after one has raised, so that one error can tell all that is wrong."""
    for check in checks:
        try:
            check(args)
        except ConfigError as error:
            yield from error.problems


def unbuilt(default: Any, nearest: str | None = None) -> Any:
    """A field of Megatron's for something that we lack. `unbuilt_problems` accepts only its default."""
    return dataclasses.field(default=default, kw_only=True, metadata={"unbuilt": nearest})


def unbuilt_problems(config: Any) -> Iterator[str]:
    for field in dataclasses.fields(config):
        if "unbuilt" in field.metadata and getattr(config, field.name) != field.default:
            nearest = f", and use {other}" if (other := field.metadata["unbuilt"]) else ""
            yield f"{field.name} is not supported; leave it at {field.default}{nearest}"


def above_level(config: Any, level: int, values: Any = None) -> dict[str, dataclasses.Field[Any]]:
    """The features that are on, in an instance or in `values`, though their optimization level is above `level`."""
    fields = (field for field, spec in options_of(config) if spec.level > level)
    return {field.name: field for field in fields if getattr(values or config, field.name) != off_value(field)}


def off_value(field: dataclasses.Field[Any]) -> Any:
    return False if isinstance(field.default, bool) else field.default


def describe_switched_off(level: int, fields: Iterable[dataclasses.Field[Any]]) -> str:
    return f"--optimization-level {level} turns off " + ", ".join(flag_of_name(field.name) for field in fields)


def typed_words(argv: Sequence[str] | None = None) -> list[str]:
    """The command line, without the carriage returns of a script that was saved on Windows."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words[-1:] == ["\r"]:  # after a backslash, it has cut off all the later lines
        raise ConfigError(
            "the command ends in a lone carriage return (\\r), so the shell may have left out its later lines; "
            "save the script with Unix line endings, as `dos2unix` does"
        )
    return [without_carriage_return(word) for word in words if word != "\r"]


def stray_word(word: str, fix: str) -> ConfigError:
    if re.match("-?[\u2010-\u2015\u2212\uff0d]", word):
        fix = "it starts with a dash as word processors write it, so type two plain hyphens"
    return ConfigError(f"{word!r} belongs to no flag; {fix}")


def misspelt(typed: str, names: Iterable[str]) -> str | None:
    """The name that `typed` is a typo of. It must be very close, since other programs have many flags that we lack."""

    def plain(name: str) -> str:
        return name[:200].lower().replace("_", "-").strip("-")

    word, known = plain(typed), {plain(name): name for name in names}
    for name in difflib.get_close_matches(word, known, 1):
        shared = sum(block.size for block in difflib.SequenceMatcher(None, word, name).get_matching_blocks())
        if (length := max(len(word), len(name))) - shared <= (length > 3) + (length > 9):
            return known[name]
    return next((name for key, name in known.items() if sorted(key.split("-")) == sorted(word.split("-"))), None)


class FlagParser(argparse.ArgumentParser):
    """An argparse parser that raises ConfigError, refuses abbreviations and suggests the nearest flag."""

    def __init__(self, prog: str | None = None, description: str | None = None, **kwargs: Any) -> None:
        super().__init__(prog=prog, description=description, **{"allow_abbrev": False, **kwargs})
        self._declared: dict[str, str] = {}  # each option's flag
        self.refused_flags: set[str] = set()

    def add_options(self, config_class: type, title: str, checks_choices: bool = True) -> None:
        """Add a flag for each option of a dataclass. A name that two classes share is one flag.

        Without `checks_choices`, a wrong choice is left for `value_problems` to report, along with all else.
        """
        group, hints = self.add_argument_group(title), typing.get_type_hints(config_class)
        for field, spec in options_of(config_class):
            if field.name not in self._declared:
                self._declared[field.name] = flags_of(field)[0]
                argument = _argument(field, spec, hints[field.name])
                if "choices" in argument and not checks_choices:
                    argument["metavar"] = "{" + ",".join(map(str, argument.pop("choices"))) + "}"
                group.add_argument(*flags_of(field), dest=field.name, **argument)

    def knows(self, flag: str) -> bool:
        return flag in self._option_string_actions

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        return super().parse_known_args(typed_words(args), namespace)

    def parse_flags(self, argv: Sequence[str] | None = None) -> argparse.Namespace:
        args, unknown = self.parse_known_args(argv)
        flags = [word.split("=")[0] for word in unknown if word.startswith("--")]
        if problems := [*map(self.describe_unknown, flags), *self._limit_problems(args)]:
            raise_config_problems([*problems, *self.known_problems(args)])
        if unknown:
            raise stray_word(unknown[0], "remove it, or put the flag it is for before it")
        return args

    def _limit_problems(self, args: argparse.Namespace) -> Iterator[str]:
        for name, flag in self._declared.items():
            if problem := past_limit(limit_of(name), getattr(args, name, None)):
                yield f"{flag} {problem}"

    def known_problems(self, args: argparse.Namespace) -> Iterable[str]:
        """What to report along with unknown flags, so that one edit can fix all."""
        return ()

    def typed_options(self, argv: Sequence[str] | None = None) -> set[str]:
        """The names of the options that the command line sets, even those that it sets to their defaults."""
        flags = (word.split("=")[0] for word in typed_words(argv))
        return {self._option_string_actions[flag].dest for flag in flags if flag in self._option_string_actions}

    def describe_unknown(self, flag: str) -> str:
        meant = misspelt(flag, self._option_string_actions)
        fix = f"did you mean {meant}?" if meant and meant not in self.refused_flags else "remove it, or see --help"
        return f"unknown flag {flag if flag.isprintable() else ascii(flag)}; {fix}"

    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}; see --help")


def from_flags(config_class: type[Config], args: argparse.Namespace, **overrides: Any) -> Config:
    """Build a dataclass from parsed flags."""
    values = {field.name: getattr(args, field.name) for field, _ in options_of(config_class)}
    return config_class(**{**values, **overrides})


def parse_options(
    flags_class: type[Config], command: str, description: str | None, argv: Sequence[str] | None
) -> Config:
    """The checked flags of a sub-command that has one class of options."""
    parser = FlagParser(f"megatron-npu {command}", description)
    parser.add_options(flags_class, command)
    args = parser.parse_flags(argv)
    raise_config_problems(value_problems(flags_class, args))
    return from_flags(flags_class, args)


def without_none(hint: Any) -> Any:
    if typing.get_origin(hint) in (typing.Union, types.UnionType):
        return next(member for member in typing.get_args(hint) if member is not type(None))
    return hint


def _argument(field: dataclasses.Field[Any], spec: Option, hint: Any) -> dict[str, Any]:
    hint, help = without_none(hint), ("No effect. " if spec.inert else "") + spec.help.replace("%", "%%")
    if hint is bool:
        return {"action": "store_false" if field.default else "store_true", "help": help}
    default = default_of(field)
    argument: dict[str, Any] = {"required": True} if default is REQUIRED else {"default": default}
    argument["help"] = help if default in (REQUIRED, None) else f"{help} Default: %(default)s."
    if spec.parse is not None:
        return {**argument, "type": spec.parse}
    if typing.get_origin(hint) is list:
        argument, hint = {**argument, "nargs": "+"}, typing.get_args(hint)[0]
    if spec.path:
        return {**argument, "type": _required_path if default is REQUIRED else _path}
    if typing.get_origin(hint) is Literal:
        choices = typing.get_args(hint)
        return {**argument, "choices": choices, "type": type(choices[0])}
    return {**argument, "type": hint}


def _path(text: str) -> str:
    try:
        return shell_path(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _required_path(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty, perhaps from a variable that is not set; give one")
    return _path(text)
