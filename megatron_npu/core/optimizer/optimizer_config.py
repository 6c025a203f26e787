import dataclasses
from typing import Any, Literal

import torch

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, unbuilt, unbuilt_problems, value_problems


@dataclasses.dataclass
class OptimizerConfig:
    optimizer: Literal["adam", "sgd"] = option("adam", "The update rule; `adam` is AdamW.")
    lr: float | None = option(None, "The peak learning rate.", least=0)
    min_lr: float = option(0.0, "The learning rate at the end of the decay.", least=0)
    weight_decay: float = option(0.01, "Weight decay, decoupled under Adam; biases and norms are exempt.", least=0)
    adam_beta1: float = option(0.9, "Decay of Adam's first moment.", least=0, most=0.999999)
    adam_beta2: float = option(0.999, "Decay of Adam's second moment.", least=0, most=0.999999)
    adam_eps: float = option(1e-8, "The epsilon in Adam's denominator.", above=0)
    sgd_momentum: float = option(0.9, "The momentum of --optimizer sgd.", least=0, most=1)
    clip_grad: float = option(1.0, "Scale gradients down to this L2 norm; 0 turns it off.", least=0)
    loss_scale: float | None = option(None, "A constant loss scale. Default: dynamic with --fp16, else 1.", above=0)
    initial_loss_scale: float = option(2.0**32, "Where the dynamic loss scale starts.", above=0)
    min_loss_scale: float = option(1.0, "The least that it falls to.", above=0)
    loss_scale_window: float = option(1000, "Steps in a row without overflow after which it doubles.", least=1)
    hysteresis: int = option(2, "Overflows after which it starts to halve.", least=1)
    use_distributed_optimizer: bool = False
    # Master weights follow each parameter's own dtype, so of these only fp16, which asks for a loss scale, counts.
    bf16: bool = False
    fp16: bool = False
    params_dtype: torch.dtype = torch.float32
    # Megatron's programs pass these. The step is not timed here, and the others only choose between ways to it.
    timers: Any = None
    barrier_with_L1_time: bool = False
    overlap_param_gather_with_optimizer_step: bool = False
    optimizer_offload_fraction: float = 0.0
    use_torch_optimizer_for_cpu_offload: bool = False
    overlap_cpu_optimizer_d2h_h2d: bool = False
    pin_cpu_grads: bool = True
    pin_cpu_params: bool = True
    config_logger_dir: str = ""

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

    def __post_init__(self) -> None:
        self.min_lr = self.min_lr or 0.0  # Megatron's default is None
        raise_config_problems([*value_problems(self), *unbuilt_problems(self)])
