"""`megatron-npu report`: one self-contained HTML page from metrics files and logs. It imports no torch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import FlagParser, from_flags, option, value_problems
from megatron_npu.tools.report.comparison import compare
from megatron_npu.tools.report.page import render_page
from megatron_npu.tools.report.runs import default_labels, find_run, read_run
from megatron_npu.tools.report.summary import printable, summary_lines


@dataclasses.dataclass
class ReportFlags:
    output: str = option("report.html", "The page to write.", path=True)
    tolerance: float = option(
        0.001, "The largest relative difference between two runs' losses that counts as agreement.", least=0
    )
    labels: list[str] | None = option(None, "A name for each run. Default: the part of its path that tells it apart.")


class _Parser(FlagParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """argparse takes only the first group of positional words, but a run may also follow a flag."""
        parsed, rest = super().parse_known_args(args, namespace)
        parsed.runs += [word for word in rest if not word.startswith("-")]
        return parsed, [word for word in rest if word.startswith("-")]


def _write(output: Path, page: str) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {str(output)!r}: {error.strerror}; give another --output") from None


def main(argv: Sequence[str] | None = None) -> None:
    parser = _Parser("megatron-npu report", "Draw runs on one HTML page, and compare each with the first.")
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="A metrics file, a folder that holds one, or a log of megatron-npu, Megatron or MindSpeed-LLM.",
    )
    parser.add_options(ReportFlags, "report")
    args = parser.parse_flags(argv)
    raise_config_problems(value_problems(ReportFlags, args))
    flags, paths = from_flags(ReportFlags, args), [find_run(word) for word in args.runs]
    labels, output = flags.labels or default_labels(paths), Path(flags.output)
    if len(labels) != len(paths):
        raise ConfigError(f"--labels has {len(labels)} names for {len(paths)} runs; give one for each, after the runs")
    if output.exists() and any(output.samefile(path) for path in paths):
        raise ConfigError(f"--output {flags.output!r} is one of the runs, and would be overwritten; give another name")
    runs = [read_run(path, label) for path, label in zip(paths, labels, strict=True)]
    comparisons = [compare(runs[0], run) for run in runs[1:]]
    summary = summary_lines(runs, comparisons, flags.tolerance)
    _write(output, render_page(runs, comparisons, flags.tolerance, summary))
    print(*summary, printable(f"wrote {output}"), sep="\n")
