"""The layout, the precision, and the callbacks that a schedule uses."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from megatron_npu.core.ops.kernels import Kernels, choose_kernels
from megatron_npu.core.parallel_state import get_group
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.runtime.stage_placement import StagePlacement
from megatron_npu.errors import ConfigError
from megatron_npu.options import run_option

_SIZE_FIELDS = {
    "tp": "tensor_model_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "cp": "context_parallel_size",
    "ep": "expert_model_parallel_size",
}


@dataclasses.dataclass
class ModelParallelConfig:
    tensor_model_parallel_size: int = run_option(1, "Ranks that split heads, MLP width and vocabulary.", least=1)
    pipeline_model_parallel_size: int = run_option(1, "Stages over which the layers are divided.", least=1)
    virtual_pipeline_model_parallel_size: int | None = None
    sequence_parallel: bool = run_option(False, "Split norms, dropout and residuals along the sequence over TP.")
    context_parallel_size: int = run_option(1, "Ranks over which each sequence is split.", least=1)
    expert_model_parallel_size: int = run_option(1, "Ranks over which a layer's experts are divided.", least=1)
    expert_tensor_parallel_size: int | None = run_option(None, "Ranks that split one expert. Default: TP.", least=1)

    perform_initialization: bool = run_option(True, "Skip drawing the initial weights.", flags=["--no-initialization"])
    use_cpu_initialization: bool = run_option(False, "Create and draw the weights on the CPU.")
    fp16: bool = run_option(False, "Like --bf16, but in float16 and with a dynamic loss scale.")
    bf16: bool = run_option(False, "Weights and activations in bfloat16, with fp32 gradients and master weights.")
    params_dtype: torch.dtype = torch.float32
    pipeline_dtype: torch.dtype | None = None
    enable_autocast: bool = False
    autocast_dtype: torch.dtype | None = None  # default: params_dtype
    gradient_accumulation_fusion: bool = False

    variable_seq_lengths: bool = run_option(False, "Micro-batches may differ in length; stages send their shapes too.")
    microbatch_group_size_per_vp_stage: int | None = run_option(
        None,
        "Micro-batches that a virtual stage runs before the next one does. Default: PP.",
        flags=["--microbatch-group-size-per-virtual-pipeline-stage"],
        least=1,
    )

    num_microbatches_with_partial_activation_checkpoints: int | None = None
    # Accepted for Megatron's programs, without effect: transfers always overlap, and sent outputs are always freed.
    overlap_p2p_comm: bool = False
    batch_p2p_comm: bool = True
    batch_p2p_sync: bool = True
    deallocate_pipeline_outputs: bool = False

    timers: Any = None
    finalize_model_grads_func: Callable[..., Any] | None = None
    grad_scale_func: Callable[[torch.Tensor], torch.Tensor] | None = None
    no_sync_func: Any = None  # a context manager's factory, or a list with one for each chunk
    grad_sync_func: Any = None  # likewise; starts a chunk's reduction after its last backward pass

    def __post_init__(self) -> None:
        if self.expert_tensor_parallel_size is None:
            self.expert_tensor_parallel_size = self.tensor_model_parallel_size

    def kernels(self) -> Kernels:
        """The version of each op that layers built from this config run."""
        return choose_kernels(self._compute_dtype())

    def _compute_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16 else torch.float16 if self.fp16 else self.params_dtype

    def stage_placement(self) -> StagePlacement:
        return StagePlacement(self.pipeline_model_parallel_size, self.virtual_pipeline_model_parallel_size or 1)

    def group(self, axes: str) -> Group:
        """This rank's group. As in Megatron, a size left at 1 here defers to parallel_state."""
        group = get_group(axes)
        if axes in _SIZE_FIELDS and (size := getattr(self, _SIZE_FIELDS[axes])) not in (1, group.size):
            raise ConfigError(
                f"the config has {_SIZE_FIELDS[axes]}={size} but the process groups have {group.size}; "
                "call parallel_state.initialize_model_parallel with the same sizes before building the model"
            )
        return group
