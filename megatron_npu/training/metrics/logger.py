"""Megatron's log lines, with our figures after its own."""

import argparse
import math
import time
from datetime import datetime
from pathlib import Path
from typing import Any

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime import collectives, phases
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.transformer.moe.metrics import MoEMetrics
from megatron_npu.errors import named
from megatron_npu.options import from_flags
from megatron_npu.training.engines.engine import Engine, StepResult
from megatron_npu.training.evaluation import Scores, perplexity
from megatron_npu.training.health.timing import Timing
from megatron_npu.training.health.weights import weight_norm
from megatron_npu.training.metrics import metrics_file, weights_and_biases
from megatron_npu.training.metrics.interval import Interval
from megatron_npu.training.metrics.plots import Plots
from megatron_npu.training.metrics.profiling import ProfileFlags, Profiler
from megatron_npu.training.metrics.record import Event, Record, Sink
from megatron_npu.training.metrics.tensorboard import TensorBoardSink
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
        *([("zero experts (%)", 100 * moe.zero_share, ".2f")] if moe.zero_experts else []),
    ]


def _layer_losses(moe: MoEMetrics) -> dict[str, float]:
    by_layer = ((name, zip(moe.layers, losses, strict=True)) for name, losses in moe.layer_losses.items())
    return {f"moe/{name}_layer_{layer}": loss for name, pairs in by_layer for layer, loss in pairs}


def _layer_loads(moe: MoEMetrics) -> dict[str, float]:
    ratios = moe.load.max(1) / moe.load.mean(1).clip(min=1e-9)
    return {f"moe/expert_imbalance_layer_{layer}": x for layer, x in zip(moe.layers, ratios.tolist(), strict=True)}


def _open_sinks(args: argparse.Namespace) -> list[Sink]:
    if args.skip_train:  # the sinks hold the history of training
        return []
    path = args.metrics_file or (args.save and Path(args.save) / metrics_file.NAME)
    if path and not args.metrics_file and not metrics_file.may_be_ours(path):  # a fork may have one of its own
        print_rank_last(
            f"warning: {path} is another program's, and is left alone; ours needs {named('--metrics-file')}"
        )
        path = None
    history = metrics_file.MetricsFile(Path(path)) if path else None
    sinks: list[Sink] = [history] if history else []
    sinks += [TensorBoardSink(args.tensorboard_dir)] if args.tensorboard_dir else []
    sinks += [Plots(args.plot_dir)] if args.plot_dir else []
    sinks += [weights_and_biases.WeightsAndBiases(args, history)] if weights_and_biases.is_wanted(args) else []
    return sinks


class Logger:
    """Every rank must make the same calls. The last rank prints, and writes to the sinks."""

    def __init__(self, engine: Engine) -> None:
        self.engine, args = engine, engine.args
        with fail_together():
            self._sinks = _open_sinks(args) if is_last_rank() else []
        flags = from_flags(ProfileFlags, args)
        self.peak_tflops = flags.peak_tflops or device.peak_tflops()
        self.profiler = Profiler(flags, engine.progress.iteration, args.train_iters)
        self.timing = Timing(args)
        self._steps: list[StepResult] = []  # since the last line or the start, whichever is later
        self._fetched = 0  # how many of them are in the interval
        self._interval, self._seconds = Interval(), 0.0

    def state(self) -> dict[str, Any]:
        """For a checkpoint: the sums since the last log line."""
        if self.engine.progress.iteration % self.engine.args.log_interval == 0:
            return {}
        self._fetch()
        return ranks.gather_on_all(self._interval.state() if is_last_rank() else {})[-1]

    def start_from(self, state: dict[str, Any]) -> None:
        """Restore `state`, and drop all records of steps after the engine's current step."""
        self._fetch()
        self._start_interval(Interval(**state))
        self.timing.forget_totals()
        for sink in self._sinks:
            sink.start_after(self.engine.progress.iteration)

    def _start_interval(self, interval: Interval) -> None:
        self._interval, self._steps, self._fetched, self._seconds = interval, [], 0, 0.0

    def timed_step(self) -> None:
        """Train one step, and print a line if one is due. Evaluating and saving do not count in its time."""
        progress = self.engine.progress
        self.profiler.before_step(progress.iteration)
        start = time.perf_counter()
        with phases.step():
            self._steps.append(step := self.engine.train_step())
        self.timing.after_step(has_run=not step.is_passed_over)
        is_due = progress.iteration % self.engine.args.log_interval == 0
        if is_due:
            device.synchronize()
        self._seconds += time.perf_counter() - start
        if is_due:
            self._log_steps()
            self._start_interval(Interval())
        if step.event is not None:
            self.log_event(step.event)
        self.profiler.after_step(progress.iteration)

    def close(self, cause: Event | None = None) -> None:
        """`cause` is what ends the run early. It is recorded, and the caller prints it."""
        if cause is not None:
            self._record(event=cause)
        for sink in self._sinks:
            sink.close()

    def _record(self, **content: Any) -> None:
        progress = self.engine.progress
        for sink in self._sinks:
            sink.write(Record(progress.iteration, progress.consumed_train_samples, **content))

    def _fetch(self) -> MoEMetrics | None:
        """Bring the figures of the new steps from the device into the interval."""
        steps, self._fetched = self._steps[self._fetched :], len(self._steps)
        if not steps:
            return None
        applied = [step.losses for step in steps if not step.is_skipped]
        losses, moe = self.engine.mean_losses(applied)
        if moe and self.engine.args.moe_per_layer_logging:
            losses |= _layer_losses(moe)
        self._interval.add(losses, max(len(applied), 1), moe)
        self._interval.skipped += len(steps) - len(applied)
        self._interval.not_finite += sum(not math.isfinite(step.grad_norm or 0) for step in steps)
        return moe

    def _log_steps(self) -> None:
        engine, args, progress, last = self.engine, self.engine.args, self.engine.progress, self._steps[-1]
        tokens_per_second = engine.tokens_of_all_ranks(sum(step.tokens for step in self._steps)) / self._seconds
        teraflops = None
        if engine.flops_per_token is not None:
            teraflops = tokens_per_second * engine.flops_per_token / collectives.world().size / 1e12
        moe, interval = self._fetch(), self._interval
        moe, losses = moe and interval.whole(moe), interval.means()
        fields: list[Field] = [
            ("consumed samples", progress.consumed_train_samples, "12d"),
            ("elapsed time per iteration (ms)", 1000 * self._seconds / len(self._steps), ".1f"),
            *([("throughput per GPU (TFLOP/s/GPU)", teraflops or 0, ".1f")] if args.log_throughput else []),
            ("learning rate", last.learning_rate, ".6E"),
            ("global batch size", last.batch_size, "5d"),
            *((name, value, ".6E") for name, value in losses.items() if not name.startswith("moe/")),
            ("loss scale", engine.loss_scale(), ".1f"),
            *([] if last.grad_norm is None else [("grad norm", last.grad_norm, _seven_digits(last.grad_norm))]),
            *([] if last.zeros_in_grad is None else [("num zeros", last.zeros_in_grad, "d")]),
            *([("params norm", weight_norm(engine.held_weights()), ".3f")] if args.log_params_norm else []),
            ("number of skipped iterations", interval.skipped, "3d"),
            ("number of nan iterations", interval.not_finite, "3d"),
            ("tokens/s", tokens_per_second, ".0f"),
            *_device_fields(teraflops, self.peak_tflops),
            *(_expert_health(moe) if moe else []),
        ]
        head = f" [{datetime.now():%Y-%m-%d %H:%M:%S.%f}] iteration {progress.iteration:8d}/{args.train_iters:8d} |"
        print_rank_last(head + "".join(f" {name}: {value:{form}} |" for name, value, form in fields))
        figures = {name: value for name, value, _ in fields} | losses
        figures |= _layer_loads(moe) if moe and args.moe_per_layer_logging else {}
        figures |= device.memory_in_use() if args.log_memory_to_tensorboard else {}
        figures |= {"world size": collectives.world().size} if args.log_world_size_to_tensorboard else {}
        figures |= self.timing.report(len(self._steps))
        self._record(figures=figures, expert_load=moe.load if moe else None)
        for event in self.timing.stragglers():
            self.log_event(event)

    def log_last_times(self) -> None:
        """After the last step, for what no line has covered: the last save, and steps that were not judged."""
        self.timing.report(0)
        for event in self.timing.stragglers(is_last=True):
            self.log_event(event)

    def log_event(self, event: Event) -> None:
        print_rank_last(f" iteration {self.engine.progress.iteration} | {event.kind}: {event.message}")
        self._record(event=event)

    def log_evaluation(self, scores: Scores, split: str, is_final: bool) -> None:
        name, iteration = "validation" if split == "valid" else split, self.engine.progress.iteration
        places = {f" on {name} set" if is_final else "": scores.losses}
        figures = {f"{key} {name}": value for key, value in scores.losses.items()}
        figures |= {f"{key} {name} ppl": perplexity(x) for key, x in scores.losses.items() if _is_loss(key)}
        for corpus, losses in scores.by_corpus.items() if len(scores.by_corpus) > 1 else ():
            places[f" on {name} set {corpus}"] = losses
            figures |= {f"{key} {name}/{corpus}": value for key, value in losses.items()}
        for place, losses in places.items():
            text = "".join(
                f"{key} value: {x:.6E} | " + f"{key} PPL: {perplexity(x):.6E} | " * _is_loss(key)
                for key, x in losses.items()
            )
            print_rank_last(f" validation loss at iteration {iteration}{place} | {text}")
        self._record(figures=figures, is_final=is_final)


def _is_loss(figure: str) -> bool:
    return not figure.startswith("rewards/")


def _seven_digits(value: float) -> str:
    """A format without an exponent, which readers of Megatron's line do not expect here."""
    leading_zeros = -math.floor(math.log10(value)) if 0 < value < 1 else 0
    return f".{6 + leading_zeros}f"
