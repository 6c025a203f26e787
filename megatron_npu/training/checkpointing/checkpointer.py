"""Puts a `Run` into a checkpoint, and takes it out of ours, Megatron's or a Hugging Face folder."""

import argparse
import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from megatron_npu.core import device, dist_checkpointing, parallel_state
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.validation import StrictHandling
from megatron_npu.core.rng import derive_seed, model_parallel_cuda_manual_seed
from megatron_npu.core.weight_files import WeightFiles
from megatron_npu.errors import CheckpointError
from megatron_npu.options import from_flags
from megatron_npu.training import hugging_face
from megatron_npu.training.checkpoint_flags import CheckpointFlags
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.claim import Claim
from megatron_npu.training.checkpointing.layer_numbers import renumber_as_stored
from megatron_npu.training.checkpointing.origin import Origin, find_origin
from megatron_npu.training.checkpointing.random_state import restore_random_state, sharded_random_state
from megatron_npu.training.checkpointing.stored_flags import check_architecture, plain_args
from megatron_npu.training.checkpointing.writer import CheckpointWriter
from megatron_npu.training.global_vars import get_tokenizer
from megatron_npu.training.hugging_face.assets import with_tokenizer_of
from megatron_npu.training.routing_flags import routing_in_effect
from megatron_npu.training.run import Progress, Run
from megatron_npu.training.schedule import resume_scheduler
from megatron_npu.training.utils import print_rank_0

_NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state_machine")
_RANDOM = "random"


def _layout() -> dict[str, Any]:
    return {**dataclasses.asdict(parallel_state.get_topology()), "device": device.device_type()}


class Checkpointer:
    """Every rank must make the same calls. Without `--save`, those that concern saving do nothing."""

    def __init__(self, run: Run, claim: Claim | None = None) -> None:
        self.run, self.flags = run, from_flags(CheckpointFlags, run.args)
        self._files: dict[str, bytes] = {}
        # The digest of the Hugging Face folder that the run began from. None if it began from a checkpoint.
        self._first_weights: str | None = _RANDOM
        self._writer: CheckpointWriter | None = None
        if self.flags.save:
            export = hugging_face.export if self.flags.enable_mg2hf_convert else None
            replicas = parallel_state.get_data_parallel_group(with_context_parallel=True)
            self._writer = CheckpointWriter(self.flags, replicas, export, claim=claim)

    def _models(self) -> dict[str, Any]:
        return {f"model{index}": chunk.sharded_state_dict() for index, chunk in enumerate(self.run.model)}

    def save(self) -> None:
        self._save(self.run.data_position())

    def _save(self, position: dict[str, Any] | None) -> None:
        if self._writer is None:
            return
        run, models = self.run, self._models()
        state = {
            **models,
            "args": plain_args(run.args),
            "hugging_face_files": self._files,
            "first_weights": self._first_weights,
            "iteration": run.progress.iteration,
            "progress": dataclasses.asdict(run.progress),
            "data_position": position,
            "opt_param_scheduler": run.scheduler.state_dict(),
        }
        if not self.flags.no_save_optim:
            state["optimizer"] = run.optimizer.sharded_state_dict(models)
        if not self.flags.no_save_rng:
            state |= {"rng_state": sharded_random_state(), "layout": _layout()}
        self._writer.save(state, run.progress.iteration)

    def poll(self) -> None:
        if self._writer is not None:
            self._writer.poll()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def load(self) -> None:
        """Resume from a checkpoint in `--save`, or else start from `--load`, which is saved if no step is due."""
        flags, position, is_from_load = self.flags, None, False
        if origin := find_origin(flags):
            self._first_weights = origin.common.get("first_weights") if origin.is_in_save else None
            self._require_same_start(origin)
            position, is_from_load = self._load_checkpoint(origin), not origin.is_in_save
        elif flags.load and self._is_hugging_face(flags.load):
            self._load_hugging_face(flags.load)
            is_from_load = True
        elif needs := self._flags_that_need_weights():
            raise CheckpointError(
                f"--load {flags.load or '(not given)'} has neither a {folders.TRACKER} nor a Hugging Face config.json "
                f"with weights, and there is no checkpoint in --save; fix the path, or drop {needs}"
            )
        elif flags.load:
            print_rank_0(
                f"--load {flags.load} holds no checkpoint, so training starts from random weights; "
                "--exit-on-missing-checkpoint makes that an error"
            )
        if changes := self.run.resume_data(position):
            print_rank_0("the data blend or its length has changed:" + "".join(f"\n  {line}" for line in changes))
        if self._writer is not None:
            self._choose_files()
            self._writer.continue_from(origin)
            if is_from_load and self.run.progress.iteration >= self.run.args.train_iters:
                self._save(position)

    def _require_same_start(self, origin: Origin) -> None:
        """A script that names another model than its --save began from means that model."""
        load, named = self.flags.load, self._first_weights
        with ranks.together(f"read --load {load}"):
            if self._first_weights and load and hugging_face.is_hugging_face_folder(load):
                with contextlib.suppress(CheckpointError):  # a resumed run does not need the weights to be there
                    named = WeightFiles(Path(load)).digest()
            if named != self._first_weights:
                kind = "random weights, and not from" if self._first_weights == _RANDOM else "other weights than"
                raise CheckpointError(
                    f"{origin.folder} began from {kind} those of --load {load}. To resume it, drop --load. "
                    f"To start from {load}, change --save"
                )

    def _flags_that_need_weights(self) -> str:
        flags = self.flags
        given = {
            "--enable-hf2mg-convert": flags.enable_hf2mg_convert,
            "--exit-on-missing-checkpoint": flags.exit_on_missing_checkpoint,
            "--finetune": flags.finetune and flags.load,
        }
        return " and ".join(flag for flag, is_given in given.items() if is_given)

    def _is_hugging_face(self, path: str) -> bool:
        with ranks.together(f"read --load {path}"):
            is_here = hugging_face.is_hugging_face_folder(path)
        if len(set(found := ranks.gather_on_all(is_here))) > 1:
            raise CheckpointError(f"rank {found.index(False)} finds no model in --load {path}; copy it to every node")
        return is_here

    def _load_hugging_face(self, path: str) -> None:
        hugging_face.load_weights(self.run.model, Path(path), self.run.args)
        self.run.optimizer.reload_model_params()
        with ranks.together(f"read --load {path}"):
            self._files = hugging_face.read_assets(Path(path))
            self._first_weights = WeightFiles(Path(path)).digest()
        print_rank_0(f"loaded the weights of the Hugging Face model {path}; the optimizer starts afresh")

    def _choose_files(self) -> None:
        flags = self.flags
        with ranks.together("read the Hugging Face config and tokenizer"):
            # A resumed run's script may still name a folder that has gone.
            if flags.hf_cfg_dir and (Path(flags.hf_cfg_dir).is_dir() or not self._files):
                if not (Path(flags.hf_cfg_dir) / "config.json").is_file():
                    raise CheckpointError(f"--hf-cfg-dir {flags.hf_cfg_dir} has no config.json; fix the path")
                self._files = hugging_face.read_assets(Path(flags.hf_cfg_dir))
            self._files = with_tokenizer_of(self._files, self.run.args, get_tokenizer())
            if flags.enable_mg2hf_convert:
                hugging_face.check_exportable(self.run.args, self._files)

    def _load_checkpoint(self, origin: Origin) -> dict[str, Any] | None:
        """Returns the data position."""
        run, flags, common, folder = self.run, self.flags, origin.common, origin.folder
        is_ours, is_initial = "hugging_face_files" in common, not origin.is_resumed  # a conversion has no progress
        is_from_zero = (is_initial and flags.finetune) or folder.name == folders.RELEASE
        takes_state = "progress" in common and not is_from_zero
        takes_schedule = not (is_initial and flags.no_load_optim)
        takes_optimizer = takes_state and takes_schedule and "optimizer" in common
        takes_streams = takes_state and common.get("layout") == _layout() and not (is_initial and flags.no_load_rng)
        source = f"the checkpoint {folder}"
        stored = common.get("args")
        if not is_ours and isinstance(stored, argparse.Namespace):  # ours hold the routing that was in effect
            stored = argparse.Namespace(**vars(stored) | routing_in_effect(stored))
        for change in check_architecture(stored, run.args, source, takes_state, is_ours):
            print_rank_0(f"warning: {change}")
        state = self._read(origin, takes_optimizer, takes_streams)
        self._files = common.get("hugging_face_files") or {}

        if takes_state:
            run.progress = Progress(**common["progress"])
            if takes_schedule:
                self._resume_schedule(common["opt_param_scheduler"], stored)
            print_rank_0(f"resumed from {folder}, at iteration {run.progress.iteration}")
        else:
            if not is_from_zero:
                self._take_upstream_progress(common, takes_schedule)
            print_rank_0(
                f"loaded the weights of {folder}, and starting at iteration {run.progress.iteration} and sample "
                f"{run.progress.consumed_train_samples} with a fresh optimizer"
            )
        given = [
            f"--{name.replace('_', '-')}" for name in ("finetune", "no_load_optim", "no_load_rng") if vars(flags)[name]
        ]
        if origin.is_resumed and given:
            print_rank_0(f"--save holds this run's checkpoint, so it resumes in full, in spite of {', '.join(given)}")
        if takes_state and not takes_optimizer:
            cause = "--no-load-optim is given" if "optimizer" in common else "the checkpoint has no optimizer state"
            print_rank_0(f"warning: {cause}, so the run goes on with a fresh optimizer")
        if run.progress.iteration and not takes_schedule:
            print_rank_0("warning: with --no-load-optim, the learning-rate schedule starts again, warm-up included")
        if takes_streams:
            restore_random_state(state["rng_state"])
        elif run.progress.iteration:
            model_parallel_cuda_manual_seed(derive_seed(run.args.seed, run.progress.iteration))
            has_moved = takes_state and common.get("layout") not in (None, _layout())
            print_rank_0("the layout has changed, so " * has_moved + "dropout draws from new random streams")
        return common.get("data_position") if takes_state else None

    def _read(self, origin: Origin, takes_optimizer: bool, takes_streams: bool) -> dict[str, Any]:
        run, request, folder = self.run, self._models(), origin.folder
        if run.args.noop_layers or getattr(origin.common.get("args"), "noop_layers", None):
            renumber_as_stored(request, folder)
        if takes_optimizer:
            has_ema = "ema_updates" in origin.common["optimizer"]
            request["optimizer"] = run.optimizer.sharded_state_dict(dict(request), is_loading=True, with_ema=has_ema)
            if run.args.optimizer_selection == "fused_ema_adamw" and not has_ema:
                print_rank_0("the checkpoint has no moving average of the weights, so that starts from them now")
        if takes_streams:
            request["rng_state"] = sharded_random_state()
        state, unused, lacking = dist_checkpointing.load(request, folder, strict=StrictHandling.RETURN_ALL)
        with ranks.together(f"load {folder}"):
            if lacking and all(key.startswith("optimizer.") for key in lacking):
                raise CheckpointError(
                    f"{folder} lacks '{min(lacking)}', so it was saved with another optimizer; use that one, or give "
                    "the checkpoint as --load with --no-load-optim and a new --save"
                )
            # A weight that is left over means another model, as surely as one that is lacking.
            StrictHandling.RAISE_ALL.report(
                folder, {key for key in unused if not key.startswith(_NOT_WEIGHTS)}, lacking
            )
        for index, chunk in enumerate(run.model):
            chunk.load_state_dict(state[f"model{index}"])
        if takes_optimizer:
            run.optimizer.load_state_dict(state["optimizer"])
        else:
            run.optimizer.reload_model_params()
        return state

    def _resume_schedule(self, state: dict[str, Any], stored_args: Any) -> None:
        run, batch = self.run, self.run.args.global_batch_size
        if changes := resume_scheduler(run.scheduler, state, stored_args, run.progress.iteration, batch):
            print_rank_0(f"the schedule follows the flags, which have changed: {', '.join(changes)}")

    def _take_upstream_progress(self, common: dict[str, Any], takes_schedule: bool) -> None:
        run, stored = self.run, common.get("args")
        iteration = common["iteration"] if isinstance(common.get("iteration"), int) else 0
        batch = getattr(stored, "global_batch_size", None) or run.args.global_batch_size
        consumed = getattr(stored, "consumed_train_samples", None)
        consumed = iteration * batch if consumed is None else consumed
        run.progress = Progress(iteration, consumed, getattr(stored, "consumed_valid_samples", None) or 0)
        if takes_schedule:
            self._resume_schedule({"num_steps": consumed} | (common.get("opt_param_scheduler") or {}), stored)
