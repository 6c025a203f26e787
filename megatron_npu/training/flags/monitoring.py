"""The options for watching a run. The `fsdp2` file has them too, under `training`."""

import dataclasses
from typing import Literal

from megatron_npu.options import option


@dataclasses.dataclass
class MetricsFlags:
    metrics_file: str | None = option(
        None,
        "A file with a JSON line for each logged step, evaluation and event. Default: metrics.jsonl beside the "
        "checkpoints.",
        path=True,
    )
    tensorboard_dir: str | None = option(
        None, "The folder for TensorBoard: every logged figure, and the expert load.", path=True
    )
    plot_dir: str | None = option(
        None, "The folder for a loss curve and a picture of the expert load, drawn at the end.", path=True
    )
    wandb_project: str | None = option(None, "Send the logged figures to this Weights & Biases project.")
    use_wandb: bool = option(False, "Use Weights & Biases even if no project is named.")
    wandb_exp_name: str | None = option(None, "The run's name in Weights & Biases.")
    wandb_entity: str | None = option(None, "The user or team that owns the Weights & Biases project.")
    wandb_save_dir: str | None = option(
        None, "The folder in which Weights & Biases makes its wandb/. Default: that of the checkpoints.", path=True
    )
    log_params_norm: bool = option(False, "Log the L2 norm of all weights.")
    log_num_zeros_in_grad: bool = option(False, "Log how many elements of the step's gradient are zero.")
    log_memory_to_tensorboard: bool = option(False, "Record the bytes that the last rank has allocated and reserved.")
    log_world_size_to_tensorboard: bool = option(False, "Record the number of ranks.")
    log_validation_ppl_to_tensorboard: bool = option(False, "Not needed: perplexity is always recorded.")
    timing_log_level: int = option(
        0, "1 prints the time of each phase, and 2 adds detail. Your own timers run up to this level.", least=0, most=2
    )
    timing_log_option: Literal["max", "minmax", "all"] = option("minmax", "How the ranks' times are printed.")
    log_timers_to_tensorboard: bool = option(False, "Record the time of each phase, as the slowest rank has it.")
    log_straggler: bool = option(False, "Name a slow rank, its host, and whether compute, data or a link is the cause.")

    @property
    def times_phases(self) -> bool:
        return bool(self.timing_log_level or self.log_timers_to_tensorboard or self.log_straggler)


@dataclasses.dataclass
class HealthFlags:
    on_spike: Literal["ignore", "warn", "skip", "rollback"] = option(
        "warn", "What to do on a spike. `rollback` skips the step too, and reloads a checkpoint if spikes continue."
    )
    spike_loss_factor: float = option(1.3, "A loss of this many times the recent loss is a spike.", above=1)
    spike_norm_factor: float = option(5.0, "A gradient norm of this many times the recent norm is a spike.", above=1)
    spike_patience: int = option(5, "After this many skipped spikes in a row, the run rolls back or stops.", least=1)
    max_rollbacks: int = option(3, "The most rollbacks in a run. The run stops if it needs another.", least=0)
    check_weight_hash_across_dp_replicas_interval: int | None = option(
        None,
        "Every so many steps and before each save, stop if replicas of a weight differ, and name the rank.",
        least=1,
    )
