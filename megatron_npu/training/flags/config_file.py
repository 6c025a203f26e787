"""Reads the settings from a YAML file and from `--section.key value` flags, which win."""

import json
import math
import os
import re
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from reprlib import repr as shown
from typing import Any

from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import misspelt, options_of, stray_word, typed_words
from megatron_npu.paths import shell_path
from megatron_npu.training.flags.fsdp2 import ALIASES, SECTIONS, Settings, TrainingSettings
from megatron_npu.training.flags.yaml_file import load_yaml

_HINTS = {f"{name}.{key}": hint for name, cls in SECTIONS.items() for key, hint in typing.get_type_hints(cls).items()}
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_WANTED = {bool: "true or false", int: "a whole number", float: "a number, such as 0.5 or 1e-5"}
_NULLS = ("null", "none", "~")
_MOST_PROBLEMS = 100
_PATHS = {f"{name}.{field.name}" for name, cls in SECTIONS.items() for field, spec in options_of(cls) if spec.path}


def _file_values(path: Path) -> Iterator[tuple[str, Any]]:
    content = load_yaml(path)
    if not isinstance(content, dict):
        found = "is empty" if content is None else f"holds {shown(content)}"
        raise ConfigError(f"{path} {found}; it should have the sections {', '.join(SECTIONS)}, each with its keys")
    for section, keys in content.items():
        if isinstance(keys, dict) and section not in _HINTS:
            yield from ((f"{section}.{key}", value) for key, value in keys.items())
        elif section not in SECTIONS:
            yield str(section), keys
        elif keys is not None:
            raise ConfigError(f"{path}: the section {section} is {shown(keys)}; write `key: value` lines under it")


def _flag_values(argv: Sequence[str]) -> Iterator[tuple[str, Any]]:
    flags: list[list[str]] = []
    for word in argv:
        if word.startswith("--"):
            flags.append(word[2:].split("=", 1))
        elif flags:
            flags[-1].append(word)
        else:
            raise stray_word(word, "give one YAML file first, then --section.key value")
    for key, *words in flags:
        key = key.replace("-", "_")
        if not words:
            yield key, "true" if bool in _members(_HINTS.get(key)) else []
        else:
            yield key, words if len(words) > 1 else words[0]


def _members(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def _scalar(kind: Any, text: str) -> Any:
    """Raises ValueError or KeyError."""
    if kind is bool:
        return _SWITCHES[text.lower()]
    if kind not in (int, float):
        return text
    if not math.isfinite(number := float(text)) or (kind is int and not number.is_integer()):
        raise ValueError(text)
    return kind(number)


def _typed(key: str, value: Any) -> Any:
    kinds = [typing.get_origin(member) or member for member in _members(_HINTS[key])]
    if isinstance(value, str) and list in kinds and re.match(r'\s*(\[|\{\s*["\'}])', value):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{key} is not valid JSON ({error}); write it as JSON, in double quotes") from None
    if isinstance(value, dict) and dict in kinds:
        return value
    if list in kinds:
        items = value if isinstance(value, list) else [value]
        if list[int] in _members(_HINTS[key]):
            if all(re.fullmatch(r"-?[0-9]{1,18}", str(item)) for item in items):
                return list(map(int, items))
            raise ConfigError(f"{key} is {shown(value)}; give a list of whole numbers")
        if all(isinstance(item, str) for item in items):
            return items
        raise ConfigError(f"{key} is {shown(value)}; give a list of names, with quotes around one that has {{ or *")
    try:
        if isinstance(value, str):
            return _scalar(kinds[0], value.strip())
    except (ValueError, KeyError):
        pass
    found = "has no value" if value == [] else f"is {shown(value)}"
    raise ConfigError(f"{key} {found}; give {_WANTED.get(kinds[0], 'one word or path')}")


def _with_shell_paths(value: Any, has_variables: bool) -> Any:
    if isinstance(value, dict) and "file_name" in value:
        names = value["file_name"]
        return value if isinstance(names, dict) else value | {"file_name": _with_shell_paths(names, has_variables)}
    if isinstance(value, list):
        return [shell_path(item, has_variables) if isinstance(item, str) else item for item in value]
    return shell_path(value, has_variables) if isinstance(value, str) else value


def _setting(key: str, value: Any, is_from_file: bool) -> Any:
    """No shell has seen the file, so its paths may hold variables."""
    value = _typed(key, value)
    try:
        return _with_shell_paths(value, is_from_file) if key in _PATHS else value
    except ValueError as error:
        raise ConfigError(f"{key}: {error}") from None


def _describe_unknown(key: str) -> str:
    by_name = {known.partition(".")[2]: known for known in _HINTS}
    meant = by_name.get(misspelt(key.rpartition(".")[2], by_name) or "")
    fix = f"the nearest valid one is {meant}, and --help lists all" if meant else "remove it, or see --help"
    return f"unknown key {key:.200}; {fix}"


def read_settings(argv: Sequence[str]) -> Settings:
    """`argv` is a YAML file, flags, or the file and then flags. A null leaves a key at its default."""
    words, from_file = typed_words(argv), {}
    if words and not words[0].startswith("--"):
        path = Path(os.path.expanduser(words.pop(0)))
        from_file = {ALIASES.get(key, key): value for key, value in _file_values(path)}
    from_flags = {ALIASES.get(key, key): value for key, value in _flag_values(words)}
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    problems: list[str] = []
    for key, value in (from_file | from_flags).items():
        if len(problems) >= _MOST_PROBLEMS:
            break
        if key not in _HINTS:
            problems.append(_describe_unknown(key))
        elif not (value is None or (isinstance(value, str) and value.lower() in _NULLS)):
            section, name = key.split(".")
            try:
                sections[section][name] = _setting(key, value, key not in from_flags)
            except ConfigError as error:
                problems += error.problems
    raise_config_problems(problems)
    if 0 <= (rate := sections["training"].get("lr", math.inf)) < TrainingSettings.min_lr:
        sections["training"].setdefault("min_lr", rate)
    return Settings(**{name: SECTIONS[name](**values) for name, values in sections.items()})


def describe_keys() -> str:
    lines = []
    for section, cls in SECTIONS.items():
        lines.append(f"\n{section}:")
        for field, spec in options_of(cls):
            default = getattr(cls(), field.name)
            shown = "" if default in (None, "") else f" Default: {json.dumps(default)}."
            lines.append(f"  {field.name:<38}{'No effect. ' + spec.help if spec.inert else spec.help + shown}")
    return "\n".join(lines)
