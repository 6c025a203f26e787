"""Weights & Biases. Its client runs in a process of its own, so that training never waits for it or the network."""

import argparse
import contextlib
import importlib.util
import json
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from megatron_npu.training.metrics import tags
from megatron_npu.training.metrics.metrics_file import MetricsFile
from megatron_npu.training.metrics.record import Record
from megatron_npu.training.metrics.side_output import SideOutput

_UPLOAD_SECONDS = 60
# Run by path, with this folder off sys.path: its modules would hide the packages of the same names.
_COMMAND = ["-c", "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"]


def is_wanted(args: argparse.Namespace) -> bool:
    if not (args.use_wandb or args.wandb_project):
        return False
    if not (is_installed := importlib.util.find_spec("wandb") is not None):
        print(
            "warning: nothing goes to Weights & Biases, as its client is missing; run `pip install wandb`", flush=True
        )
    return is_installed


class _Client:
    """One run of Weights & Biases. A thread feeds it, since a full pipe blocks."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        command = [sys.executable, *_COMMAND, str(Path(__file__).with_name("wandb_client.py"))]
        # In a session of its own, it outlives the signal that ends the job, and uploads what it has been given.
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True)
        self._feeder = ThreadPoolExecutor(1)
        self.send(arguments)

    def send(self, message: Any) -> None:
        self._feeder.submit(self._write, json.dumps(message, default=str))

    def _write(self, line: str) -> None:
        print(line, file=self.process.stdin, flush=True)

    def finish(self) -> None:
        """Sends an empty line. Data-loader processes inherit the pipe, so the client would not see it close."""
        self._feeder.submit(self._write, "")
        self._feeder.submit(self.process.stdin.close)  # type: ignore[union-attr]
        self._feeder.shutdown(wait=False)


class WeightsAndBiases:
    """The service cannot delete steps. So when steps are repeated, a new run starts with a copy of the `history`."""

    def __init__(self, args: argparse.Namespace, history: MetricsFile | None) -> None:
        self._history, self._folder = history, Path(args.wandb_save_dir or args.save or ".")
        self._output = SideOutput("Weights & Biases", f"under {self._folder}")
        self._run_file = Path(args.save) / "wandb_run.txt" if args.save else None  # the run's id, and its last step
        self._arguments = {
            "project": args.wandb_project or None,
            "name": args.wandb_exp_name or None,
            "entity": args.wandb_entity or None,
            "dir": str(self._folder),
            "config": {name: x for name, x in vars(args).items() if isinstance(x, bool | int | float | str | list)},
            "resume": "allow",
        }
        self._clients: list[_Client] = []
        self._id = ""

    def _continued_id(self, iteration: int) -> str | None:
        with contextlib.suppress(OSError, ValueError):
            if self._run_file is not None and iteration:
                run_id, last = self._run_file.read_text().split()
                return run_id if int(last) <= iteration else None
        return None

    def start_after(self, iteration: int) -> None:
        with self._output.attempt():
            for client in self._clients[-1:]:
                client.finish()
            continued = self._continued_id(iteration)
            self._id = continued or uuid.uuid4().hex[:12]
            self._folder.mkdir(parents=True, exist_ok=True)
            self._clients.append(_Client({**self._arguments, "id": self._id}))
            if self._history is not None and not continued:
                for record in self._history.records():
                    self._send(record)
                self._write_run_file(iteration)

    def _send(self, record: Record) -> None:
        self._clients[-1].send([record.iteration, tags.by_step(record) | {"samples vs steps": record.samples}])

    def _write_run_file(self, iteration: int) -> None:
        if self._run_file is not None:
            self._run_file.write_text(f"{self._id} {iteration}")

    def write(self, record: Record) -> None:
        if record.figures and self._clients:
            with self._output.attempt():
                if (status := self._clients[-1].process.poll()) is not None:
                    raise ChildProcessError(f"its client has ended with status {status}")
                self._send(record)
                self._write_run_file(record.iteration)

    def close(self) -> None:
        deadline = time.monotonic() + _UPLOAD_SECONDS
        with self._output.attempt():
            for client in self._clients[-1:]:
                client.finish()
        for client in self._clients:
            try:
                client.process.wait(max(deadline - time.monotonic(), 0))
            except subprocess.TimeoutExpired:
                client.process.kill()
                print(
                    f"warning: Weights & Biases has not finished in {_UPLOAD_SECONDS} s; `wandb sync` uploads the rest "
                    f"from {self._folder / 'wandb'}",
                    flush=True,
                )
