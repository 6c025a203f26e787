"""`megatron-npu fsdp2`: set up the FSDP2 engine, hand it to the loop, and export the result."""

import argparse
import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.fsdp2.parallel_state import mesh_sizes
from megatron_npu.core.runtime import collectives, hccl
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.runtime.failure import stopping_all_ranks, watching_other_ranks
from megatron_npu.core.runtime.job import join_job
from megatron_npu.errors import naming_options
from megatron_npu.limits import SAMPLES
from megatron_npu.options import default_of, fields_by_name, from_flags
from megatron_npu.training import loop
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.checkpointer import Checkpointer, open_checkpoints
from megatron_npu.training.data.file_source import FileSource, find_source
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from megatron_npu.training.engines.fsdp2.export import export
from megatron_npu.training.engines.fsdp2.lora_state import rank_to_load
from megatron_npu.training.engines.fsdp2.model import Pretrained, engine_config
from megatron_npu.training.engines.fsdp2.reference import Fsdp2Reference, require_same_stage
from megatron_npu.training.engines.fsdp2.state import Fsdp2State, is_exported, require_own_checkpoint
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.flags.config_file import read_settings
from megatron_npu.training.flags.fsdp2 import KEY_NAMES, Settings
from megatron_npu.training.flags.run import LogFlags, RunFlags, ScheduleFlags
from megatron_npu.training.flags.stage import dpo_notices
from megatron_npu.training.metrics.profiling import ProfileFlags
from megatron_npu.training.tasks.dpo import DpoFileTask, PreferenceTask
from megatron_npu.training.tasks.file_task import FileTask
from megatron_npu.training.tasks.task import Task
from megatron_npu.training.utils import print_rank_0


def launch(argv: Sequence[str]) -> None:
    """Train as the command line says. A user's mistake on any rank ends every rank with a message and status 2."""
    owns_process_group = not dist.is_initialized()
    with stopping_all_ranks(), naming_options(KEY_NAMES):
        settings = read_settings(argv)
        if settings.training.full_determinism:
            device.use_deterministic_kernels()
        join_job(timedelta(minutes=settings.training.distributed_timeout_minutes), buffer_megabytes=hccl.small_buffer())
        with watching_other_ranks():
            train(settings)
    if owns_process_group:
        dist.destroy_process_group()


def train(settings: Settings, task: Task | None = None) -> None:
    """All ranks must call it, with a process group. The task is by default that of the keys under `data`."""
    with naming_options(KEY_NAMES), collectives.naming_lost_peers("a transfer of FSDP's weights or gradients"):
        args = _loop_args(settings)
        with open_checkpoints(from_flags(CheckpointFlags, args)) as checkpoints:
            _train(settings, args, task, checkpoints)


def _loop_args(settings: Settings) -> argparse.Namespace:
    """The settings that the loop and the scheduler read, under the names of `pretrain`'s flags."""
    keys, size = settings.training, settings.training.per_device_train_batch_size
    save, load, step = Path(keys.output_dir) / "checkpoints", keys.resume_from_checkpoint, None
    if load and (Path(load) / "checkpoints").is_dir():
        load = str(Path(load) / "checkpoints")
    if load and Path(load).resolve().parent == save.resolve() and Path(load).is_dir():
        step = folders.iteration_of(Path(load).resolve())
    data_ranks = mesh_sizes(engine_config(settings), collectives.world().size)["dp_fsdp"]
    groups = RunFlags, ScheduleFlags, LogFlags, ProfileFlags, CheckpointFlags
    values = {name: default_of(field) for name, field in fields_by_name(*groups).items()} | vars(keys)
    values.update(
        micro_batch_size=size,
        global_batch_size=size * keys.gradient_accumulation_steps * data_ranks,
        lr_decay_style=keys.lr_scheduler_type,
        log_interval=keys.logging_steps,
        eval_interval=keys.eval_steps,
        eval_iters=(keys.eval_iters or SAMPLES.most) if keys.eval_steps or keys.skip_train else 0,
        check_for_nan_in_loss_and_grad=not keys.skip_nonfinite_steps,
        save=str(save),
        save_interval=keys.save_steps or None,
        keep_last_n_checkpoints=keys.save_total_limit,
        load=load,
        ckpt_step=step,
    )
    return argparse.Namespace(**values)


def _train(settings: Settings, args: argparse.Namespace, task: Task | None, checkpoints: Checkpointer) -> None:
    require_own_checkpoint(checkpoints.origin, settings.training.resume_from_checkpoint)
    is_dpo = isinstance(task, PreferenceTask) if task else settings.training.stage == "dpo"
    require_same_stage(checkpoints.origin, is_dpo)
    if checkpoints.origin is not None:  # it has every weight
        settings.model.allow_missing_weights = True
    with fail_together():
        source, pretrained = None if task else find_source(settings), Pretrained(settings.model)
        tokenizer = pretrained.tokenizer(is_needed=bool(source and source.files))
    pretrained.least_rank = rank_to_load(pretrained, checkpoints.origin)
    if source is not None:
        kind = DpoFileTask if is_dpo else FileTask
        task = kind(settings, source, tokenizer, pretrained.config.get_text_config(), args.global_batch_size)
    assert task is not None
    if isinstance(task, FileTask) and checkpoints.origin is not None:
        task.resumed_position = checkpoints.origin.common.get("data_position")
    engine = Fsdp2Engine(settings, args, pretrained, task)
    print_rank_0(_describe(engine, source))
    state = Fsdp2State(engine, tokenizer)
    if isinstance(task, PreferenceTask):
        state.task_state = Fsdp2Reference(engine, task)
    is_finished = loop.train(state, checkpoints)
    # The last collective, since the others would time out during a long export.
    collectives.barrier("the other ranks to finish")
    if is_finished and settings.training.save_hf_weights and not args.skip_train and dist.get_rank() == 0:
        latest, folder = checkpoints.latest, Path(settings.training.output_dir) / "huggingface"
        assert latest is not None
        if not is_exported(latest, folder):
            export(latest, folder, state.record, settings.model.trust_remote_code)
            print_rank_0(f"exported iteration {engine.progress.iteration} to {folder}")


def _has_dropout(config: Any) -> bool:
    """Configs of GPT-2's kind also have one for a classifier's head, which is not built."""
    rates = (x for key, x in config.to_dict().items() if re.fullmatch("(?!summary|classifier).*(dropout|pdrop).*", key))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def _describe(engine: Fsdp2Engine, source: FileSource | None) -> str:
    settings, args, task = engine.settings, engine.args, engine.task
    model: Any = engine.parallel.model
    parallel, idle = settings.parallel, [*settings.without_effect(), *(source.without_effect if source else ())]
    is_joined = source is not None and source.is_joined
    sizes = {name: size for name, size in vars(parallel).items() if name.endswith("_size")}
    weights = "new weights" if settings.model.train_from_scratch else "the weights"
    lines = [
        f"model: {model.config.model_type} with {sum(param.numel() for param in model.parameters()):,} parameters in "
        f"{parallel.param_dtype}, from {weights} of {engine.pretrained.folder}",
        f"ranks: {collectives.world().size} x {device.describe()}; "
        + ", ".join(f"{name} {size}" for name, size in sizes.items()),
        *filter(None, [engine.parallel.quantization]),
        f"steps: {args.train_iters} of {args.global_batch_size} samples, each "
        + (f"{settings.data.cutoff_len} tokens of joined documents" if is_joined else "of whole records"),
        *([f"task: {task.describe()}; a sample is a pair of two rows"] if isinstance(task, PreferenceTask) else []),
        *(f"warning: {notice}" for notice in dpo_notices(args, _has_dropout(model.config.get_text_config()))),
        *(["these keys have no effect:", *(f"  {note}" for note in idle)] if idle else []),
    ]
    positions = getattr(engine.pretrained.config.get_text_config(), "max_position_embeddings", None)
    if positions and settings.data.cutoff_len > positions:
        lines.append(f"warning: data.cutoff_len is {settings.data.cutoff_len}, and the model has {positions} positions")
    return "\n".join(lines)
