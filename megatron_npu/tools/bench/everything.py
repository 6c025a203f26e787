"""Run every benchmark on the present device, and write one table and one chart."""

import dataclasses
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from megatron_npu.core import device
from megatron_npu.errors import ConfigError
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench.measure import Figure, WorkloadFlags, figure_rows, print_table

# Each command, and the devices that it needs.
RUNS = {
    "step": 1,
    "step --ranks 2": 2,
    "tune": 1,
    "fsdp2": 2,
    "overlap": 2,
    "overlap --paired": 2,
    "ring": 2,
    "experts": 1,
    "pipeline": 2,
    "optimizer": 1,
    "scaling": 1,
}
_MET, _MISSED = "#2166ac", "#d6604d"


@dataclasses.dataclass
class EverythingFlags(WorkloadFlags):
    output_dir: str = option("outputs/bench", "The folder for benchmarks.md and benchmarks.png.", path=True)
    only: list[str] | None = option(None, "The benchmarks to run. Default: all.")


def _run(command: str, flags: EverythingFlags) -> list[Figure] | None:
    """Runs a benchmark in its own process, since some change their network namespace. None if it fails."""
    print(f"\n== megatron-npu bench {command}", flush=True)
    shared = [f"--rounds={flags.rounds}", *["--bf16"] * flags.bf16, *[f"--model={flags.model}"] * bool(flags.model)]
    with tempfile.NamedTemporaryFile() as file:
        words = [sys.executable, "-m", "megatron_npu", "bench", *command.split(), *shared, f"--json={file.name}"]
        failed = subprocess.run(words, check=False).returncode
        return None if failed else [Figure(**figure) for figure in json.loads(Path(file.name).read_text())]


def _draw(figures: Sequence[Figure], title: str, path: Path) -> None:
    from matplotlib.figure import Figure as Picture

    picture = Picture(figsize=(9, 0.27 * len(figures) + 1), layout="constrained")
    axes, names = picture.subplots(), [figure.name for figure in figures]
    axes.barh(names, [f.value for f in figures], color=[_MET if f.is_met else _MISSED for f in figures])
    axes.secondary_yaxis("right").set_ticks(range(len(figures)), [f"{figure.value:.2f}" for figure in figures])
    axes.scatter([figure.target for figure in figures], names, marker="|", s=220, color="black", zorder=3)
    axes.invert_yaxis()
    axes.set_xlabel("ratio; the tick is the target, and red misses it")
    axes.spines[["top", "right"]].set_visible(False)
    picture.suptitle(title, fontsize=10)
    picture.savefig(path, dpi=100)


def write_report(figures: Sequence[Figure], title: str, folder: Path) -> None:
    rows = figure_rows(figures)
    print(f"\n{title}")
    print_table(rows)
    lines = (f"| {' | '.join(row)} |\n" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]))
    (folder / "benchmarks.md").write_text(f"{title}\n\n{''.join(lines)}")
    print(f"wrote {folder / 'benchmarks.md'}")
    if importlib.util.find_spec("matplotlib") is None:
        print("no chart, which needs `pip install matplotlib`")
    elif figures:
        _draw(figures, title, folder / "benchmarks.png")
        print(f"wrote {folder / 'benchmarks.png'}")


def main(argv: Sequence[str]) -> None:
    flags = parse_options(EverythingFlags, "bench", __doc__, argv)
    names = dict.fromkeys(command.split()[0] for command in RUNS)
    if unknown := set(flags.only or ()).difference(names):
        raise ConfigError(f"--only has {', '.join(sorted(unknown))}; choose among {', '.join(names)}")
    try:
        Path(flags.output_dir).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot write to --output-dir {flags.output_dir}: {error}; name another") from error
    results = {}
    for command, devices in RUNS.items():
        if device.is_accelerator() and devices > device.device_count():
            print(f"\n== leaving out `bench {command}`, which needs {devices} devices")
        elif command.split()[0] in (flags.only or names):
            results[command] = _run(command, flags)
    figures = [figure for found in results.values() for figure in found or ()]
    write_report(figures, f"{flags.platform}, {flags.rounds} rounds", Path(flags.output_dir))
    flags.record(figures)
    if failed := [command for command, found in results.items() if found is None]:
        sys.exit(f"these did not finish, for the reasons above: {', '.join(failed)}")
