"""Megatron's log lines, with our figures after its own."""

import math
import time
from collections.abc import Sequence
from datetime import datetime

from megatron_npu.core import device
from megatron_npu.core.models.architecture import flops_per_token
from megatron_npu.core.transformer.moe.metrics import MoEMetrics, collect_moe_metrics
from megatron_npu.core.transformer.multi_token_prediction import collect_mtp_losses
from megatron_npu.options import from_flags
from megatron_npu.training.losses import LossTotals, mean_losses
from megatron_npu.training.plots import open_plots
from megatron_npu.training.profiling import ProfileFlags, Profiler
from megatron_npu.training.run import Run, StepResult
from megatron_npu.training.tensorboard import open_board
from megatron_npu.training.utils import print_rank_last

Field = tuple[str, float, str]  # name, value, format


def step_line(iteration: int, total: int, fields: Sequence[Field]) -> str:
    head = f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}] iteration {iteration:8d}/{total:8d} |"
    return head + "".join(f" {name}: {value:{form}} |" for name, value, form in fields)


def device_fields(teraflops: float, peak_tflops: float | None) -> list[Field]:
    """Speed and memory. MFU comes with the peak that it is a share of, and is left out without one."""
    fields: list[Field] = [("TFLOP/s per device", teraflops, ".3f")]
    if peak_tflops:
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


class Logger:
    """Every rank must make the same calls; the last one prints."""

    def __init__(self, run: Run) -> None:
        self.run, self.board = run, open_board(run.args.tensorboard_dir)
        self.plots = open_plots(run.args.plot_dir, run.progress.iteration)
        self.flops_per_token = flops_per_token(run.config, run.args.padded_vocab_size, run.args.seq_length)
        flags = from_flags(ProfileFlags, run.args)
        self.peak_tflops = flags.peak_tflops or device.peak_tflops()
        self.profiler = Profiler(flags, run.progress.iteration, run.args.train_iters)
        self._steps: list[StepResult] = []
        self._seconds = 0.0

    def timed_step(self) -> None:
        """Train one step, and print a line if one is due. Evaluating and saving do not count in its time."""
        self.profiler.before_step(self.run.progress.iteration)
        start = time.perf_counter()
        self._steps.append(self.run.train_step())
        is_due = self.run.progress.iteration % self.run.args.log_interval == 0
        if is_due:
            device.synchronize()
        self._seconds += time.perf_counter() - start
        if is_due:
            self._log_steps()
            self._steps, self._seconds = [], 0.0
        self.profiler.after_step(self.run.progress.iteration)

    def close(self) -> None:
        self.profiler.close()

    def draw(self) -> None:
        if self.plots is not None:
            self.plots.draw()

    def _record(self, figures: dict[str, float], moe: MoEMetrics | None = None) -> None:
        for record in (self.board, self.plots):
            if record is not None:
                record.write(figures, self.run.progress.iteration, moe)

    def _log_steps(self) -> None:
        args, progress, last = self.run.args, self.run.progress, self._steps[-1]
        seconds = self._seconds / len(self._steps)
        tokens_per_second = args.global_batch_size * args.seq_length / seconds
        teraflops = tokens_per_second * self.flops_per_token / args.world_size / 1e12
        losses = mean_losses([step.losses for step in self._steps if not step.is_skipped])
        losses |= collect_mtp_losses(self.run.config)
        moe = collect_moe_metrics(self.run.model, self.run.config)
        fields: list[Field] = [
            ("consumed samples", progress.consumed_train_samples, "12d"),
            ("elapsed time per iteration (ms)", 1000 * seconds, ".1f"),
            *([("throughput per GPU (TFLOP/s/GPU)", teraflops, ".1f")] if args.log_throughput else []),
            ("learning rate", last.learning_rate, ".6E"),
            ("global batch size", args.global_batch_size, "5d"),
            *((name, value, ".6E") for name, value in {**losses, **(moe.losses if moe else {})}.items()),
            ("loss scale", self.run.optimizer.get_loss_scale().item(), ".1f"),
            *([] if last.grad_norm is None else [("grad norm", last.grad_norm, seven_digits(last.grad_norm))]),
            ("number of skipped iterations", sum(step.is_skipped for step in self._steps), "3d"),
            ("number of nan iterations", sum(not math.isfinite(step.grad_norm or 0) for step in self._steps), "3d"),
            ("tokens/s", tokens_per_second, ".0f"),
            *device_fields(teraflops, self.peak_tflops),
            *(_expert_health(moe) if moe else []),
        ]
        print_rank_last(step_line(progress.iteration, args.train_iters, fields))
        self._record({name: value for name, value, _ in fields}, moe)

    def log_evaluation(self, steps: list[LossTotals], split: str, is_final: bool) -> None:
        losses, iteration = mean_losses(steps, by_count=True), self.run.progress.iteration
        name = "validation" if split == "valid" else split
        figures = "".join(
            f"{key} value: {value:.6E} | {key} PPL: {math.exp(min(20, value)):.6E} | " for key, value in losses.items()
        )
        print_rank_last(f" validation loss at iteration {iteration}{f' on {name} set' if is_final else ''} | {figures}")
        self._record({f"{key} {name}": value for key, value in losses.items()})


def seven_digits(value: float) -> str:
    """A format without an exponent, which readers of Megatron's line do not expect here."""
    leading_zeros = -math.floor(math.log10(value)) if 0 < value < 1 else 0
    return f".{6 + leading_zeros}f"
