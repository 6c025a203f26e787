"""Where a step's time goes, from a trace of the device's kernels, or on a CPU of torch's ops."""

import collections
import csv
import json
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

from megatron_npu.core import device

# Where spans overlap, the time goes to the first of their kinds.
KINDS = ATTENTION, MATMUL, REST, COLLECTIVES = "attention", "matmul", "the rest", "collectives alone"
IDLE = "idle"
_PATTERNS = [
    (COLLECTIVES, r"^(nccl|hcom_|hccl|gloo:)"),
    (REST, r"^triton_(poi|red|per|for)_"),  # the compiler names these after nearby ops, matmuls too
    (ATTENTION, r"attention|flash|fmha|sdpa|dot_do_o|convert_dq|CausalInBlocks"),
    (MATMUL, r"gemm|gemv|nvjet|cublas|matmul|^triton_tem_|^aten::(_grouped_|add|b|badd)?mm_?$"),
]


class Span(NamedTuple):
    name: str
    start: float  # in seconds
    seconds: float


class Breakdown(NamedTuple):
    seconds: dict[str, float]  # by kind, with IDLE; together they are the step
    largest: list[tuple[str, float, int]]  # the name, seconds and calls of the costliest spans of REST


def kind_of(name: str) -> str:
    # Ascend names a kernel aclnnCALL_KERNEL_TYPE, and a matmul's call may also launch a cast or a transpose.
    own = name.rpartition("_")[2] if name.startswith("aclnn") else name
    return next((kind for kind, pattern in _PATTERNS if re.search(pattern, own, re.IGNORECASE)), REST)


def break_down(spans: Sequence[Span], step_seconds: float) -> Breakdown:
    """Charges each moment to the first kind in `KINDS` that is running, and within it to the span that began first.

    The step ends with the last span. Anything in the trace from before the step's start is ignored.
    """
    kinds = {name: kind_of(name) for name in {span.name for span in spans}}
    spans = sorted(spans, key=lambda span: (span.start, -span.seconds))
    edges = [(span.start, index, True) for index, span in enumerate(spans) if span.seconds > 0]
    edges += [(spans[index].start + spans[index].seconds, index, False) for _, index, _ in edges]
    running, before = set[tuple[int, int]](), max(edge[0] for edge in edges) - step_seconds
    by_span = collections.defaultdict[int, float](float)
    for moment, index, begins in sorted(edges, key=lambda edge: edge[0]):
        if running and moment > before:
            by_span[min(running)[1]] += moment - before
        (running.add if begins else running.remove)((KINDS.index(kinds[spans[index].name]), index))
        before = max(before, moment)
    by_name = collections.defaultdict[str, list[float]](list)
    for index, spent in by_span.items():
        by_name[spans[index].name].append(spent)
    seconds = {kind: sum(sum(by_name[name]) for name in by_name if kinds[name] == kind) for kind in KINDS}
    rest = [(name, sum(calls), len(calls)) for name, calls in by_name.items() if kinds[name] == REST]
    idle = max(step_seconds - sum(seconds.values()), 0)
    return Breakdown({**seconds, IDLE: idle}, sorted(rest, key=lambda row: -row[1])[:8])


def _is_work(event: dict[str, Any], device_type: str) -> bool:
    if device_type != "cpu":
        return event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")
    # The other events are those of Python's autograd functions, and hold the time between ops too.
    return event["name"].startswith("aten::") or kind_of(event["name"]) in (ATTENTION, COLLECTIVES)


def read_spans(folder: Path, device_type: str) -> Iterator[Span]:
    """The spans in the files that `device.profiler` has written into `folder`."""
    for path in folder.rglob("kernel_details.csv"):
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                yield Span(row["Name"], float(row["Start Time(us)"]) / 1e6, float(row["Duration(us)"]) / 1e6)
    for path in folder.glob("*.pt.trace.json"):
        for event in json.loads(path.read_text())["traceEvents"]:
            if event.get("ph") == "X" and _is_work(event, device_type):
                yield Span(event["name"], event["ts"] / 1e6, event["dur"] / 1e6)


def profile_step(trainer: Any) -> Breakdown:
    """The host's ops are left out of an accelerator's trace, since recording them would make the device wait."""
    with tempfile.TemporaryDirectory() as folder:
        options: dict[str, Any] = {"level": "level0", "export_type": "text", "data_simplification": True}
        with device.profiler(folder, "step", 1, with_host=False, **options) as trace:
            dist.barrier()  # or the wait for a rank whose profiler starts later would count
            device.synchronize()
            start = time.perf_counter()
            trainer.step()
            device.synchronize()
            seconds = time.perf_counter() - start
            trace.step()
        if not (spans := list(read_spans(Path(folder), device.device_type()))):
            raise RuntimeError("the profiler recorded no kernel")
    return break_down(spans, seconds)
