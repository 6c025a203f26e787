"""Writes a run's checkpoints, so that the tracker always names a complete one. Every rank must make the same calls."""

import functools
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.serialization import get_default_save_sharded_strategy
from megatron_npu.core.dist_checkpointing.staging import release_staging_buffers
from megatron_npu.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest
from megatron_npu.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron_npu.core.runtime import job
from megatron_npu.errors import CheckpointError, named
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.claim import Claim
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.checkpointing.stalls import ending_if_stalled
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.utils import print_rank_0

_VISIBLE_WITHIN_SECONDS = 3
_POLL_SECONDS = 0.02
Export = Callable[[Path, Path], Any]


class CheckpointWriter:
    """`replicas` share the writing. `export(checkpoint, folder)` runs on rank 0, in a thread, after each save."""

    def __init__(
        self, flags: CheckpointFlags, replicas: dist.ProcessGroup | None, export: Export | None, claim: Claim | None
    ) -> None:
        assert flags.save is not None
        self.flags, self.root, self._export = flags, Path(flags.save), export
        self._strategy = FullyParallelSaveStrategyWrapper(get_default_save_sharded_strategy(), replicas)
        self._queue = AsyncCallsQueue()
        self._claim = claim
        self._base: int | None = None  # the iteration that the run last loaded or saved in this folder
        self._unpublished: Path | None = None  # what is being saved in the background
        self._check_folder()
        self._announce()

    def _check_folder(self) -> None:
        """Find out now, not after hours of training, that checkpoints cannot be written."""
        name = f".write_test_{ranks.gather_on_all(uuid.uuid4().hex)[0]}"
        own = self.root / f"{name}_{ranks.rank()}"
        with ranks.together(f"write to {named('--save')} {self.root}"):
            self.root.mkdir(parents=True, exist_ok=True)
            own.touch()
        try:
            with ranks.together(f"read {named('--save')} {self.root}"):
                deadline = time.monotonic() + _VISIBLE_WITHIN_SECONDS
                while not (self.root / f"{name}_0").exists():
                    if time.monotonic() > deadline:
                        raise CheckpointError(
                            f"rank {ranks.rank()} does not see what rank 0 writes to {named('--save')} {self.root}. A "
                            "checkpoint in pieces on several nodes could not be resumed or exported, so even with "
                            f"--no-shared-storage, give a {named('--save')} that every node mounts"
                        )
                    time.sleep(_POLL_SECONDS)
        finally:
            own.unlink(missing_ok=True)

    def _announce(self) -> None:
        flags, keep = self.flags, self.flags.keep_last_n_checkpoints
        print_rank_0(
            f"checkpoints go to {self.root} in the torch_dist format"
            + ("" if flags.ckpt_format == "torch_dist" else f" (not --ckpt-format {flags.ckpt_format})")
            + ", which any layout resumes from"
            + (", in the background" if flags.async_save else "")
            + (f"; the newest {keep} are kept" if keep else "")
        )
        if flags.no_save_optim:
            print_rank_0(
                "warning: --no-save-optim leaves the optimizer out of checkpoints, so an interrupted run cannot go on "
                "as it would have; drop the flag unless only the weights matter"
            )
        if flags.no_save_rng:
            print_rank_0("warning: with --no-save-rng, dropout draws from new random streams after an interruption")

    def continue_from(self, origin: Origin | None) -> None:
        """Note which checkpoint was loaded. Newer checkpoints in the folder are from steps that the run abandons."""
        if origin is None or not origin.is_resumed or (base := folders.iteration_of(origin.folder)) is None:
            return
        self._base = base
        if ranks.rank() == 0 and (later := [str(n) for n in folders.own_checkpoints(self.root) if n > base]):
            target = self.root / folders.SET_ASIDE
            print_rank_0(f"the next save moves the later checkpoints, of iterations {', '.join(later)}, to {target}")
        if self._export is not None and not ranks.gather_on_all(folders.export_folder(self.root, base).exists())[0]:
            self._start_export(origin.folder, base)

    def roll_back_to(self, iteration: int) -> None:
        """Set the later checkpoints aside now, so that a run that is interrupted resumes from this one."""
        self._base = iteration
        self._make_room(iteration + 1)

    def _make_room(self, iteration: int) -> None:
        with ranks.together(f"make room for {folders.checkpoint_folder(self.root, iteration)}"):
            self._check_claim()
            for moved in folders.make_room(self.root, self._base, iteration) if ranks.rank() == 0 else ():
                print_rank_0(f"kept what an earlier run saved as {moved}; delete it when it is no longer needed")

    def save(self, state: dict[str, Any], iteration: int) -> None:
        self.wait()
        folder = folders.checkpoint_folder(self.root, iteration)
        with ending_if_stalled(folder):
            self._make_room(iteration)
            request = dist_checkpointing.save(
                {**state, "ckpt_step": self.flags.ckpt_step},
                folder,
                self._strategy,
                async_sharded_save=self.flags.async_save,
                require_finite=True,
            )
            if request is None:
                self._publish(folder, iteration)
            else:
                request.add_finalize_fn(functools.partial(self._publish, folder, iteration))
                self._queue.schedule_async_request(request)
                self._unpublished = folder

    def _check_claim(self) -> None:
        if self._claim is not None:
            self._claim.check()

    def _publish(self, folder: Path, iteration: int) -> None:
        self._unpublished = None
        with ranks.together(f"write {self.root / folders.TRACKER}"):
            self._check_claim()
            if ranks.rank() == 0:
                folders.write_tracker(self.root, iteration)
                print_rank_0(f"saved the checkpoint of iteration {iteration} to {folder}")
                self._prune(iteration)
        self._base = iteration
        if self._export is not None:
            self._start_export(folder, iteration)

    def _start_export(self, folder: Path, iteration: int) -> None:
        out = folders.export_folder(self.root, iteration)
        outcome = f"exported iteration {iteration} to {out}"

        def export() -> None:
            nonlocal outcome
            assert self._export is not None
            try:
                self._export(folder, out)
            except Exception as error:  # the checkpoint is safe, so a failed export must not end the run
                outcome = (
                    f"warning: iteration {iteration} was not exported: {error}\n"
                    f"To try again: megatron-npu convert --load-dir {folder} --save-dir {out} --to hf"
                )

        request = AsyncRequest(export if ranks.rank() == 0 else None, (), [lambda: print_rank_0(outcome)])
        self._queue.schedule_async_request(request)

    def _prune(self, iteration: int) -> None:
        try:
            for old in folders.prune(self.root, iteration, self.flags.keep_last_n_checkpoints):
                print_rank_0(f"deleted {old}, as {named('--keep-last-n-checkpoints')} asks")
        except OSError as error:
            print_rank_0(f"warning: cannot delete old checkpoints from {self.root}: {error}")

    def poll(self) -> None:
        """Publish what has been written in the background. With nothing under way, this makes no collective call."""
        self._queue.maybe_finalize_async_calls()

    def wait(self) -> None:
        # By polling, since a rank that blocked in a collective would time out during another's long export.
        if self._unpublished is not None:
            with ending_if_stalled(self._unpublished):
                while self._unpublished is not None and self._queue.get_num_unfinalized_calls():
                    self._poll_and_pause()
        since = time.monotonic()
        while self._queue.get_num_unfinalized_calls():  # an export may be long and silent, so it has no timeout
            self._poll_and_pause()
            if (seconds := time.monotonic() - since) > job.timeout_seconds():
                print_rank_0(f"warning: training has waited another {seconds:.0f} s for an export under {self.root}")
                since = time.monotonic()

    def _poll_and_pause(self) -> None:
        if not self._queue.maybe_finalize_async_calls():
            time.sleep(_POLL_SECONDS)

    def close(self) -> None:
        self.wait()
        self._queue.close()
        release_staging_buffers()
