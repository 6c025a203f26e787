"""All the options of `pretrain`, in the groups that `--help` shows."""

from megatron_npu.core.distributed import DistributedDataParallelConfig
from megatron_npu.core.lora import LoraConfig
from megatron_npu.core.optimizer import OptimizerConfig
from megatron_npu.core.optimizer.optimizer_config import MUON_OPTIONS
from megatron_npu.core.transformer.activation_options import ActivationOptions
from megatron_npu.core.transformer.delta_net_options import DeltaNetOptions
from megatron_npu.core.transformer.fp8 import Fp8Options
from megatron_npu.core.transformer.layer_options import LayerOptions
from megatron_npu.core.transformer.shortcut_options import ShortcutOptions
from megatron_npu.core.transformer.sparse_options import SparseOptions
from megatron_npu.options import (
    fields_by_name,
)
from megatron_npu.training.flags import run as flags
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.flags.foreign import ForeignFlags
from megatron_npu.training.flags.ignored import IGNORED
from megatron_npu.training.flags.lengths import LengthFlags
from megatron_npu.training.flags.lora import LoraFlags
from megatron_npu.training.flags.memory import MEMORY_OPTIONS
from megatron_npu.training.flags.model import MODEL_OPTION_GROUPS
from megatron_npu.training.flags.monitoring import HealthFlags, MetricsFlags
from megatron_npu.training.flags.records import RecordFlags
from megatron_npu.training.flags.refused import REFUSED
from megatron_npu.training.flags.stage import DpoFlags, StageFlags
from megatron_npu.training.metrics.profiling import ProfileFlags
from megatron_npu.training.tokenizer import TokenizerConfig

OPTION_GROUPS: dict[type, str] = {
    **MODEL_OPTION_GROUPS,
    flags.RunFlags: "run",
    OptimizerConfig: "optimizer",
    flags.ScheduleFlags: "learning rate",
    DistributedDataParallelConfig: "data parallelism",
    flags.DataFlags: "data",
    flags.RawDataFlags: "raw data",
    LengthFlags: "padding",
    StageFlags: "post-training",
    RecordFlags: "records for fine-tuning",
    DpoFlags: "DPO",
    TokenizerConfig: "tokenizer",
    CheckpointFlags: "checkpoints",
    LoraConfig: "LoRA",
    LoraFlags: "LoRA's files",
    flags.LogFlags: "logging",
    MetricsFlags: "metrics",
    HealthFlags: "spikes and faulty devices",
    ProfileFlags: "profiling and MFU",
    flags.SpellingFlags: "other spellings",
    flags.InertFlags: "accepted, without effect",
}
# Options added since the first release; every new option goes here. A user's program may already have a flag of the
# same name. Its value is then the program's alone, and our option stays at its default.
LATER_OPTIONS = {
    *fields_by_name(LengthFlags, StageFlags, RecordFlags, DpoFlags, LoraConfig, LoraFlags, MetricsFlags, HealthFlags),
    *("overlap_moe_expert_parallel_comm", "delay_wgrad_compute"),
    *fields_by_name(ActivationOptions),
    "yarn_correction_range_round_to_int",
    *MEMORY_OPTIONS,
    *fields_by_name(DeltaNetOptions),
    *fields_by_name(SparseOptions),
    *("use_fused_lightning_indexer", "use_fused_lightning_indexer_loss", "use_sparse_flash_attn"),
    *fields_by_name(Fp8Options),
    *(*fields_by_name(LayerOptions), "post_norm"),
    *MUON_OPTIONS,
    *fields_by_name(ShortcutOptions),
    *("cp_comm_type", "hierarchical_context_parallel_sizes", "ulysses_degree_in_cp", "cp_window_size"),
    *("use_cp_send_recv_overlap", "use_fused_ring_attention_update", "fix_sub_seq_length"),
    *("train_samples", "rampup_batch_size", "lr_decay_samples", "lr_warmup_samples", "lr_wsd_decay_samples"),
    *("eval_fixed_samples", "skip_train", "moe_per_layer_logging"),
    "dualpipev_dw_detach",
} - {"tensorboard_dir", "plot_dir", "timing_log_level", "timing_log_option"}
FOREIGN_FLAGS = ForeignFlags(IGNORED, REFUSED)
