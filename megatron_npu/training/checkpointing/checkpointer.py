"""The policy for saving and resuming, which both engines share: which checkpoint a run loads, and how much of it."""

import abc
import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.validation import StrictHandling
from megatron_npu.errors import CheckpointError
from megatron_npu.options import flag_of_name
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.claim import claiming
from megatron_npu.training.checkpointing.origin import Origin, find_origin
from megatron_npu.training.checkpointing.random_state import restore_random_state, sharded_random_state
from megatron_npu.training.checkpointing.writer import CheckpointWriter, Export
from megatron_npu.training.data.samples import Position
from megatron_npu.training.engines.engine import Engine, Progress
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.utils import print_rank_0

_NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state_machine", "untrained.")


class TaskState(abc.ABC):
    """A task's own part of a checkpoint, such as DPO's reference."""

    @abc.abstractmethod
    def gather(self) -> dict[str, Any]:
        """Plain values to save, equal on all ranks."""

    def before_loading(self, origin: Origin | None) -> None:  # noqa: B027
        """Called once, while the engine has the weights that it was built with."""

    @abc.abstractmethod
    def after_loading(self, origin: Origin | None, is_same_run: bool, end: int) -> None:
        """Called whenever the weights and the data's position are set. The run ends at sample `end`."""


class EngineState(abc.ABC):
    """An engine's own part of a checkpoint: its weights, its optimizer, and the description of its model."""

    engine: Engine
    layout: Any  # random streams are restored only from a checkpoint of the same layout
    task_state: TaskState | None = None

    @abc.abstractmethod
    def gather(self) -> dict[str, Any]:
        """The sharded state dict to save."""

    @abc.abstractmethod
    def start(self) -> bool:
        """For a run without a checkpoint. Returns whether it has loaded weights from `--load`."""

    @abc.abstractmethod
    def request(self, origin: Origin, is_same_run: bool, wants_optimizer: bool) -> dict[str, Any]:
        """Refuse a checkpoint of another model. Returns the sharded state dict to load, with `optimizer` if it can."""

    @abc.abstractmethod
    def take(self, origin: Origin, loaded: dict[str, Any], takes_optimizer: bool, takes_schedule: bool) -> None:
        """Put what has been loaded into the engine, whose progress is already restored."""

    def starts_new_run(self, origin: Origin) -> bool:
        """Whether to take only the weights of this checkpoint, as `--finetune` does."""
        return False

    def prepare_to_save(self) -> None:  # noqa: B027
        """Called once the weights are loaded, if the run saves checkpoints."""


class Checkpointer:
    """Every rank must make the same calls. Without `--save`, those that concern saving do nothing."""

    _state: EngineState

    def __init__(self, flags: CheckpointFlags, writer: CheckpointWriter | None) -> None:
        self.flags, self._writer, self.origin = flags, writer, find_origin(flags)
        self.latest = self.origin.folder if self.origin else None  # the checkpoint that was last loaded or saved
        self.loop_state: dict[str, Any] = {}  # the loop's part of the checkpoint that was loaded
        self.first_sample = 0  # the data can be read from this sample on
        self._is_same_run = False  # whether this run continues the run of the checkpoint that was last loaded

    def load(self, state: EngineState) -> None:
        """Resume from `--save`, or else start from `--load`. With no steps to train, save what `--load` gave."""
        self._state, engine, origin = state, state.engine, self.origin
        if state.task_state:
            state.task_state.before_loading(origin)
        position = self._resume(origin) if origin else None
        is_from_load = not origin.is_in_save if origin else state.start()
        if self._writer is not None:
            state.prepare_to_save()
        has_steps = self._resume_data(origin, position)
        if self._writer is not None:
            self._writer.continue_from(origin)
            if is_from_load and not has_steps:
                self._save(position, self.loop_state)
            elif has_steps and engine.args.on_spike == "rollback" and not (origin and origin.is_resumed):
                self.save(self.loop_state)  # so that a rollback always has a checkpoint

    def _resume_data(self, origin: Origin | None, position: Position) -> bool:
        """Returns whether any step is left to train."""
        engine = self._state.engine
        self.first_sample, end = engine.progress.consumed_train_samples, engine.start_from_progress()
        has_steps = engine.progress.iteration < engine.args.train_iters and not self.flags.skip_train
        if has_steps and (changes := engine.datasets["train"].resume(position, self.first_sample, end)):
            print_rank_0("the data blend or its length has changed:" + "".join(f"\n  {line}" for line in changes))
            self.loop_state.pop("spikes", None)  # other data may have another loss
        if task_state := self._state.task_state:
            task_state.after_loading(origin, self._is_same_run, end)
        return has_steps

    def roll_back(self, before: int) -> None:
        """Load the newest checkpoint from before this iteration, or else the oldest, and set the later ones aside."""
        assert self._writer is not None and self.latest is not None
        self._writer.wait()
        before = min(before, (folders.iteration_of(self.latest) or 0) + 1)  # later ones are from an abandoned run
        with ranks.together(f"read {self._writer.root}"):
            saved = folders.own_checkpoints(self._writer.root)
            folder = saved[max((iteration for iteration in saved if iteration < before), default=min(saved))]
            origin = Origin(folder, dist_checkpointing.load_common_state_dict(folder), True, True)
        self._resume_data(origin, self._resume(origin))
        self._writer.roll_back_to(self._state.engine.progress.iteration)
        self.latest = folder

    def _resume(self, origin: Origin) -> Position:
        state, engine, flags, common, folder = self._state, self._state.engine, self.flags, origin.common, origin.folder
        is_initial = not origin.is_resumed
        is_from_zero = (is_initial and flags.finetune) or folder.name == folders.RELEASE or state.starts_new_run(origin)
        self._is_same_run = is_same_run = "progress" in common and not is_from_zero  # a conversion has no progress
        takes_schedule = not (is_initial and flags.no_load_optim)
        takes_streams = is_same_run and common.get("layout") == state.layout and not (is_initial and flags.no_load_rng)
        request = state.request(origin, is_same_run, is_same_run and takes_schedule)
        takes_optimizer = "optimizer" in request
        loaded = read_strictly(request | ({"rng_state": sharded_random_state()} if takes_streams else {}), folder)
        if not is_from_zero:
            engine.progress = _stored_progress(common, engine.args.global_batch_size)
        state.take(origin, loaded, takes_optimizer, takes_schedule and not is_from_zero)

        iteration, consumed = engine.progress.iteration, engine.progress.consumed_train_samples
        if is_same_run:
            print_rank_0(f"resumed from {folder}, at iteration {iteration} of {engine.args.train_iters}")
        else:
            print_rank_0(
                f"loaded the weights of {folder}, and starting at iteration {iteration} and sample {consumed} with a "
                "fresh optimizer"
            )
        given = [flag_of_name(name) for name in ("finetune", "no_load_optim", "no_load_rng") if vars(flags)[name]]
        if origin.is_resumed and given:
            print_rank_0(f"--save holds this run's checkpoint, so it resumes in full, in spite of {', '.join(given)}")
        if is_same_run and not takes_optimizer:
            cause = "the checkpoint has no optimizer state" + " for these weights" * ("optimizer" in common)
            cause = "--no-load-optim is given" if "optimizer" in common and not takes_schedule else cause
            print_rank_0(f"warning: {cause}, so the run goes on with a fresh optimizer")
        if iteration and not takes_schedule:
            print_rank_0("warning: with --no-load-optim, the learning-rate schedule starts again, warm-up included")
        if takes_streams:
            restore_random_state(loaded["rng_state"])
        elif iteration:
            engine.reseed()
            has_moved = is_same_run and common.get("layout") not in (None, state.layout)
            print_rank_0("the layout has changed, so " * has_moved + "dropout draws from new random streams")
        self.loop_state = dict(common.get("loop", {})) if is_same_run else {}
        return common.get("data_position") if is_same_run else None

    def save(self, loop_state: dict[str, Any]) -> None:
        engine = self._state.engine
        self._save(engine.datasets["train"].position(engine.progress.consumed_train_samples), loop_state)

    def _save(self, position: Position, loop_state: dict[str, Any]) -> None:
        if self._writer is None:
            return
        progress = self._state.engine.progress
        state = {**self._state.gather(), "progress": dataclasses.asdict(progress), "data_position": position}
        state |= {"loop": loop_state, **(task_state.gather() if (task_state := self._state.task_state) else {})}
        if not self.flags.no_save_rng:
            state |= {"rng_state": sharded_random_state(), "layout": self._state.layout}
        self._writer.save(state, progress.iteration)
        self.latest = folders.checkpoint_folder(self._writer.root, progress.iteration)

    def poll(self) -> None:
        if self._writer is not None:
            self._writer.poll()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()


@contextlib.contextmanager
def open_checkpoints(
    flags: CheckpointFlags, replicas: dist.ProcessGroup | None = None, export: Export | None = None
) -> Iterator[Checkpointer]:
    """No other job writes to `--save` while this is open. CheckpointWriter explains `replicas` and `export`."""
    writes = bool(flags.save) and not flags.skip_train
    with claiming(flags.save if writes else None) as claim:
        yield Checkpointer(flags, CheckpointWriter(flags, replicas, export, claim) if writes else None)


def load_weights(state: EngineState, origin: Origin | None) -> None:
    """Load only the weights: from the checkpoint, or without one from `--load`. All ranks must call it."""
    if origin is None:
        state.start()
        return
    request = state.request(origin, is_same_run=False, wants_optimizer=False)
    state.take(origin, read_strictly(request, origin.folder), takes_optimizer=False, takes_schedule=False)


def read_strictly(request: dict[str, Any], folder: Path) -> dict[str, Any]:
    loaded, unused, lacking = dist_checkpointing.load(request, folder, strict=StrictHandling.RETURN_ALL)
    with ranks.together(f"load {folder}"):
        if lacking and all(key.startswith("optimizer.") for key in lacking):
            raise CheckpointError(
                f"{folder} lacks '{min(lacking)}', so it was saved with another optimizer; use that one, or give "
                "the checkpoint as --load with --no-load-optim and a new --save"
            )
        # A stored weight that nobody asked for also means that the checkpoint is of another model.
        StrictHandling.RAISE_ALL.report(folder, {key for key in unused if not key.startswith(_NOT_WEIGHTS)}, lacking)
    return loaded


def _stored_progress(common: dict[str, Any], batch: int) -> Progress:
    if "progress" in common:
        return Progress(**common["progress"])
    stored = common.get("args")  # where Megatron keeps it
    iteration = common["iteration"] if isinstance(common.get("iteration"), int) else 0
    if (consumed := getattr(stored, "consumed_train_samples", None)) is None:
        consumed = iteration * (getattr(stored, "global_batch_size", None) or batch)
    return Progress(iteration, consumed, getattr(stored, "consumed_valid_samples", None) or 0)
