"""Check the installation, each op against its plain version and, under torchrun, each collective."""

import dataclasses
import os
import sys
from collections.abc import Sequence
from typing import Any

from megatron_npu.errors import ConfigError
from megatron_npu.options import option, parse_options
from megatron_npu.tools.doctor import versions

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@dataclasses.dataclass
class DoctorFlags:
    dtypes: list[str] = option(["bf16", "fp32"], "The dtypes in which to check the ops: bf16, fp16 or fp32.")
    distributed_timeout_minutes: float = option(2, "How long a rank waits for the others.", above=0)

    def __post_init__(self) -> None:
        if unknown := [name for name in self.dtypes if name not in _DTYPES]:
            raise ConfigError(f"--dtypes names {unknown[0]!r}; choose among {', '.join(_DTYPES)}")


def _say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def main(argv: Sequence[str] | None = None, **options: Any) -> None:
    """Exits with status 1 if a check fails. `cases=` replaces the ops to check."""
    flags = parse_options(DoctorFlags, "doctor", __doc__, argv)
    findings = list(versions.check_versions())
    _say("\n".join([versions.TABLE.heading().lstrip(), *map(versions.TABLE.row, findings)]))

    # Only now, since importing torch may fail.
    from megatron_npu.tools.doctor.checks import check_device

    findings += check_device([_DTYPES[name] for name in flags.dtypes], flags.distributed_timeout_minutes, **options)
    if failed := [finding.name for finding in findings if finding.problem]:
        _say(f"\n{len(failed)} of {len(findings)} checks FAILED: {'; '.join(dict.fromkeys(failed))}")
        sys.exit(1)
    _say(f"\nAll {len(findings)} checks passed.")
