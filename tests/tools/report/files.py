"""Logs and metrics files for the tests of `report`."""

import json

from megatron_npu.tools.report.runs import read_run


def step_line(step, loss, milliseconds=812.4, rate=1e-4, skipped=0):
    """Megatron's line. A skipped step has no loss."""
    fields = [
        f"iteration {step:8d}/{1000:8d}",
        f"consumed samples: {8 * step:12d}",
        f"elapsed time per iteration (ms): {milliseconds:.1f}",
        f"learning rate: {rate:.6E}",
        *([] if loss is None else [f"lm loss: {loss:.6E}"]),
        "grad norm: 1.250",
        f"number of skipped iterations: {skipped:3d}",
    ]
    return " [2025-03-01 10:00:00.123456]" + "".join(f" {field} |" for field in fields)


def metrics_lines(losses):
    return [json.dumps({"iteration": step, "lm loss": loss}) for step, loss in losses.items()]


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def run_of(folder, lines):
    return read_run(write(folder / "run.txt", lines), "run")


def points(run, name="lm loss"):
    return dict(zip(*(part.tolist() for part in run.get(name)), strict=True))
