"""`megatron-npu fsdp2`: set up, then step, log and save; at the end, export."""

import statistics
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_npu.core import collectives, device, hccl
from megatron_npu.core.job import join_job
from megatron_npu.errors import UserError
from megatron_npu.training.checkpointing.claim import Claim, claiming
from megatron_npu.training.checkpointing.leaving import ExitWatch
from megatron_npu.training.failure import stopping_all_ranks, watching_other_ranks
from megatron_npu.training.fsdp2.checkpoints import Checkpoints, is_exported
from megatron_npu.training.fsdp2.config_file import read_settings
from megatron_npu.training.fsdp2.export import export
from megatron_npu.training.fsdp2.run import Run, StepResult
from megatron_npu.training.fsdp2.settings import Settings, in_key_terms
from megatron_npu.training.logger import Field, seven_digits, step_line
from megatron_npu.training.utils import print_rank_0, print_rank_last


def launch(argv: Sequence[str]) -> None:
    """Train as the command line says. A user's mistake on any rank ends every rank with a message and status 2."""
    owns_process_group = not dist.is_initialized()
    with stopping_all_ranks():
        settings = read_settings(argv)
        if settings.training.full_determinism:
            device.use_deterministic_kernels()
        join_job(timedelta(minutes=settings.training.distributed_timeout_minutes), buffer_megabytes=hccl.small_buffer())
        with watching_other_ranks():
            train(settings)
    if owns_process_group:
        dist.destroy_process_group()


def train(settings: Settings) -> None:
    """All ranks must call it, with a process group."""
    try:
        with (
            collectives.naming_lost_peers("a transfer of FSDP's weights or gradients"),
            claiming(Path(settings.training.output_dir) / "checkpoints") as claim,
        ):
            _train(settings, claim)
    except UserError as error:
        raise type(error)(*(in_key_terms(str(text)) for text in error.args)) from error


def _train(settings: Settings, claim: Claim | None) -> None:
    checkpoints = Checkpoints(settings.training, claim)
    if checkpoints.origin is not None:  # it has every weight
        settings.model.allow_missing_weights = True
    run = Run(settings)
    print_rank_0(_describe(run))
    checkpoints.resume(run)
    has_steps = run.progress.iteration < run.total_steps
    if not has_steps:
        key = "max_steps" if settings.training.max_steps > 0 else "num_train_epochs"
        print_rank_0(f"all {run.total_steps} steps are done; raise training.{key} to train further")
    with ExitWatch(checkpoints.flags) as watch:
        reason = _loop(run, checkpoints, watch)
        checkpoints.writer.close()
    if reason:
        print_rank_0(f"exiting at iteration {run.progress.iteration}, {reason}")
    # The last collective, since the others would time out during a long export.
    collectives.barrier("the other ranks to finish")
    if reason or not settings.training.save_hf_weights or dist.get_rank() != 0:
        return
    assert checkpoints.latest is not None
    folder = Path(settings.training.output_dir) / "huggingface"
    if has_steps or not is_exported(checkpoints.latest, folder):
        export(checkpoints.latest, folder, checkpoints.record, settings.model.trust_remote_code)
        print_rank_0(f"exported iteration {run.progress.iteration} to {folder}")


def _loop(run: Run, checkpoints: Checkpoints, watch: ExitWatch) -> str | None:
    """Returns the reason for leaving, unless the run has reached its end."""
    keys, reason = run.settings.training, None
    steps, seconds = list[StepResult](), 0.0
    while run.progress.iteration < run.total_steps and not reason:
        start = time.perf_counter()
        steps.append(run.train_step())
        iteration = run.progress.iteration
        if is_logged := iteration % keys.logging_steps == 0:
            device.synchronize()
        seconds += time.perf_counter() - start
        if is_logged:
            print_rank_last(step_line(iteration, run.total_steps, _fields(run, steps, seconds)))
            steps, seconds = [], 0.0
        reason = watch.reason(iteration)
        if reason or iteration == run.total_steps or (keys.save_steps and iteration % keys.save_steps == 0):
            checkpoints.save(run)
    return reason


def _fields(run: Run, steps: list[StepResult], seconds: float) -> list[Field]:
    last = steps[-1]
    return [
        ("consumed samples", run.progress.consumed_train_samples, "12d"),
        ("elapsed time per iteration (ms)", 1000 * seconds / len(steps), ".1f"),
        ("learning rate", last.learning_rate, ".6E"),
        ("global batch size", run.global_batch, "5d"),
        *((name, statistics.fmean(step.losses[name] for step in steps), ".6E") for name in last.losses),
        ("loss scale", 1.0, ".1f"),
        ("grad norm", last.grad_norm, seven_digits(last.grad_norm)),
        # A step that is not finite ends the run.
        ("number of skipped iterations", 0, "3d"),
        ("number of nan iterations", 0, "3d"),
        ("tokens/s", sum(step.tokens for step in steps) / seconds, ".0f"),
        ("peak memory (MiB)", device.peak_memory_bytes() / 2**20, ".0f"),
    ]


def _describe(run: Run) -> str:
    settings = run.settings
    model: Any = run.engine.model
    parallel, idle = settings.parallel, [*settings.without_effect(), *run.source.without_effect]
    sizes = {name: size for name, size in vars(parallel).items() if name.endswith("_size")}
    weights = "new weights" if settings.model.train_from_scratch else "the weights"
    lines = [
        f"model: {model.config.model_type} with {sum(param.numel() for param in model.parameters()):,} parameters in "
        f"{parallel.param_dtype}, from {weights} of {run.pretrained.folder}",
        f"ranks: {collectives.world().size} x {device.describe()}; "
        + ", ".join(f"{name} {size}" for name, size in sizes.items()),
        *filter(None, [run.engine.quantization]),
        f"steps: {run.total_steps} of {run.global_batch} samples, each "
        + (f"{settings.data.cutoff_len} tokens of joined documents" if run.source.is_joined else "of whole records"),
        *([f"these keys have no effect:{''.join(f'{chr(10)}  {note}' for note in idle)}"] if idle else []),
    ]
    positions = getattr(run.pretrained.config.get_text_config(), "max_position_embeddings", None)
    if positions and settings.data.cutoff_len > positions:
        lines.append(f"warning: data.cutoff_len is {settings.data.cutoff_len}, and the model has {positions} positions")
    return "\n".join(lines)
