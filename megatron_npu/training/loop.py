"""The training loop of both engines: resume, then step, log, evaluate and save."""

import contextlib
import gc
from collections.abc import Iterator

from megatron_npu.core.runtime import phases
from megatron_npu.errors import ConfigError, DivergenceError, named
from megatron_npu.training.checkpointing.checkpointer import Checkpointer, EngineState
from megatron_npu.training.checkpointing.early_exit import ON_SIGNAL, ExitWatch
from megatron_npu.training.engines.engine import Engine
from megatron_npu.training.evaluation import evaluate
from megatron_npu.training.health import rollback
from megatron_npu.training.health.replicas import ReplicaError, require_equal_replicas
from megatron_npu.training.metrics.logger import Logger
from megatron_npu.training.metrics.record import Event
from megatron_npu.training.utils import print_rank_0


def train(state: EngineState, checkpoints: Checkpointer, started: float | None = None) -> bool:
    """Returns whether the run has reached its end. `--exit-duration-in-mins` counts from the monotonic `started`."""
    engine, args = state.engine, state.engine.args
    if args.skip_train and engine.datasets.keys().isdisjoint(("valid", "test")):
        raise ConfigError(
            f"{named('--skip-train')} has no data to evaluate; give validation a share in {named('--split')}, or give "
            f"{named('--valid-data-path')}"
        )
    checkpoints.load(state)
    engine.spikes.rollbacks = rollback.earlier_rollbacks(checkpoints)
    loop = _Loop(engine, checkpoints)
    if engine.progress.iteration >= args.train_iters > 0 and not args.skip_train:
        print_rank_0(f"step {args.train_iters} is already reached; raise {named('--train-iters')} to train further")
    with (
        ExitWatch(checkpoints.flags, started) as watch,
        contextlib.closing(loop.logger.profiler),
        _manual_garbage_collection(args.manual_gc),
        loop.logger.timing.recording(engine.stage),
    ):
        try:
            reason = None if args.skip_train else loop.run(watch)
        except DivergenceError as error:  # raised on every rank, so an earlier save can still be finished
            checkpoints.close()
            loop.logger.close(Event("replicas" if isinstance(error, ReplicaError) else "stop", str(error)))
            raise
        checkpoints.close()
        loop.logger.log_last_times()
    if reason:
        print_rank_0(f"exiting at iteration {engine.progress.iteration}, {reason}")
    else:
        loop.evaluate("valid", is_final=True)
        loop.evaluate("test", is_final=True)
    loop.logger.close()
    return not reason


class _Loop:
    def __init__(self, engine: Engine, checkpoints: Checkpointer) -> None:
        self.engine, self.checkpoints, self.logger = engine, checkpoints, Logger(engine)
        self._is_save_due = False

    def run(self, watch: ExitWatch) -> str | None:
        """Returns the reason for an early exit, if there is one."""
        engine, args, reason = self.engine, self.engine.args, None
        self._start_from_checkpoint()
        while engine.progress.iteration < args.train_iters and not reason:
            self.logger.timed_step()
            if engine.spikes.is_lasting:
                event = rollback.roll_back(engine, self.checkpoints)
                self._start_from_checkpoint()
                self.logger.log_event(event)
                continue
            iteration = engine.progress.iteration
            if args.manual_gc and _is_due(iteration, args.manual_gc_interval):
                gc.collect()
            reason = watch.reason(iteration)
            # During spikes a save is delayed, because it could delete the checkpoint that a rollback needs.
            self._is_save_due |= _is_due(iteration, args.save_interval)
            is_periodic = self._is_save_due and not engine.spikes.in_a_row
            saves = bool(args.save and (reason or iteration == args.train_iters or is_periodic))
            interval = args.check_weight_hash_across_dp_replicas_interval
            if interval and (saves or _is_due(iteration, interval)):
                require_equal_replicas(engine.held_weights(), iteration)
            validates = _is_due(iteration, args.eval_interval)
            if validates and reason != ON_SIGNAL:  # no time to validate: SIGKILL follows soon
                self.evaluate("valid")
            if saves:
                self._save(owes_validation=validates and reason == ON_SIGNAL)
            else:
                self.checkpoints.poll()
        return reason

    def evaluate(self, split: str, is_final: bool = False) -> None:
        if self.engine.args.eval_iters and split in self.engine.datasets:
            with phases.phase("evaluate"):
                scores = evaluate(self.engine, split)
            self.logger.log_evaluation(scores, split, is_final)

    def _save(self, owes_validation: bool) -> None:
        spikes, self._is_save_due = self.engine.spikes, False
        state = {"log": self.logger.state(), "spikes": spikes.state(), "rollbacks": list(map(list, spikes.rollbacks))}
        with phases.phase("save"):
            self.checkpoints.save({**state, "owes_validation": owes_validation})

    def _start_from_checkpoint(self) -> None:
        state, self._is_save_due = self.checkpoints.loop_state, False
        self.engine.spikes.load_state(state.get("spikes", {}))
        self.logger.start_from(state.get("log", {}))
        if state.get("owes_validation"):
            self.evaluate("valid")


def _is_due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)


@contextlib.contextmanager
def _manual_garbage_collection(is_wanted: bool) -> Iterator[None]:
    if not (is_wanted and gc.isenabled()):
        yield
        return
    gc.disable()
    gc.collect()
    try:
        yield
    finally:
        gc.enable()
