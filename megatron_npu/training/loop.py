"""The training loop of both engines: resume, then step, log, evaluate and save."""

import contextlib
import gc
from collections.abc import Iterator

from megatron_npu.errors import DivergenceError, named
from megatron_npu.training.checkpointing.checkpointer import Checkpointer, EngineState
from megatron_npu.training.checkpointing.early_exit import ON_SIGNAL, ExitWatch
from megatron_npu.training.engines.engine import Engine
from megatron_npu.training.metrics.logger import Logger
from megatron_npu.training.utils import print_rank_0


def train(state: EngineState, checkpoints: Checkpointer, started: float | None = None) -> bool:
    """Returns whether the run has reached its end. `--exit-duration-in-mins` counts from the monotonic `started`."""
    engine, args = state.engine, state.engine.args
    checkpoints.load(state)
    logger = Logger(engine)
    if engine.progress.iteration >= args.train_iters > 0:
        print_rank_0(f"step {args.train_iters} is already reached; raise {named('--train-iters')} to train further")
    with (
        ExitWatch(checkpoints.flags, started) as watch,
        contextlib.closing(logger.profiler),
        _manual_collection(args.manual_gc),
    ):
        try:
            reason = _steps(engine, logger, checkpoints, watch)
        except DivergenceError:  # on all ranks alike, so a save from before it can still be finished
            checkpoints.close()
            raise
        checkpoints.close()
    if reason:
        print_rank_0(f"exiting at iteration {engine.progress.iteration}, {reason}")
    else:
        _evaluate(engine, logger, "valid", is_final=True)
        _evaluate(engine, logger, "test", is_final=True)
    logger.close()
    return not reason


def _steps(engine: Engine, logger: Logger, checkpoints: Checkpointer, watch: ExitWatch) -> str | None:
    """Returns the reason for an early exit, if there is one."""
    args, reason = engine.args, None
    while engine.progress.iteration < args.train_iters and not reason:
        logger.timed_step()
        iteration = engine.progress.iteration
        if args.manual_gc and _is_due(iteration, args.manual_gc_interval):
            gc.collect()
        reason = watch.reason(iteration)
        if _is_due(iteration, args.eval_interval):
            if reason == ON_SIGNAL:  # SIGKILL follows soon
                engine.pass_over("valid")
            else:
                _evaluate(engine, logger, "valid")
        if reason or iteration == args.train_iters or _is_due(iteration, args.save_interval):
            checkpoints.save()
        else:
            checkpoints.poll()
    return reason


def _evaluate(engine: Engine, logger: Logger, split: str, is_final: bool = False) -> None:
    if engine.args.eval_iters and split in engine.datasets:
        logger.log_evaluation(engine.evaluate(split), split, is_final)


def _is_due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)


@contextlib.contextmanager
def _manual_collection(is_wanted: bool) -> Iterator[None]:
    if not (is_wanted and gc.isenabled()):
        yield
        return
    gc.disable()
    gc.collect()
    try:
        yield
    finally:
        gc.enable()
