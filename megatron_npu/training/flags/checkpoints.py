"""The options for saving, loading and exiting."""

import dataclasses
from collections.abc import Iterator
from typing import Literal

from megatron_npu.errors import named, raise_config_problems
from megatron_npu.options import option


@dataclasses.dataclass
class CheckpointFlags:
    save: str | None = option(None, "The folder for checkpoints. A run resumes from it if it holds one.", path=True)
    save_interval: int | None = option(None, "Steps between checkpoints. The run also saves at its end.", least=1)
    async_save: bool = option(False, "Write checkpoints in the background, from a copy in host memory.")
    keep_last_n_checkpoints: int | None = option(
        None,
        "Once a checkpoint is complete, delete all but this many. Default, or -1: keep all.",
        flags=["--keep-last-n-checkpoints", "--most-recent-k"],
    )
    no_save_optim: bool = option(False, "Leave the optimizer out of checkpoints, so a resumed run will differ.")
    no_save_rng: bool = option(False, "Leave the random streams out of checkpoints.")
    ckpt_format: Literal["torch_dist", "torch", "torch_dcp", "fsdp_dtensor"] = option(
        "torch_dist", "Whichever is given, torch_dist is written, and the format of --load is detected."
    )
    no_shared_storage: bool = option(False, "The nodes do not share the data's folder. They must still share --save.")

    load: str | None = option(
        None, "The checkpoint (ours or Megatron's) or Hugging Face folder to start from if --save is empty.", path=True
    )
    ckpt_step: int | None = option(
        None, "Start from this iteration. Running the same command again resumes from the newest checkpoint.", least=0
    )
    finetune: bool = option(False, "Take only the weights of --load, and count steps and samples from 0.")
    no_load_optim: bool = option(False, "Take neither the optimizer's state nor the schedule's from --load.")
    no_load_rng: bool = option(False, "Do not take the random streams from --load.")
    exit_on_missing_checkpoint: bool = option(False, "Stop if there is nothing to load, instead of starting afresh.")
    skip_train: bool = option(False, "Only evaluate the weights that the run would start from, and write nothing.")
    iterations_to_skip: list[int] = option([], "Skip the samples of these iterations, numbered as in the log.")

    exit_interval: int | None = option(None, "Save and exit at each step that is a multiple of this.", least=1)
    exit_duration_in_mins: float | None = option(None, "Save and exit at the first step after this time.", above=0)
    exit_signal_handler: bool = option(False, "Exit between steps on SIGTERM. With --save, a run always does.")

    enable_hf2mg_convert: bool = option(False, "Stop if there is nothing to load. Hugging Face folders load directly.")
    enable_mg2hf_convert: bool = option(False, "Export each checkpoint to mg2hf_iteration<N> under --save.")
    hf_cfg_dir: str | None = option(None, "A Hugging Face config and tokenizer to store in each checkpoint.", path=True)
    model_type_hf: str | None = option(
        None, "The family of --load, which start-up checks, or the one that an export should prefer."
    )
    mg_save_dir: str | None = option(None, "No converted copy of a Hugging Face folder is made.", inert=True)

    eval_ema: bool = option(False, "Evaluate the moving average of the weights.")
    optimizer_selection: str = option("fused_adamw", "FeatureConfig's option, repeated to check --eval-ema.")

    def __post_init__(self) -> None:
        if self.keep_last_n_checkpoints == -1:
            self.keep_last_n_checkpoints = None
        raise_config_problems(self._problems())

    def _problems(self) -> Iterator[str]:
        if self.keep_last_n_checkpoints is not None and self.keep_last_n_checkpoints < 1:
            yield f"--keep-last-n-checkpoints is {self.keep_last_n_checkpoints}; use 1 or more, or -1 to keep all"
        if min(self.iterations_to_skip, default=1) < 1:
            yield f"{named('--iterations-to-skip')} has {min(self.iterations_to_skip)}; iterations count from 1"
        if self.enable_mg2hf_convert and not self.save:
            yield "--enable-mg2hf-convert exports each checkpoint, and none is written; give --save"
        if self.eval_ema and self.optimizer_selection != "fused_ema_adamw":
            yield "--eval-ema needs an average to evaluate; add --optimizer-selection fused_ema_adamw"
