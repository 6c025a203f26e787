"""Time the optimizer's whole step beside torch's, and the stall of an asynchronous save beside a blocking one."""

import dataclasses
import functools
import shutil
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest
from megatron_npu.errors import ConfigError
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench.measure import Figure, Timing, WorkloadFlags, alternate, print_table
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.trainers import CLIP, LEARNING_RATE, WEIGHT_DECAY, OurTrainer
from megatron_npu.tools.bench.workloads import Workload, workload_named


@dataclasses.dataclass
class OptimizerFlags(WorkloadFlags):
    bf16: bool = True  # not a choice: the cast to bf16 is part of the work
    save_dir: str | None = option(
        None, "A folder on the disk to time. Default: the one for temporary files.", path=True
    )


class Sides:
    """One bf16 model with its optimizer, and for torch's optimizer separate tensors of the same shapes."""

    def __init__(self, work: Workload, folder: str) -> None:
        engine = OurTrainer(work, torch.bfloat16).engine
        (self.model,), self.optimizer = engine.model, engine.optimizer
        self.weights = [param.detach().clone() for param in self.model.parameters()]
        self.masters = [weight.float().requires_grad_() for weight in self.weights]
        self.grads = [torch.randn_like(master) for master in self.masters]  # far above the clipping norm
        for master in self.masters:
            master.grad = torch.empty_like(master)
        groups = [
            {"params": [master for master in self.masters if master.dim() > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [master for master in self.masters if master.dim() == 1], "weight_decay": 0.0},
        ]
        self.peer = torch.optim.AdamW(groups, LEARNING_RATE, fused=True)
        self.checkpoint, self.saves = Path(folder) / "checkpoint", AsyncCallsQueue()

    def reset(self) -> None:
        """Untimed, before each round: ends the last save, and restores the gradients, which a step clips in place."""
        self.saves.maybe_finalize_async_calls(blocking=True)
        shutil.rmtree(self.checkpoint, ignore_errors=True)
        for param, master, grad in zip(self.model.parameters(), self.masters, self.grads, strict=True):
            param.main_grad.copy_(grad)  # type: ignore[attr-defined]
            master.grad.copy_(grad)  # type: ignore[union-attr]

    def our_step(self) -> float | None:
        return self.optimizer.step()[1]

    @torch.no_grad()
    def torch_step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.masters, CLIP)
        self.peer.step()
        torch._foreach_copy_(self.weights, self.masters)

    def _state(self) -> dict[str, Any]:
        model = self.model.sharded_state_dict()
        return {"model": model, "optimizer": self.optimizer.sharded_state_dict(model)}

    def blocking_save(self) -> None:
        dist_checkpointing.save(self._state(), self.checkpoint)

    def start_save(self) -> None:
        request = dist_checkpointing.save(self._state(), self.checkpoint, async_sharded_save=True)
        assert request is not None
        self.saves.schedule_async_request(request)

    def await_writer(self) -> None:
        """Untimed, since training would go on meanwhile. Requests run in order, so this one marks the end."""
        is_written = threading.Event()
        self.saves.schedule_async_request(AsyncRequest(is_written.set, (), []))
        is_written.wait()

    def finish_save(self) -> None:
        self.saves.maybe_finalize_async_calls(blocking=True)


def _print_timings(unit: str, timings: dict[str, Timing]) -> None:
    print_table([["", unit, "spread"], *([name, f"{t.best * 1e3:.1f}", t.spread] for name, t in timings.items())])


def main(argv: Sequence[str]) -> None:
    flags = parse_options(OptimizerFlags, "bench optimizer", __doc__, argv)
    try:
        scratch = tempfile.TemporaryDirectory(dir=flags.save_dir)
    except OSError as error:
        raise ConfigError(f"cannot write to --save-dir {flags.save_dir}: {error}; name a writable folder") from error
    with scratch as folder, Team(1, functools.partial(Sides, workload_named(flags.model), folder)) as team:

        def timed(method: str) -> float:
            team.time("reset")
            return team.time(method)

        def stall() -> float:
            start = timed("start_save")
            team.time("await_writer")
            return start + team.time("finish_save")

        ours, peer = "megatron_npu", "clip_grad_norm_ and fused AdamW"
        steps = alternate({ours: lambda: timed("our_step"), peer: lambda: timed("torch_step")}, flags.rounds)
        print(flags.heading(1, team.threads))
        _print_timings("ms/step", steps)
        lead = steps[peer].best / steps[ours].best
        print(f"speed over torch: {lead:.2f}x")
        saves = alternate({"asynchronous save": stall, "blocking save": lambda: timed("blocking_save")}, flags.rounds)
        _print_timings("ms of stall", saves)
    stall_share = saves["asynchronous save"].best / saves["blocking save"].best
    print(f"stall over a blocking save: {stall_share:.2f}x")
    flags.record(
        [
            Figure("optimizer: speed over torch", lead, least=1.2),
            Figure("asynchronous save: stall over a blocking one", stall_share, most=0.25),
        ]
    )
