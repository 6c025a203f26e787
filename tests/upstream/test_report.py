"""`upstream report`, on small trees that must not be run, and its reader against Python's own view of our package."""

import importlib
import inspect
import json

import pytest

from megatron_npu.tools import cli
from megatron_npu.tools.upstream.package import own_package
from megatron_npu.tools.upstream.signatures import breaks
from megatron_npu.tools.upstream.surface import describe
from tests.upstream.promise import parse_signature

OLD = {
    "core/__init__.py": "raise SystemExit('this was run')\nfrom .timers import Timers, Gone\nfrom .enums import *\n",
    "core/package_info.py": "MAJOR = 0\nMINOR = 3\nPATCH = 1\n",
    "core/enums.py": "import enum\nclass ModelType(enum.Enum):\n    encoder_or_decoder = 1\n    retro = 3\n",
    "core/elsewhere.py": "class Base:\n    def inherited(self, x=1): ...\n    def reset(self): ...\n",
    "core/timers.py": """
from .elsewhere import Base
try:
    LEVEL = True
except ImportError:
    LEVEL = False
class Gone: ...
class Timer(Base):
    def __init__(self, name): ...
    def start(self, barrier=LEVEL): return 1
    def stop(self, barrier=False): return 1
    def _private(self): ...
class Timers:
    def __init__(self, log_option, log_level): ...
""",
    "core/packed_seq_params.py": """
from dataclasses import dataclass, field
@dataclass
class Base:
    qkv_format: str = field(default="thd")
    computed: int = field(init=False)
@dataclass
class PackedSeqParams(Base):
    cu_seqlens_q: int = None
    _: KW_ONLY
    total: int = 0
""",
    "core/utils.py": "def broken(:\n",
}
NEW = {
    **OLD,
    "core/elsewhere.py": OLD["core/elsewhere.py"] + "def unmirrored(): ...\n",
    "core/timers.py": OLD["core/timers.py"]
    .replace("class Gone: ...", "def fresh(a, *, b=2): ...")
    .replace("barrier=LEVEL): return 1", "barrier=False):\n        'Only a docstring is new.'\n        return 1")
    .replace("barrier=False): return 1", "barrier=False): return 2")
    .replace("self, name", "self, name, unit"),
}


def write_tree(root, files):
    for name, text in files.items():
        (root / "megatron" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "megatron" / name).write_text(text)
    return root


def report(capsys, *argv):
    cli.main(["upstream", "report", *map(str, argv)])
    return capsys.readouterr().out


def rows(section):
    return {f"{row['module']}.{row['name']} {row['detail']}".removeprefix("core.").strip() for row in section}


@pytest.mark.parametrize("inner", ["", "megatron", "megatron/core"])
def test_the_report_follows_exports_bases_and_fields(tmp_path, capsys, inner):
    found = json.loads(report(capsys, write_tree(tmp_path, OLD) / inner, "--json"))
    assert (found["version"], found["missing_modules"]) == ("0.3.1", ["core.elsewhere"])
    assert rows(found["missing"]) == {
        *("Gone ()", "ModelType", "enums.ModelType.retro", "timers.Gone ()", "timers.LEVEL"),
        *("timers.Timer.inherited (x=1)", "packed_seq_params.Base (qkv_format='thd')"),
        "packed_seq_params.PackedSeqParams.computed",
    }
    assert rows(found["signature"]) == {
        "timers.Timers argument 1 is log_level, not log_option",
        "packed_seq_params.PackedSeqParams lacks total",
    }
    assert rows(found["default"]) == {
        "timers.Timer.start barrier defaults to False, not True",
        "packed_seq_params.PackedSeqParams qkv_format defaults to None, not 'thd'",
    }
    assert "timers.Timer.active_time ()" in rows(found["added"])
    assert len(found["unread"]) == 1 and "utils.py: it does not parse: line 1" in found["unread"][0]


def test_since_tells_what_upstream_changed_in_our_modules(tmp_path, capsys):
    trees = write_tree(tmp_path / "new", NEW), "--since", write_tree(tmp_path / "old", OLD)
    since = json.loads(report(capsys, *trees, "--json"))["since"]
    assert {kind: rows(since[kind]) for kind in ("removed", "added", "signature", "default", "code")} == {
        "removed": {"Gone ()", "timers.Gone ()"},
        "added": {"timers.fresh (a, *, b=2)", "timers.Timer takes unit"},
        "signature": {"timers.Timer requires unit"},
        "default": {"timers.Timer.start barrier defaults to False, not True"},
        "code": {"timers.Timer.stop"},
    }
    summary = report(capsys, *trees)
    assert "2 names removed" in summary and "fresh" not in summary and len(summary.splitlines()) < 22
    details = report(capsys, *trees, "--details", "--only", "megatron.core.timers")
    assert "  core.timers.fresh(a, *, b=2)  [not here]\n" in details and "  core.timers.Timer.stop\n" in details
    assert "core.Gone" not in details


@pytest.mark.parametrize(("argv", "message"), [([], "holds no megatron/core"), (["--since"], "expected one")])
def test_a_wrong_call_is_a_users_mistake(tmp_path, capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        report(capsys, tmp_path, *argv)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("(a, b=1)", "(a, b=1.0, c=None, *, d=2)", True),
        ("(a, b)", "(a, b=1)", True),
        ("(a, /, *, b=1)", "(renamed, b=1)", True),
        ("(a, b=1)", "(*args, **kwargs)", True),
        ("(a)", "(renamed)", False),
        ("(a)", "(a, /)", False),
        ("(a, b=1)", "(a, b=10)", False),
        ("(a, b=1)", "(a, b)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a, b=1)", "(a, c=0, b=1)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, **kwargs)", "(a)", False),
    ],
)
def test_which_changes_break_a_caller(old, new, is_compatible):
    assert str(parse_signature(old)) == old and str(parse_signature(new)) == new
    assert (not list(breaks(parse_signature(old), parse_signature(new)))) == is_compatible


@pytest.mark.parametrize("name", ["core", "core.transformer", "core.optimizer", "core.pipeline_parallel.schedules"])
def test_the_reader_agrees_with_python(name):
    module, compared = importlib.import_module(f"megatron_npu.{name}"), 0
    functions = [name for name, _ in inspect.getmembers(module, inspect.isfunction) if name[0] != "_"]
    for export in getattr(module, "__all__", functions):
        entry, real = describe(own_package().find(f"{name}.{export}")), getattr(module, export)
        assert all(hasattr(real, member) for member, part in entry.members.items() if part.kind == "function")
        if callable(real):
            parameters = [p for p in inspect.signature(real).parameters.values() if "VAR_" not in p.kind.name]
            required = {name: default is None for name, default in entry.signature.defaults.items()}
            assert required == {p.name: p.default is p.empty for p in parameters}, export
            compared += 1
    assert compared >= 4
