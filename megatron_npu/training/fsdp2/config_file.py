"""Reads the settings from a YAML file and from `--section.key value` flags, which win."""

import difflib
import json
import math
import re
import types
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import options_of
from megatron_npu.training.fsdp2.settings import ALIASES, SECTIONS, Settings, TrainingSettings

_HINTS = {f"{name}.{key}": hint for name, cls in SECTIONS.items() for key, hint in typing.get_type_hints(cls).items()}
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)
_WANTED = {bool: "true or false", int: "a whole number", float: "a number, such as 0.5 or 1e-5"}
_NULLS = ("null", "none", "~")
_MERGE = "tag:yaml.org,2002:merge"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, since YAML's guesses are traps (`1e-5`, `010`, `no`): a key's type decides instead."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        return tag if kind is not yaml.ScalarNode or tag.endswith((":null", ":merge")) else self.DEFAULT_SCALAR_TAG

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in lines:
                    problem = f"{key.value!r} is given twice, first on line {lines[key.value]}"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node


def _load_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), _TextLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; give a YAML file first, then flags") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "YAML allows no tab there, so use spaces" if "'\\t'" in str(error.problem) else "correct the file"
        raise ConfigError(f"{path}{line}: {', '.join(filter(None, [error.context, error.problem]))}; {fix}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not YAML text ({str(error).splitlines()[0]}); save it as UTF-8") from None


def _file_values(path: Path) -> Iterator[tuple[str, Any]]:
    content = _load_yaml(path)
    if not isinstance(content, dict):
        found = "is empty" if content is None else f"holds {content!r:.40}"
        raise ConfigError(f"{path} {found}; it should have the sections {', '.join(SECTIONS)}, each with its keys")
    for section, keys in content.items():
        if isinstance(keys, dict) and section not in _HINTS:
            yield from ((f"{section}.{key}", value) for key, value in keys.items())
        elif section not in SECTIONS:
            yield str(section), keys
        elif keys is not None:
            raise ConfigError(f"{path}: the section {section} is {keys!r:.40}; write `key: value` lines under it")


def _flag_values(argv: Sequence[str]) -> Iterator[tuple[str, Any]]:
    flags: list[list[str]] = []
    for word in argv:
        if word.startswith("--"):
            flags.append(word[2:].split("=", 1))
        elif flags:
            flags[-1].append(word)
        else:
            raise ConfigError(f"{word!r} belongs to no flag; give one YAML file first, then --section.key value")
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
        except ValueError as error:
            raise ConfigError(f"{key} is not valid JSON ({error}); write it as JSON, in double quotes") from None
    if isinstance(value, dict) and dict in kinds:
        return value
    if list in kinds:
        items = value if isinstance(value, list) else [value]
        if all(isinstance(item, str) for item in items):
            return items
        raise ConfigError(f"{key} is {value!r:.60}; give a list of names, with quotes around one that has {{ or *")
    try:
        if isinstance(value, str):
            return _scalar(kinds[0], value.strip())
    except (ValueError, KeyError):
        pass
    found = "has no value" if value == [] else f"is {value!r:.60}"
    raise ConfigError(f"{key} {found}; give {_WANTED.get(kinds[0], 'one word or path')}")


def _describe_unknown(key: str) -> str:
    name = key.rpartition(".")[2]
    nearest = [known for known in _HINTS if known.endswith(f".{name}")] or difflib.get_close_matches(key, _HINTS, 1, 0)
    return f"unknown key {key}; the nearest valid one is {nearest[0]}, and --help lists all"


def read_settings(argv: Sequence[str]) -> Settings:
    """`argv` is a YAML file, flags, or the file and then flags. A null leaves a key at its default."""
    has_file = bool(argv) and not argv[0].startswith("--")
    given = [*_file_values(Path(argv[0])), *_flag_values(argv[1:])] if has_file else list(_flag_values(argv))
    sections: dict[str, dict[str, Any]] = {name: {} for name in SECTIONS}
    problems = []
    for key, value in {ALIASES.get(key, key): value for key, value in given}.items():
        if key not in _HINTS:
            problems.append(_describe_unknown(key))
        elif not (value is None or (isinstance(value, str) and value.lower() in _NULLS)):
            section, name = key.split(".")
            try:
                sections[section][name] = _typed(key, value)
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
