"""Writes docs/flags.md from the options in the code. Run it after changing one: python docs/write_flags.py"""

import dataclasses
import itertools
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from megatron_npu.options import REQUIRED, Option, flags_of, options_of, without_none
from megatron_npu.tools import preprocess
from megatron_npu.training import arguments
from megatron_npu.training.flags.foreign import ForeignFlag, ForeignFlags
from megatron_npu.training.tokenizer import TokenizerConfig

PAGE = Path(__file__).with_name("flags.md")
INTRODUCTION = """# Flags

The flags of `pretrain`, which `plan` and `verify` take too, and of [`preprocess`](#preprocess). `python
docs/write_flags.py` writes this page from the code. The other commands list theirs with `--help`.

A flag is honoured, [has no effect](#no-effect) and is listed so at start-up, or is [refused](#refused) by name. Given
twice, the last wins. Abbreviations are refused. An `--optimization-level` below a flag's level turns it off.
"""


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|").replace("<", "\\<").replace("*", "\\*") for cell in cells) + " |"


def _table(title: str, header: tuple[str, ...], rows: list[str]) -> Iterator[str]:
    if rows:
        yield "\n".join([title, "", _row(*header), "|---" * len(header) + "|", *rows, ""])


def _names(field: dataclasses.Field[Any]) -> str:
    return ", ".join(f"`{flag}`" for flag in flags_of(field))


def _option_row(field: dataclasses.Field[Any], spec: Option, hint: Any) -> str:
    default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    if default is REQUIRED or field.name in arguments.REQUIRED_OPTIONS:
        default = "required"
    elif isinstance(default, list):
        default = " ".join(map(str, default))
    help = spec.help
    if typing.get_origin(hint) is Literal:
        help += " One of " + ", ".join(f"`{choice}`" for choice in typing.get_args(hint)) + "."
    help += f" Level {spec.level}." if spec.level else ""
    return _row(_names(field), "switch" if hint is bool else "" if default is None else str(default), help)


def _foreign_rows(flags: list[ForeignFlag]) -> list[str]:
    def name(flag: ForeignFlag) -> str:
        return f"`{flag.name}`" + (f" (unless {' or '.join(flag.harmless_values)})" if flag.harmless_values else "")

    rows = itertools.groupby(flags, lambda flag: flag.text)
    return [_row(", ".join(map(name, alike)), f"{text}.") for text, alike in rows]


def _command(groups: dict[type, str], foreign: ForeignFlags, heading: str) -> Iterator[str]:
    seen, inert = set(), []
    for group, title in groups.items():
        hints, rows = typing.get_type_hints(group), []
        for field, spec in options_of(group):
            if field.name in seen:
                continue
            seen.add(field.name)
            if spec.inert:
                inert.append(_row(_names(field), spec.help))
            else:
                rows.append(_option_row(field, spec, without_none(hints[field.name])))
        yield from _table(f"{heading} {title[0].upper()}{title[1:]}", ("Flag", "Default", "Meaning"), rows)
    ignored, refused = ([flag for flag in foreign.flags.values() if flag.is_refused == kind] for kind in (False, True))
    yield from _table(f"{heading} No effect", ("Flags", "Why"), inert + _foreign_rows(ignored))
    yield from _table(f"{heading} Refused", ("Flags", "The nearest is"), _foreign_rows(refused))


def render() -> str:
    own_groups = {group: title for group, title in preprocess.OPTION_GROUPS.items() if group is not TokenizerConfig}
    return "\n".join(
        [
            INTRODUCTION,
            *_command(arguments.OPTION_GROUPS, arguments.FOREIGN_FLAGS, "##"),
            "## Preprocess\n\nIt takes the [tokenizer's flags](#tokenizer), and these.\n",
            *_command(own_groups, preprocess.FOREIGN_FLAGS, "###"),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
