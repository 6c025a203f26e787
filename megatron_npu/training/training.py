"""`pretrain` and `posttrain`: set up Megatron's engine, and hand it to the loop."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from megatron_npu.core import parallel_state
from megatron_npu.core.enums import ModelType
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.failure import stopping_all_ranks, watching_other_ranks
from megatron_npu.options import from_flags
from megatron_npu.training import gpt, hugging_face, loop
from megatron_npu.training.arguments import ExtraArgsProvider
from megatron_npu.training.checkpointing.checkpointer import open_checkpoints
from megatron_npu.training.engines.megatron.engine import DatasetsProvider, MegatronEngine
from megatron_npu.training.engines.megatron.model_setup import ModelProvider
from megatron_npu.training.engines.megatron.state import MegatronState
from megatron_npu.training.engines.megatron.summary import describe_run
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.handover import hand_over
from megatron_npu.training.job import Job
from megatron_npu.training.tasks.task import Task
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
    task_provider: Callable[[], Task] | None = None,
) -> None:
    """Train as the command line says. A user's mistake on any rank ends every rank with a message and status 2.

    With `--stage`, the data and the loss come from `task_provider`. A program that gives none refuses that flag.
    """
    job = Job(
        model_provider=model_provider,
        datasets_provider=train_valid_test_dataset_provider,
        forward_step=forward_step_func,
        task_provider=task_provider,
        process_non_loss_data_func=process_non_loss_data_func,
        extra_args_provider=extra_args_provider,
        args_defaults=args_defaults,
        argv=argv,
    )
    _launch(job)


def posttrain(
    task_provider: Callable[[], Task],
    model_provider: ModelProvider = gpt.model_provider,
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: dict[str, Any] | None = None,
    *,
    argv: Sequence[str] | None = None,
) -> None:
    """As `pretrain`, on a task's data and loss. The providers can call `get_args` and `get_tokenizer`."""
    job = Job(
        model_provider=model_provider,
        forward_step=None,
        task_provider=task_provider,
        extra_args_provider=extra_args_provider,
        args_defaults=args_defaults,
        argv=argv,
    )
    _launch(job)


def _launch(job: Job) -> None:
    hand_over(job)  # under `plan` and `verify`, the script ends here
    owns_process_group, started = not dist.is_initialized(), time.monotonic()
    with stopping_all_ranks():
        args = job.initialize()
        with watching_other_ranks(), collectives.naming_lost_peers("a transfer between the ranks"):
            train(job.build_engine(args), started)
            collectives.barrier("the other ranks to finish")
    if owns_process_group:
        dist.destroy_process_group()


def train(engine: MegatronEngine, started: float | None = None) -> None:
    print_rank_0(describe_run(engine))
    flags = from_flags(CheckpointFlags, engine.args)
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    with open_checkpoints(flags, replicas, hugging_face.export if flags.enable_mg2hf_convert else None) as checkpoints:
        loop.train(MegatronState(engine, flags), checkpoints, started)
