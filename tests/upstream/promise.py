"""Our public surface against its record, `public_surface.txt`. Run this module to record additions.

docs/forks.md says what is public. In the record, a name's line ends in its signature or in `= OTHER` if it is the same
as another; a class's members follow it, indented. A flag's line holds its commands, and then what it takes as JSON.
"""

import argparse
import ast
import contextlib
import dataclasses
import io
import json
import re
import sys
from pathlib import Path
from unittest import mock

from megatron_npu.tools import cli
from megatron_npu.tools.bench import BENCHMARKS
from megatron_npu.tools.upstream.package import imports_of, own_package, upstream_package
from megatron_npu.tools.upstream.report import compare_entries
from megatron_npu.tools.upstream.signatures import Signature
from megatron_npu.tools.upstream.surface import Entry, describe
from megatron_npu.training.arguments import FOREIGN_FLAGS

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RECORD = HERE / "public_surface.txt"
COMMAND = "python -m tests.upstream.promise"
_NAME_LINE = re.compile(r"(?P<indent> *)(?P<kind>class|def|module|value) (?P<name>[\w.]+)(?P<signature>\(.*)?")


@dataclasses.dataclass
class Surface:
    names: dict = dataclasses.field(default_factory=dict)  # dotted name -> Entry
    flags: dict = dataclasses.field(default_factory=dict)  # (command, flag) -> what it takes


def downstream_names():
    rows = [line.split() for line in (HERE / "downstream_names.txt").read_text().splitlines() if line[0] != "#"]
    return [f"{module}.{name}" for module, *names in rows for name in names]


def _exported_names(package):
    for name, path in package.paths.items():
        if path is not None and path.stem == "__init__" and not name.startswith("tools"):
            listed = package.module(name).defined.get("__all__")
            yield from (f"{name}.{item.value}".lstrip(".") for item in getattr(listed, "elts", ()))


def _shown_names():
    """Those that the docs, the examples and the entry script import or spell out."""
    pages = "\n".join(path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")))
    programs = [path.read_text() for path in (*ROOT.glob("p*train_gpt.py"), *(ROOT / "examples").rglob("*.py"))]
    programs += re.findall(r"^ *(from megatron_npu[\w.]* import (?:\([^)]*\)|.*))", pages, re.MULTILINE)
    names = re.findall(r"megatron_npu(?:\.\w+)+", pages)
    for tree in map(ast.parse, programs):
        nodes = list(ast.walk(tree))
        imported = dict(pair for node in nodes if isinstance(node, ast.ImportFrom) for pair in imports_of(node))
        uses = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)]
        names += [*imported.values(), *(f"{imported.get(node.value.id)}.{node.attr}" for node in uses)]
    return [name.removeprefix("megatron_npu.") for name in names if name.startswith("megatron_npu.")]


def _shared_names(upstream):
    for module in upstream.paths.keys() & own_package().paths.keys() - {""}:
        yield from (f"{module}.{name}" for name in upstream.module(module).public_names() if name[0] != "_")


def _parser_of(words):
    """The one that prints the command's help, or None if it has none; and what else the command printed."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        cli.main([*words, "--help"])
    return print_help.call_args and print_help.call_args.args[0], output.getvalue()


def parse_signature(text):
    """The inverse of a Signature's `str`."""
    return Signature.of(ast.parse(f"def function{text}: ...").body[0].args)


def _flags_of(words, outer=None):
    command, (parser, text) = "/".join(words), _parser_of(words)
    yield (command, "--help"), {}
    for section, keys in re.findall(r"^(\w+):\n((?:  .*\n)+)", text, re.MULTILINE):  # of a YAML file
        yield from (((command, f"--{section}.{key}"), {}) for key in re.findall(r"^  ([\w.]+)", keys, re.MULTILINE))
    if parser is None or (outer and parser.prog == outer.prog):
        return
    for action in parser._actions:
        for choice in () if action.option_strings else action.choices or ():
            yield from _flags_of([*words, choice], parser)
        for flag in set(action.option_strings) - {"-h", "--help"}:
            if action.dest == "foreign_flags":  # these may gain a meaning, so only being accepted is promised
                if command != "pretrain" or not FOREIGN_FLAGS.flags[flag].is_refused:
                    yield (command, flag), {}
            elif action.nargs == 0:
                yield (command, flag), {"switch": True}
            else:
                facts = {"default": action.default, "choices": action.choices and list(action.choices)}
                facts |= {"many": action.nargs in ("+", "*") or None, "required": action.required or None}
                given = {"switch": False, **{name: value for name, value in facts.items() if value is not None}}
                yield (command, flag), json.loads(json.dumps(given, default=str))


def present_surface(also=()):
    """What is public now; `also` holds names that are public for other reasons, such as having been recorded."""
    package = own_package()
    wanted = {*also, *downstream_names(), *_exported_names(package), *_shown_names()}
    names = {name: describe(found) for name in wanted if (found := package.find(name))}
    flags = dict(pair for command in cli.COMMANDS.keys() - {"bench"} for pair in _flags_of([command]))
    return Surface(names, flags | {(f"bench/{name}", "--help"): {} for name in BENCHMARKS})


def _line(name, entry, indent=""):
    return f"{indent}{entry.kind.replace('function', 'def')} {name}{entry.signature or ''}"


def to_text(surface):
    lines, first_names = [f"# The public surface. Do not edit: `{COMMAND}` records additions."], {}
    for name, entry in sorted(surface.names.items()):
        if entry.signature and (first := first_names.setdefault(id(entry), name)) != name:
            lines.append(f"{name} = {first}")
        else:
            lines += [_line(name, entry), *(_line(*member, "  ") for member in sorted(entry.members.items()))]
    commands = {}
    for (command, flag), facts in sorted(surface.flags.items()):
        commands.setdefault((flag, json.dumps(facts)), []).append(command)
    lines += [f"{flag} {','.join(names)} {facts}" for (flag, facts), names in sorted(commands.items())]
    return "\n".join([*lines, ""])


def from_text(text):
    surface, members = Surface(), {}
    for line in text.splitlines()[1:]:
        if line.startswith("-"):
            flag, commands, facts = line.split(" ", 2)
            surface.flags |= {(command, flag): json.loads(facts) for command in commands.split(",")}
        elif match := _NAME_LINE.fullmatch(line):
            signature = match["signature"] and parse_signature(match["signature"])
            entry = Entry(match["kind"].replace("def", "function"), signature)
            (members if match["indent"] else surface.names)[match["name"]] = entry
            members = members if match["indent"] else entry.members
        else:
            name, first = line.split(" = ")
            surface.names[name] = surface.names[first]
    return surface


def _flag_problem(old, new):
    if new is None:
        return "is gone"
    if old and new.get("switch") != old["switch"]:
        return "has changed between a switch and a flag with a value"
    if old and not old.get("required") and new.get("default") != old.get("default"):
        return f"defaults to {new.get('default')}, not {old.get('default')}"
    if old and (new.get("required", 0) > old.get("required", 0) or new.get("many", 0) < old.get("many", 0)):
        return "has become required, or takes only one value"
    lost = [choice for choice in old.get("choices", ()) if choice not in new.get("choices", [choice])]
    return f"no longer takes {lost}" if lost else None


def broken_promises(recorded, present):
    for name, entry in recorded.names.items():
        if (now := present.names.get(name)) is None:
            yield f"{name} is gone"
        elif entry.signature and now.kind == "value":
            yield f"{name} is no longer a {entry.kind}"
        else:
            for change in compare_entries("", name, entry, now):
                if change.kind not in ("added", "code"):
                    yield f"{change.name} {'is gone' if change.kind == 'missing' else change.detail}"
    for key, facts in recorded.flags.items():
        if problem := _flag_problem(facts, present.flags.get(key)):
            yield f"{' '.join(key)} {problem}"


def main():
    parser = argparse.ArgumentParser(COMMAND, description="Record the public surface, unless a promise is broken.")
    parser.add_argument("--upstream", type=Path, help="Also record each name that we share with this Megatron tree.")
    parser.add_argument("--unreleased", action="store_true", help="What has changed was in no release: record anyway.")
    args = parser.parse_args()
    recorded = from_text(RECORD.read_text()) if RECORD.exists() else Surface()
    shared = _shared_names(upstream_package(args.upstream)) if args.upstream else ()
    present = present_surface([*recorded.names, *shared])
    if broken := "\n".join(broken_promises(recorded, present)):
        print(broken)
        if not args.unreleased:
            sys.exit("Nothing was recorded: programs that use the above would break.")
    RECORD.write_text(to_text(present))
    print(f"recorded {len(present.names)} names and {len({flag for _, flag in present.flags})} flags")


if __name__ == "__main__":
    main()
