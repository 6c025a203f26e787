"""`pretrain`: set up, then step, log, evaluate and save."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from megatron_npu.core.enums import ModelType
from megatron_npu.errors import ConfigError
from megatron_npu.training.arguments import ExtraArgsProvider
from megatron_npu.training.checkpointing.checkpointer import check_save_folder, load_checkpoint, save_checkpoint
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
    owns_process_group = not dist.is_initialized()
    with stopping_all_ranks():
        if process_non_loss_data_func is not None:
            raise ConfigError("process_non_loss_data_func is not supported; report figures from the loss function")
        args = initialize_megatron(extra_args_provider, args_defaults, argv)
        with watching_other_ranks():
            train(Run(args, train_valid_test_dataset_provider, model_provider, forward_step_func))
            dist.barrier()
    if owns_process_group:
        dist.destroy_process_group()


def _is_due(iteration: int, interval: int | None) -> bool:
    return bool(interval and iteration % interval == 0)


def train(run: Run) -> None:
    args: argparse.Namespace = run.args
    print_rank_0(describe_run(run))
    check_save_folder(run)
    load_checkpoint(run)
    logger = Logger(run)

    def evaluate(split: str, is_final: bool = False) -> None:
        if args.eval_iters and run.datasets[split] is not None:
            logger.log_evaluation(run.evaluate(split), split, is_final)

    if run.progress.iteration >= args.train_iters > 0:
        print_rank_0(f"--train-iters {args.train_iters} is already reached; raise it to train further")
    while run.progress.iteration < args.train_iters:
        logger.timed_step()
        iteration = run.progress.iteration
        if _is_due(iteration, args.eval_interval):
            evaluate("valid")
        is_leaving = _is_due(iteration, args.exit_interval)
        if args.save and (is_leaving or iteration == args.train_iters or _is_due(iteration, args.save_interval)):
            save_checkpoint(run)
        if is_leaving:
            print_rank_0(f"exiting at iteration {iteration}, as --exit-interval asks")
            return
    evaluate("valid", is_final=True)
    evaluate("test", is_final=True)
