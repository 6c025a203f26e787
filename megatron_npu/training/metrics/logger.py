"""Megatron's log lines, with our figures after its own."""

import math
import time
from datetime import datetime
from typing import Protocol

from megatron_npu.core import device
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.transformer.moe.metrics import MoEMetrics
from megatron_npu.options import from_flags
from megatron_npu.training.engines.engine import Engine, StepResult
from megatron_npu.training.metrics.plots import Plots
from megatron_npu.training.metrics.profiling import ProfileFlags, Profiler
from megatron_npu.training.metrics.tensorboard import Board
from megatron_npu.training.utils import is_last_rank, print_rank_last

Field = tuple[str, float, str]  # name, value, format


def _device_fields(teraflops: float | None, peak_tflops: float | None) -> list[Field]:
    """Speed and memory. MFU comes with the peak that it is a share of, and is left out without one."""
    fields: list[Field] = [] if teraflops is None else [("TFLOP/s per device", teraflops, ".3f")]
    if teraflops is not None and peak_tflops:
        fields += [("MFU (%)", 100 * teraflops / peak_tflops, ".2f"), ("peak TFLOP/s", peak_tflops, "g")]
    fields.append(("peak memory (MiB)", device.peak_memory_bytes() / 2**20, ".0f"))
    if (reserved := device.peak_reserved_bytes()) is not None:
        fields.append(("peak reserved (MiB)", reserved / 2**20, ".0f"))
    return fields


def _expert_health(moe: MoEMetrics) -> list[Field]:
    return [
        ("expert load (max/mean)", moe.expert_imbalance, ".2f"),
        ("rank load (max/mean)", moe.rank_imbalance, ".2f"),
        ("dropped tokens (%)", 100 * moe.dropped_share, ".2f"),
        ("idle experts", moe.idle_experts, "d"),
    ]


class Sink(Protocol):
    """Somewhere else than the console for the logged figures to go."""

    def write(self, figures: dict[str, float], iteration: int, moe: MoEMetrics | None = None) -> None: ...

    def close(self) -> None: ...


class Logger:
    """Every rank must make the same calls. The last one prints, and has the sinks."""

    def __init__(self, engine: Engine) -> None:
        self.engine, args, iteration = engine, engine.args, engine.progress.iteration
        self._sinks: list[Sink] = []
        with fail_together():
            if is_last_rank():
                self._sinks += [Board(args.tensorboard_dir)] if args.tensorboard_dir else []
                self._sinks += [Plots(args.plot_dir, iteration)] if args.plot_dir else []
        flags = from_flags(ProfileFlags, args)
        self.peak_tflops = flags.peak_tflops or device.peak_tflops()
        self.profiler = Profiler(flags, iteration, args.train_iters)
        self._steps: list[StepResult] = []
        self._seconds = 0.0

    def timed_step(self) -> None:
        """Train one step, and print a line if one is due. Evaluating and saving do not count in its time."""
        progress = self.engine.progress
        self.profiler.before_step(progress.iteration)
        start = time.perf_counter()
        self._steps.append(self.engine.train_step())
        is_due = progress.iteration % self.engine.args.log_interval == 0
        if is_due:
            device.synchronize()
        self._seconds += time.perf_counter() - start
        if is_due:
            self._log_steps()
            self._steps, self._seconds = [], 0.0
        self.profiler.after_step(progress.iteration)

    def close(self) -> None:
        for sink in self._sinks:
            sink.close()

    def _record(self, figures: dict[str, float], moe: MoEMetrics | None = None) -> None:
        for sink in self._sinks:
            sink.write(figures, self.engine.progress.iteration, moe)

    def _log_steps(self) -> None:
        engine, args, progress, last = self.engine, self.engine.args, self.engine.progress, self._steps[-1]
        tokens_per_second = sum(step.tokens for step in self._steps) / self._seconds
        teraflops = None
        if engine.flops_per_token is not None:
            teraflops = tokens_per_second * engine.flops_per_token / collectives.world().size / 1e12
        losses, moe = engine.mean_losses([step.losses for step in self._steps if not step.is_skipped])
        fields: list[Field] = [
            ("consumed samples", progress.consumed_train_samples, "12d"),
            ("elapsed time per iteration (ms)", 1000 * self._seconds / len(self._steps), ".1f"),
            *([("throughput per GPU (TFLOP/s/GPU)", teraflops or 0, ".1f")] if args.log_throughput else []),
            ("learning rate", last.learning_rate, ".6E"),
            ("global batch size", args.global_batch_size, "5d"),
            *((name, value, ".6E") for name, value in losses.items()),
            ("loss scale", engine.loss_scale(), ".1f"),
            *([] if last.grad_norm is None else [("grad norm", last.grad_norm, _seven_digits(last.grad_norm))]),
            ("number of skipped iterations", sum(step.is_skipped for step in self._steps), "3d"),
            ("number of nan iterations", sum(not math.isfinite(step.grad_norm or 0) for step in self._steps), "3d"),
            ("tokens/s", tokens_per_second, ".0f"),
            *_device_fields(teraflops, self.peak_tflops),
            *(_expert_health(moe) if moe else []),
        ]
        head = f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}] iteration {progress.iteration:8d}/{args.train_iters:8d} |"
        print_rank_last(head + "".join(f" {name}: {value:{form}} |" for name, value, form in fields))
        self._record({name: value for name, value, _ in fields}, moe)

    def log_evaluation(self, losses: dict[str, float], split: str, is_final: bool) -> None:
        name, iteration = "validation" if split == "valid" else split, self.engine.progress.iteration
        figures = "".join(
            f"{key} value: {value:.6E} | {key} PPL: {math.exp(min(20, value)):.6E} | " for key, value in losses.items()
        )
        print_rank_last(f" validation loss at iteration {iteration}{f' on {name} set' if is_final else ''} | {figures}")
        self._record({f"{key} {name}": value for key, value in losses.items()})


def _seven_digits(value: float) -> str:
    """A format without an exponent, which readers of Megatron's line do not expect here."""
    leading_zeros = -math.floor(math.log10(value)) if 0 < value < 1 else 0
    return f".{6 + leading_zeros}f"
