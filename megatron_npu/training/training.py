"""`pretrain`: set up, then step, log, evaluate and save."""

import contextlib
import gc
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from megatron_npu.core import collectives
from megatron_npu.core.enums import ModelType
from megatron_npu.errors import ConfigError, DivergenceError
from megatron_npu.training.arguments import ExtraArgsProvider
from megatron_npu.training.checkpointing.checkpointer import Checkpointer
from megatron_npu.training.checkpointing.claim import claiming
from megatron_npu.training.checkpointing.leaving import ON_SIGNAL, ExitWatch
from megatron_npu.training.failure import stopping_all_ranks, watching_other_ranks
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.logger import Logger
from megatron_npu.training.model_setup import ModelProvider
from megatron_npu.training.run import DatasetsProvider, Run
from megatron_npu.training.summary import describe_run
from megatron_npu.training.utils import print_rank_0


def pretrain(
    train_valid_test_dataset_provider: DatasetsProvider,
    model_provider: ModelProvider,
    model_type: ModelType,
    forward_step_func: Callable[..., Any],
    process_non_loss_data_func: None = None,
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: dict[str, Any] | None = None,
    *,
    argv: Sequence[str] | None = None,
) -> None:
    """Train as the command line says. A user's mistake on any rank ends every rank with a message and status 2."""
    owns_process_group, started = not dist.is_initialized(), time.monotonic()
    with stopping_all_ranks():
        if process_non_loss_data_func is not None:
            raise ConfigError("process_non_loss_data_func is not supported; report figures from the loss function")
        args = initialize_megatron(extra_args_provider, args_defaults, argv)
        with watching_other_ranks(), collectives.naming_lost_peers("a transfer between the ranks"):
            train(Run(args, train_valid_test_dataset_provider, model_provider, forward_step_func), started)
            collectives.barrier("the other ranks to finish")
    if owns_process_group:
        dist.destroy_process_group()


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


def train(run: Run, started: float | None = None) -> None:
    """`started` is the `time.monotonic()` from which `--exit-duration-in-mins` counts."""
    print_rank_0(describe_run(run))
    with claiming(run.args.save) as claim:
        _train(run, Checkpointer(run, claim), started)


def _train(run: Run, checkpoints: Checkpointer, started: float | None) -> None:
    checkpoints.load()
    logger = Logger(run)
    if run.progress.iteration >= run.args.train_iters > 0:
        print_rank_0(f"--train-iters {run.args.train_iters} is already reached; raise it to train further")
    with (
        ExitWatch(checkpoints.flags, started) as watch,
        contextlib.closing(logger),
        _manual_collection(run.args.manual_gc),
    ):
        try:
            reason = _loop(run, logger, checkpoints, watch)
        except DivergenceError:  # on all ranks alike, so a save from before it can still be finished
            checkpoints.close()
            raise
        checkpoints.close()
    if reason:
        print_rank_0(f"exiting at iteration {run.progress.iteration}, {reason}")
    else:
        _evaluate(run, logger, "valid", is_final=True)
        _evaluate(run, logger, "test", is_final=True)
    logger.draw()


def _loop(run: Run, logger: Logger, checkpoints: Checkpointer, watch: ExitWatch) -> str | None:
    """Returns the reason for leaving, unless the run has reached its end."""
    args, reason = run.args, None
    while run.progress.iteration < args.train_iters and not reason:
        logger.timed_step()
        iteration = run.progress.iteration
        if args.manual_gc and _is_due(iteration, args.manual_gc_interval):
            gc.collect()
        reason = watch.reason(iteration)
        if _is_due(iteration, args.eval_interval):
            if reason == ON_SIGNAL:  # SIGKILL follows soon
                run.pass_validation_samples()
            else:
                _evaluate(run, logger, "valid")
        if reason or iteration == args.train_iters or _is_due(iteration, args.save_interval):
            checkpoints.save()
        else:
            checkpoints.poll()
    return reason


def _evaluate(run: Run, logger: Logger, split: str, is_final: bool = False) -> None:
    if run.args.eval_iters and run.datasets[split] is not None:
        logger.log_evaluation(run.evaluate(split), split, is_final)
