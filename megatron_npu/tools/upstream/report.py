"""`upstream report`: how our surface differs from a Megatron tree's, and what changed between two such trees."""

import ast
import collections
import dataclasses
import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from megatron_npu.errors import ConfigError
from megatron_npu.tools.upstream.package import Definition, Package, own_package, upstream_package
from megatron_npu.tools.upstream.signatures import breaks
from megatron_npu.tools.upstream.surface import Entry, describe

_AGAINST_US = {
    "missing": "missing here",
    "signature": "with another signature here",
    "default": "with another default here",
    "added": "added here",
}
_SINCE = {
    "missing": "removed",
    "signature": "with a new signature",
    "default": "with a new default",
    "added": "added",
    "code": "with new code",
}
_BUSIEST_MODULES = 8


@dataclasses.dataclass(frozen=True)
class Difference:
    kind: str  # "missing", "added", "signature", "default" or "code"
    module: str
    name: str  # empty for the module itself
    detail: str = ""


def compare_entries(module: str, name: str, old: Entry, new: Entry) -> Iterator[Difference]:
    if old.signature is not None and new.signature is not None:
        yield from (Difference(kind, module, name, text) for kind, text in breaks(old.signature, new.signature))
        if extra := [argument for argument in new.signature.defaults if argument not in old.signature.defaults]:
            yield Difference("added", module, name, f"takes {', '.join(extra)}")
    elif old.kind != new.kind and new.kind != "value":  # a value may be anything, a class from elsewhere too
        yield Difference("signature", module, name, f"is a {new.kind}, not a {old.kind}")
    if old.kind == new.kind and old.code != new.code:
        yield Difference("code", module, name)
    if old.kind == new.kind == "class":
        for member, entry in old.members.items():
            if member in new.members:
                yield from compare_entries(module, f"{name}.{member}", entry, new.members[member])
            elif member not in new.implicit:
                yield Difference("missing", module, f"{name}.{member}", str(entry.signature or ""))
        for member, entry in new.members.items():
            if member not in old.members and member not in old.implicit:
                yield Difference("added", module, f"{name}.{member}", str(entry.signature or ""))


def compare_packages(old: Package, new: Package, modules: Iterable[str]) -> Iterator[Difference]:
    """Each definition is compared once, however many modules export it."""
    compared: set[tuple[Definition, Definition]] = set()
    # Packages come last, so that a difference is told where the name is defined.
    for module in sorted(modules, key=lambda name: (getattr(old.module(name), "is_package", False), name)):
        before, after = old.module(module), new.module(module)
        if module in old.unread or module in new.unread:
            continue
        if before is None or after is None:
            yield from [Difference("added" if after else "missing", module, "")] if before or after else []
            continue
        for name in dict.fromkeys([*before.public_names(), *after.public_names()]):
            first, second = before.find(name), after.find(name)
            if first and second and (first, second) not in compared:
                compared.add((first, second))
                yield from compare_entries(module, name, describe(first), describe(second))
            elif not (first and second) and (found := first or second):
                yield Difference("missing" if first else "added", module, name, str(describe(found).signature or ""))


def _version(package: Package) -> str | None:
    found = [package.find(f"core.package_info.{part}") for part in ("MAJOR", "MINOR", "PATCH")]
    numbers = [str(part.node.value) for part in found if part and isinstance(part.node, ast.Constant)]
    return ".".join(numbers) if len(numbers) == 3 else None


def _rows(differences: Iterable[Difference], kinds: Iterable[str]) -> dict[str, list[dict[str, str]]]:
    ordered = sorted(differences, key=lambda difference: difference.module)
    return {
        kind: [{"module": row.module, "name": row.name, "detail": row.detail} for row in ordered if row.kind == kind]
        for kind in kinds
    }


def build_report(path: Path, since: Path | None = None, only: Iterable[str] = ()) -> dict[str, Any]:
    """What `--json` prints. `only` keeps the modules at or under these names."""
    ours, theirs, old = own_package(), upstream_package(path), upstream_package(since) if since else None
    prefixes = tuple(f"{name.removeprefix('megatron.').removeprefix('megatron_npu.')}." for name in only) or ("",)
    known = {name for name in (*theirs.paths, *(old.paths if old else ())) if name and f"{name}.".startswith(prefixes)}
    if not known:
        raise ConfigError(f"{path} has no module {' or '.join(only)}; give --only a name such as core.transformer")
    present = known & theirs.paths.keys()
    mirrored = present & ours.paths.keys()
    report: dict[str, Any] = {
        "path": str(theirs.root),
        "version": _version(theirs),
        "mirrored_modules": sorted(mirrored),
        "missing_modules": sorted(present - mirrored),
        **_rows(compare_packages(theirs, ours, mirrored), _AGAINST_US),
    }
    if old is not None:
        changes = _rows(compare_packages(old, theirs, known & ours.paths.keys()), _SINCE)
        for row in (row for rows in changes.values() for row in rows):
            row["ours"] = "present" if _has(ours, row["module"], row["name"]) else "absent"
        changes["removed"] = changes.pop("missing")
        report["since"] = {"path": str(old.root), "version": _version(old), **changes}
    return {**report, "unread": [problem for tree in (theirs, old, ours) if tree for problem in tree.unread.values()]}


def _has(package: Package, module: str, name: str) -> bool:
    first, _, member = name.partition(".")
    found = package.find(f"{module}.{first}".rstrip("."))
    return found is not None and (not member or member in {*describe(found).members, *describe(found).implicit})


def _summary(rows: dict[str, Any], titles: dict[str, str]) -> Iterator[str]:
    for kind, title in titles.items():
        yield f"  {len({(row['module'], row['name']) for row in rows[kind]}):5d} names {title}"
    counts = collections.Counter(row["module"] for kind in titles if kind != "added" for row in rows[kind])
    if counts:
        busiest = ", ".join(f"{module} ({count})" for module, count in counts.most_common(_BUSIEST_MODULES))
        yield textwrap.fill(f"Most differences: {busiest}", 118, initial_indent="  ", subsequent_indent="    ")


def _details(rows: dict[str, Any], titles: dict[str, str]) -> Iterator[str]:
    for kind, title in titles.items():
        yield from [f"\nNames {title}:"] if rows[kind] else []
        for row in rows[kind]:
            detail = row["detail"] if row["detail"][:1] in "(" else f": {row['detail']}"
            absent = "  [not here]" if row.get("ours") == "absent" else ""
            yield f"  {'.'.join(filter(None, (row['module'], row['name'])))}{detail}{absent}"


def report_lines(report: dict[str, Any], details: bool) -> Iterator[str]:
    mirrored, missing = len(report["mirrored_modules"]), len(report["missing_modules"])
    yield f"Megatron {report['version'] or '(no version found)'} at {report['path']}"
    yield f"We mirror {mirrored} of its {mirrored + missing} modules. In those:"
    yield from _summary(report, _AGAINST_US)
    if since := report.get("since"):
        since = {**since, "missing": since["removed"]}
        yield f"What upstream changed in the modules that we mirror, since {since['version'] or since['path']}:"
        yield from _summary(since, _SINCE)
    yield from (f"Not compared: {problem}" for problem in report["unread"])
    if not details:
        yield "--details lists the names; --only MODULE narrows the report."
    elif since:
        yield from _details(since, _SINCE)
    else:
        yield from _details(report, _AGAINST_US)
        yield from ["\nModules missing here:", *(f"  {name}" for name in report["missing_modules"])] if missing else []
