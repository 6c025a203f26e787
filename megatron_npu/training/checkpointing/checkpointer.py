"""When and where a run saves, and what it resumes from."""

import dataclasses
import os
import random
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron_npu.core import collectives, device, dist_checkpointing, parallel_state
from megatron_npu.core.agreement import fail_together
from megatron_npu.core.dist_checkpointing.serialization import get_default_save_sharded_strategy
from megatron_npu.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron_npu.core.optimizer_param_scheduler import SETTINGS
from megatron_npu.core.rng import derive_seed, get_cuda_rng_tracker, model_parallel_cuda_manual_seed
from megatron_npu.errors import CheckpointError
from megatron_npu.training.run import Progress, Run
from megatron_npu.training.utils import print_rank_0

TRACKER = "latest_checkpointed_iteration.txt"


def checkpoint_folder(root: str, iteration: int) -> Path:
    return Path(root) / f"iter_{iteration:07d}"


@contextmanager
def _on_all_ranks(doing: str) -> Iterator[None]:
    with fail_together():
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"cannot {doing}: {error}. Check the path, its permissions and the disk") from error


def _latest_checkpoint(root: str | None) -> Path | None:
    tracker = Path(root or "") / TRACKER
    if root is None or not tracker.is_file():
        return None
    text = tracker.read_text(errors="replace").strip()
    if not text.isdecimal():
        raise CheckpointError(f"{tracker} holds {text[:40]!r}; write the number of the iteration to load into it")
    return checkpoint_folder(root, int(text))


def _random_state() -> dist_checkpointing.ShardedObject:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "host": torch.get_rng_state(),
        "device": device.default_generator().get_state(),
        "streams": get_cuda_rng_tracker().get_states(),
    }
    world = collectives.world()
    return dist_checkpointing.ShardedObject("rng_state", state, (world.size,), (world.rank,))


def _restore_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["host"])
    device.default_generator().set_state(state["device"])
    get_cuda_rng_tracker().set_states(state["streams"])


def _layout() -> dict[str, Any]:
    return {**dataclasses.asdict(parallel_state.get_topology()), "device": device.device_type()}


def _sharded_state(run: Run) -> dict[str, Any]:
    models = {f"model{index}": chunk.sharded_state_dict() for index, chunk in enumerate(run.model)}
    return {**models, "optimizer": run.optimizer.sharded_state_dict(models)}


def check_save_folder(run: Run) -> None:
    """Find out now, not after hours of training, that checkpoints cannot be written."""
    if root := run.args.save:
        with _on_all_ranks(f"write to --save {root}"):
            Path(root).mkdir(parents=True, exist_ok=True)
            probe = Path(root) / f".write_test_{run.args.rank}"
            probe.touch()
            probe.unlink()


def save_checkpoint(run: Run) -> None:
    """The tracker file moves on only once the checkpoint is complete."""
    root, iteration = run.args.save, run.progress.iteration
    folder, is_first = checkpoint_folder(root, iteration), run.args.rank == 0
    with _on_all_ranks(f"replace {folder}"):
        if is_first and folder.exists():  # left by a run that died before it moved the tracker
            shutil.rmtree(folder)
    state = {
        **_sharded_state(run),
        "rng_state": _random_state(),
        "progress": dataclasses.asdict(run.progress),
        "opt_param_scheduler": run.scheduler.state_dict(),
        "layout": _layout(),
    }
    replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
    dist_checkpointing.save(
        state, folder, FullyParallelSaveStrategyWrapper(get_default_save_sharded_strategy(), replicas)
    )
    with _on_all_ranks(f"write {Path(root) / TRACKER}"):
        if is_first:
            with open(draft := Path(root) / f"{TRACKER}.tmp", "w") as file:
                file.write(str(iteration))
                file.flush()
                os.fsync(file.fileno())
            draft.replace(Path(root) / TRACKER)
    print_rank_0(f"saved the checkpoint of iteration {iteration} to {folder}")


def load_checkpoint(run: Run) -> None:
    """Resume from `--save` if it holds a checkpoint, else from `--load`."""
    args = run.args
    with _on_all_ranks("read the checkpoint"):
        folder = _latest_checkpoint(args.save) or _latest_checkpoint(args.load)
        if folder is None and args.exit_on_missing_checkpoint:
            raise CheckpointError(
                f"--load {args.load} has no {TRACKER}; fix the path, or drop --exit-on-missing-checkpoint"
            )
        common = dist_checkpointing.load_common_state_dict(folder) if folder else {}
    if folder is None:
        if args.load:
            print_rank_0(f"--load {args.load} holds no checkpoint, so training starts from random weights")
        return

    is_same_layout = common["layout"] == _layout()
    state = dist_checkpointing.load(
        {**_sharded_state(run), **({"rng_state": _random_state()} if is_same_layout else {})}, folder
    )
    for index, chunk in enumerate(run.model):
        chunk.load_state_dict(state[f"model{index}"])
    run.optimizer.load_state_dict(state["optimizer"])
    run.scheduler.load_state_dict(stored := state["opt_param_scheduler"])
    run.progress = Progress(**state["progress"])
    print_rank_0(f"resumed from {folder}, at iteration {run.progress.iteration}")
    if changes := [f"{n} {stored[n]} -> {now}" for n in SETTINGS if (now := getattr(run.scheduler, n)) != stored[n]]:
        print_rank_0(f"the schedule follows the flags, which have changed (steps count samples): {', '.join(changes)}")
    if is_same_layout:
        _restore_random_state(state["rng_state"])
    else:
        model_parallel_cuda_manual_seed(derive_seed(args.seed, run.progress.iteration))
        print_rank_0("the layout has changed, so dropout draws from new random streams")
