"""The options of the optimizers."""

import dataclasses
from typing import Any, Literal

import torch

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, unbuilt, unbuilt_problems, value_problems


@dataclasses.dataclass
class OptimizerConfig:
    optimizer: Literal["adam", "sgd", "muon", "dist_muon"] = option(
        "adam", "The update rule; `adam` is AdamW, and `dist_muon` is `muon` with --use-distributed-optimizer."
    )
    lr: float | None = option(None, "The peak learning rate.", least=0)
    min_lr: float = option(0.0, "The learning rate at the end of the decay.", least=0)
    weight_decay: float = option(0.01, "Weight decay, decoupled except in SGD; not on biases and norms.", least=0)
    adam_beta1: float = option(0.9, "Decay of Adam's first moment.", least=0, most=0.999999)
    adam_beta2: float = option(0.999, "Decay of Adam's second moment.", least=0, most=0.999999)
    adam_eps: float = option(1e-8, "The epsilon in Adam's denominator.", above=0)
    sgd_momentum: float = option(0.9, "The momentum of --optimizer sgd.", least=0, most=1)
    clip_grad: float = option(1.0, "Clip the gradients to this L2 norm; 0 turns clipping off.", least=0)
    loss_scale: float | None = option(None, "A constant loss scale. Default: dynamic with --fp16, else 1.", above=0)
    initial_loss_scale: float = option(2.0**32, "Where the dynamic loss scale starts.", above=0)
    min_loss_scale: float = option(1.0, "The lowest dynamic loss scale.", above=0)
    loss_scale_window: float = option(1000, "The loss scale doubles after this many steps without overflow.", least=1)
    hysteresis: int = option(2, "From this many overflows on, each overflow halves the loss scale.", least=1)
    use_distributed_optimizer: bool = False
    # Master weights follow each parameter's own dtype, so of these only fp16, which asks for a loss scale, counts.
    bf16: bool = False
    fp16: bool = False
    params_dtype: torch.dtype = torch.float32
    # Accepted because Megatron's programs pass them. They have no effect here, and could not change the result.
    timers: Any = None
    barrier_with_L1_time: bool = False
    overlap_param_gather_with_optimizer_step: bool = False
    optimizer_offload_fraction: float = 0.0
    use_torch_optimizer_for_cpu_offload: bool = False
    overlap_cpu_optimizer_d2h_h2d: bool = False
    pin_cpu_grads: bool = True
    pin_cpu_params: bool = True
    config_logger_dir: str = ""

    muon_momentum: float = option(0.95, "Decay of Muon's momentum.", least=0, most=0.999999)
    muon_nesterov: bool = option(
        False, "Give Muon Nesterov's momentum.", flags=["--muon-nesterov", "--muon-use-nesterov"]
    )
    muon_num_ns_steps: int = option(5, "Newton-Schulz iterations on each matrix.", least=1, most=100)
    muon_coefficient_type: Literal["quintic", "simple"] = option(
        "quintic", "The coefficients of the Newton-Schulz iterations."
    )
    muon_scale_mode: Literal["spectral", "unit_rms_norm", "shape_scaling"] = option(
        "spectral", "How Muon's update grows with the shape of its matrix."
    )
    muon_extra_scale_factor: float = option(
        1.0, "Multiplies Muon's update. With 0.2, AdamW's learning rate and weight decay carry over.", above=0
    )
    muon_tp_mode: Literal["duplicated", "distributed", "blockwise"] = option(
        "duplicated",
        "`blockwise` orthogonalises each TP shard alone, and so depends on TP; the others use whole matrices.",
    )
    muon_split_qkv: bool = option(
        True, "Muon treats the fused queries, keys and values as one matrix.", flags=["--muon-no-split-qkv"]
    )
    muon_scalar_optimizer: Literal["adam"] = option(
        "adam", "Under Muon, the update rule for embeddings, the output layer, norms and biases."
    )
    muon_fp32_matmul_prec: Literal["medium", "high", "highest"] = option(
        "medium", "`medium` runs the Newton-Schulz iterations in bf16, and the others in fp32."
    )

    decoupled_lr: float | None = unbuilt(None, "scale_lr_cond")
    decoupled_min_lr: float | None = unbuilt(None, "scale_lr_cond")
    use_precision_aware_optimizer: bool = unbuilt(False, "the feature o2_optimizer")
    main_grads_dtype: torch.dtype = unbuilt(torch.float32, "the feature o2_gradient")
    main_params_dtype: torch.dtype = unbuilt(torch.float32, "the feature reuse_fp32_param")
    exp_avg_dtype: torch.dtype = unbuilt(torch.float32, "the feature o2_optimizer")
    exp_avg_sq_dtype: torch.dtype = unbuilt(torch.float32, "the feature o2_optimizer")
    optimizer_cpu_offload: bool = unbuilt(False, "the feature swap_optimizer")
    log_num_zeros_in_grad: bool = unbuilt(False)

    @property
    def has_dynamic_loss_scale(self) -> bool:
        return self.fp16 and self.loss_scale is None

    @property
    def is_muon(self) -> bool:
        return self.optimizer in ("muon", "dist_muon")

    def __post_init__(self) -> None:
        self.use_distributed_optimizer = self.use_distributed_optimizer or self.optimizer == "dist_muon"
        self.min_lr = self.min_lr or 0.0  # Megatron's default is None
        raise_config_problems([*value_problems(self), *unbuilt_problems(self)])


MUON_OPTIONS = tuple(field.name for field in dataclasses.fields(OptimizerConfig) if field.name.startswith("muon_"))
