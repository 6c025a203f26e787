import dataclasses
from typing import Any, Literal

import torch

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, value_problems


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
    # Megatron's programs pass these. The step is not timed here.
    timers: Any = None
    barrier_with_L1_time: bool = False

    @property
    def has_dynamic_loss_scale(self) -> bool:
        return self.fp16 and self.loss_scale is None

    def __post_init__(self) -> None:
        raise_config_problems(value_problems(self))
