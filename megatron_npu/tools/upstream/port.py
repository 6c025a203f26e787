"""`upstream port`: rewrite a project's imports, show the diff, and say what is left to do."""

import contextlib
import dataclasses
import difflib
import itertools
import os
import shutil
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path

from megatron_npu.errors import ConfigError, DataError
from megatron_npu.tools.upstream.internals import internals_used, may_use_internals
from megatron_npu.tools.upstream.leftovers import lacking_names, things_to_review
from megatron_npu.tools.upstream.package import own_package
from megatron_npu.tools.upstream.rewriting import OLD, ported
from megatron_npu.tools.upstream.sources import Source, python_files, read_source

_WIDTH = 116


@dataclasses.dataclass
class Port:
    files: int = 0
    changed: dict[Path, bytes] = dataclasses.field(default_factory=dict)
    diffs: list[str] = dataclasses.field(default_factory=list)
    lacking: list[str] = dataclasses.field(default_factory=list)
    to_review: list[str] = dataclasses.field(default_factory=list)
    left: list[str] = dataclasses.field(default_factory=list)
    internals: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # the places, by their advice


def plan_port(target: Path) -> Port:
    """Work out every change, and write nothing."""
    if not (target.is_dir() or target.is_file()):
        raise ConfigError(f"{target} does not exist; give the project's folder, or one Python file")
    root, paths = (target, list(python_files(target))) if target.is_dir() else (target.parent, [target])
    if not paths:
        raise ConfigError(f"{target} holds no Python files; give the project's folder")
    port = Port()
    copies = [path.parents[1] for path in map(Path.resolve, paths) if _is_megatron_itself(path)]
    port.left += [f"{copy}: it is Megatron itself; `upstream report` compares it with megatron_npu" for copy in copies]
    for path in (path for path in paths if not any(map(path.resolve().is_relative_to, copies))):
        try:
            if path.is_symlink() and path != target:
                if not path.resolve().is_relative_to(root.resolve()):
                    raise DataError("it links to a file outside the project")
                continue
            port.files += 1
            _plan_file(port, path, path.relative_to(root).as_posix())
        except DataError as error:
            port.left.append(f"{path}: {error}")
    return port


def _is_megatron_itself(path: Path) -> bool:
    """Unlike a project's own sub-package of that name."""
    return path.parts[-3:] == (OLD, "core", "parallel_state.py") and not (path.parents[2] / "__init__.py").exists()


def _plan_file(port: Port, path: Path, name: str) -> None:
    before = read_source(path)
    if OLD not in before.text and "mindspeed" not in before.text and not may_use_internals(before.text):
        return
    after = ported(before)
    if after.text != before.text:
        if before.text.encode(before.encoding) != path.read_bytes():
            raise DataError(f"writing it as {before.encoding} would change other characters; save it as UTF-8")
        port.changed[path] = after.text.encode(after.encoding)
        port.diffs.append("".join(_diff(before, after, name)))
    port.lacking += [f"{path}:{line}: {lacking}" for line, lacking in lacking_names(after.tree, own_package())]
    port.to_review += [f"{path}:{line}: {text}" for line, text in things_to_review(after.tree)]
    for (line, advice), uses in itertools.groupby(internals_used(after.tree), lambda use: (use.line, use.advice)):
        port.internals.setdefault(advice, []).append(f"{path}:{line}: {', '.join(use.name for use in uses)}")


def _diff(before: Source, after: Source, name: str) -> Iterator[str]:
    for line in difflib.unified_diff(before.lines, after.lines, f"a/{name}", f"b/{name}"):
        yield line if line.endswith(("\n", "\r")) else f"{line}\n\\ No newline at end of file\n"


def write_port(port: Port) -> None:
    """All new files are written beside the old before one is replaced, so a full disk changes nothing."""
    staged: dict[Path, Path] = {}
    try:
        for path, data in port.changed.items():
            if not os.access(path, os.W_OK):
                raise PermissionError(0, "it is read-only")
            real = path.resolve()
            with tempfile.NamedTemporaryFile(dir=real.parent, prefix=".port-", delete=False) as file:
                staged[real] = Path(file.name)
                file.write(data)
            with contextlib.suppress(AttributeError, PermissionError):  # root, as in a container, must not take it over
                os.chown(file.name, real.stat().st_uid, real.stat().st_gid)
            shutil.copymode(real, file.name)
        for path, temporary in staged.items():
            os.replace(temporary, path)
    except OSError as error:
        raise DataError(f"cannot write {path}: {error.strerror}; fix that and port again") from None
    finally:
        for temporary in staged.values():
            temporary.unlink(missing_ok=True)


def _advice_rows(port: Port) -> Iterator[str]:
    for advice, places in port.internals.items():
        yield from textwrap.wrap(advice, _WIDTH, break_on_hyphens=False)
        yield from (f"    {place}" for place in places)


def format_port(port: Port, written: bool) -> str:
    sections = {
        "Names that megatron_npu lacks, by their lines once ported": port.lacking,
        "Megatron's buffer and optimizer internals, and what to use instead": list(_advice_rows(port)),
        "To review": port.to_review,
        "Not ported": port.left,
    }
    lists = [f"\n{title}:\n" + "".join(f"  {row}\n" for row in rows) for title, rows in sections.items() if rows]
    outcome = "were rewritten" if written else "would change" + "; --write changes them" * bool(port.changed)
    return "".join([*port.diffs, *lists, f"\n{len(port.changed)} of {port.files} Python files {outcome}."]).lstrip("\n")
