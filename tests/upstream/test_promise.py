"""A program written against a release keeps working in every later one."""

import pkgutil
import warnings

import pytest

from tests.upstream.promise import COMMAND, RECORD, broken_promises, from_text, present_surface, to_text


@pytest.fixture(scope="module")
def present():
    return present_surface(from_text(RECORD.read_text()).names)


def test_nothing_public_is_removed_or_changed_incompatibly(present):
    broken = "\n".join(broken_promises(from_text(RECORD.read_text()), present))
    assert not broken, (
        f"{broken}\nKeep the old form working beside the new one, and record additions with `{COMMAND}`. "
        "If the old form was in no release, add --unreleased."
    )
    if to_text(present) != RECORD.read_text():
        warnings.warn(f"the public surface has grown; record it with `{COMMAND}`", stacklevel=1)


def test_every_recorded_name_can_be_imported():
    """The surface is read from the source. A re-export by `*` inside an import circle would be empty at run time."""
    for name in from_text(RECORD.read_text()).names:
        module, _, attribute = f"megatron_npu.{name}".rpartition(".")
        assert hasattr(pkgutil.resolve_name(module), attribute) or pkgutil.resolve_name(f"{module}.{attribute}")


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        ("def core.utils.removed()", "core.utils.removed is gone"),
        ("def core.utils.get_model_config(net)", "core.utils.get_model_config lacks net"),
        ("class core.Timers(log_level, log_option)\n  def removed()", "core.Timers.removed is gone"),
        ("class core.Timers(log_level, log_option='max')", "core.Timers requires log_option"),
        ("class core.ModelParallelConfig(*, bf16=True)", "core.ModelParallelConfig bf16 defaults to False, not True"),
        ("--help removed {}", "removed --help is gone"),
        ('--removed upstream/port {"switch": true}', "upstream/port --removed is gone"),
        ('--seed pretrain {"switch": false, "default": 1}', "pretrain --seed defaults to 1234, not 1"),
        ('--seed pretrain {"switch": true}', "pretrain --seed has changed between a switch and a flag with a value"),
    ],
)
def test_the_guard_notices(present, record, problem):
    assert problem in broken_promises(from_text(f"#\n{record}"), present)
