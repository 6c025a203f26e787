import dataclasses
from typing import Literal

import torch

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, value_problems


@dataclasses.dataclass
class OptimizerConfig:
    optimizer: Literal["adam"] = option("adam", "The update rule; `adam` is AdamW.")
    lr: float | None = option(None, "The peak learning rate.", least=0)
    min_lr: float = option(0.0, "The learning rate at the end of the decay.", least=0)
    weight_decay: float = option(0.01, "Decoupled weight decay; biases and norms are exempt.", least=0)
    adam_beta1: float = option(0.9, "Decay of Adam's first moment.", least=0, most=0.999999)
    adam_beta2: float = option(0.999, "Decay of Adam's second moment.", least=0, most=0.999999)
    adam_eps: float = option(1e-8, "The epsilon in Adam's denominator.", above=0)
    clip_grad: float = option(1.0, "Scale gradients down to this L2 norm; 0 turns it off.", least=0)
    use_distributed_optimizer: bool = False
    # Master weights follow each parameter's own dtype, so these only describe the model.
    bf16: bool = False
    fp16: bool = False
    params_dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        raise_config_problems(value_problems(self))
