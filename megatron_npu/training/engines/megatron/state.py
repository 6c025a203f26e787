"""Saves the Megatron engine, and loads it from our checkpoints, Megatron's, or a Hugging Face folder."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from megatron_npu.core import device, parallel_state
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from megatron_npu.core.optimizer.muon import changed_options
from megatron_npu.errors import CheckpointError
from megatron_npu.training import hugging_face
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.checkpointer import EngineState
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.checkpointing.stored_flags import plain_args
from megatron_npu.training.engines.megatron.end_tokens import warn_of_untrained_end
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.engines.megatron.lora_state import LoraState
from megatron_npu.training.engines.megatron.reference import reference_of
from megatron_npu.training.engines.megatron.weights import models_to_load, sharded_models
from megatron_npu.training.engines.schedule import resume_scheduler
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.flags.stage import has_our_stage, stage_of
from megatron_npu.training.global_vars import get_tokenizer
from megatron_npu.training.hugging_face.assets import with_tokenizer_of
from megatron_npu.training.utils import print_rank_0

_RANDOM = "random"


class MegatronState(EngineState):
    engine: MegatronEngine

    def __init__(self, engine: MegatronEngine, flags: CheckpointFlags) -> None:
        self.engine, self.flags = engine, flags
        self.layout = {**dataclasses.asdict(parallel_state.get_topology()), "device": device.device_type()}
        self._files: dict[str, bytes] = {}
        # The digest of the Hugging Face folder that the run began from. None if it began from a checkpoint.
        self._first_weights: str | None = _RANDOM
        self._lora = LoraState(engine.model, engine.args)
        self.task_state = reference_of(engine)

    def gather(self) -> dict[str, Any]:
        engine, models = self.engine, sharded_models(self.engine.model)
        return {
            **self._lora.to_save(models),
            "args": plain_args(engine.args),
            "hugging_face_files": self._files,
            "first_weights": self._first_weights,
            "iteration": engine.progress.iteration,
            "opt_param_scheduler": engine.scheduler.state_dict(),
            **({} if self.flags.no_save_optim else {"optimizer": engine.optimizer.sharded_state_dict(models)}),
        }

    def start(self) -> bool:
        load = self.flags.load
        if load and self._is_hugging_face(load):
            self._load_hugging_face(load)
            return True
        if needs := self._flags_that_need_weights():
            if not load:
                raise CheckpointError(
                    f"there are no weights for {needs}: --load is not given, and there is no checkpoint in --save; "
                    f"give --load, or drop {needs} to start from random weights"
                )
            raise CheckpointError(
                f"--load {load} has neither a {folders.TRACKER} nor a Hugging Face config.json "
                f"with weights, and there is no checkpoint in --save; fix the path, or drop {needs}"
            )
        if load:
            print_rank_0(
                f"--load {load} holds no checkpoint, so training starts from random weights; "
                "--exit-on-missing-checkpoint makes that an error"
            )
        self._lora.start_from(None)
        return False

    def starts_new_run(self, origin: Origin) -> bool:
        """True if the --stage differs: the step, the optimizer and the data position do not carry over."""
        args, stored = self.engine.args, origin.common.get("args")
        was, now = stage_of(stored), stage_of(args)
        is_known = now is not None or (has_our_stage(stored) and has_our_stage(args))
        if was == now or not is_known or (args.skip_train and now != "dpo"):
            return False
        before, after = (f"--stage {stage}" if stage else "pre-training" for stage in (was, now))
        if origin.is_resumed and not args.skip_train:
            raise CheckpointError(
                f"--save holds {origin.folder}, which is from {before}, and this run is {after}. To tune that model, "
                "give it as --load, with a new --save"
            )
        if "progress" in origin.common or origin.common.get("iteration"):
            print_rank_0(f"{origin.folder} is from {before}, so {after} takes only its weights, as with --finetune")
        return True

    def _require_same_start(self, origin: Origin) -> None:
        """Refuse to resume --save if --load names another Hugging Face model than that run began from."""
        load, digest = self.flags.load, self._first_weights
        with ranks.together(f"read --load {load}"):
            if self._first_weights and load and hugging_face.is_hugging_face_folder(load):
                with contextlib.suppress(CheckpointError):  # a resumed run does not need the weights to be there
                    digest = WeightFiles(Path(load)).digest()
            if digest != self._first_weights:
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
            "--lora-load": self.engine.args.lora_load,
            "--skip-train": flags.skip_train and (flags.load or flags.save),
        }
        return " and ".join(flag for flag, is_given in given.items() if is_given)

    def _is_hugging_face(self, path: str) -> bool:
        with ranks.together(f"read --load {path}"):
            is_here = hugging_face.is_hugging_face_folder(path)
        if len(set(found := ranks.gather_on_all(is_here))) > 1:
            raise CheckpointError(f"rank {found.index(False)} finds no model in --load {path}; copy it to every node")
        return is_here

    def _load_hugging_face(self, path: str) -> None:
        hugging_face.load_weights(self.engine.model, Path(path), self.engine.args)
        with ranks.together(f"read --load {path}"):
            self._files = hugging_face.read_assets(Path(path))
            self._first_weights = WeightFiles(Path(path)).digest()
        print_rank_0(f"loaded the weights of the Hugging Face model {path}; the optimizer starts afresh")
        self._lora.start_from(Path(path))
        self.engine.optimizer.reload_model_params()

    def prepare_to_save(self) -> None:
        """Choose the config and the tokenizer that checkpoints carry."""
        flags = self.flags
        with ranks.together("read the Hugging Face config and tokenizer"):
            # A resumed run's script may still name a folder that has gone.
            if flags.hf_cfg_dir and (Path(flags.hf_cfg_dir).is_dir() or not self._files):
                if not (Path(flags.hf_cfg_dir) / "config.json").is_file():
                    raise CheckpointError(f"--hf-cfg-dir {flags.hf_cfg_dir} has no config.json; fix the path")
                self._files = hugging_face.read_assets(Path(flags.hf_cfg_dir))
            self._files = with_tokenizer_of(self._files, self.engine.args, get_tokenizer())
            if flags.enable_mg2hf_convert:
                hugging_face.check_exportable(self.engine.args, self._files)
        warn_of_untrained_end(self.engine.model, self.engine.args, get_tokenizer())

    def request(self, origin: Origin, is_same_run: bool, wants_optimizer: bool) -> dict[str, Any]:
        args, common = self.engine.args, origin.common
        self._first_weights = common.get("first_weights") if origin.is_in_save else None
        self._require_same_start(origin)
        models = models_to_load(self.engine.model, args, origin, is_same_run)
        request, optimizer_fits = self._lora.request(origin, dict(models), is_same_run)
        if wants_optimizer and optimizer_fits and "optimizer" in common:
            has_ema, optimizer = "ema_updates" in common["optimizer"], self.engine.optimizer
            if changes := changed_options(optimizer.config, common["optimizer"]):
                print_rank_0(f"warning: Muon goes on from its momentum with other options: {'; '.join(changes)}")
            request["optimizer"] = optimizer.sharded_state_dict(models, is_loading=True, with_ema=has_ema)
            if args.optimizer_selection == "fused_ema_adamw" and not has_ema:
                print_rank_0("the checkpoint has no moving average of the weights, so that starts from them now")
        return request

    def take(self, origin: Origin, loaded: dict[str, Any], takes_optimizer: bool, takes_schedule: bool) -> None:
        engine, common, progress = self.engine, origin.common, self.engine.progress
        self._files = common.get("hugging_face_files") or {}
        for index, chunk in enumerate(engine.model):
            chunk.load_state_dict(loaded[f"model{index}"], strict=self._lora.loads_all)
        self._lora.finish_loading()
        if takes_optimizer:
            engine.optimizer.load_state_dict(loaded["optimizer"])
        else:
            engine.optimizer.reload_model_params()
        if takes_schedule:
            schedule = {"num_steps": progress.consumed_train_samples} | (common.get("opt_param_scheduler") or {})
            batch = None if engine.args.train_samples else engine.args.global_batch_size
            if changes := resume_scheduler(engine.scheduler, schedule, common.get("args"), progress.iteration, batch):
                print_rank_0(f"the schedule follows the flags, which have changed: {', '.join(changes)}")
