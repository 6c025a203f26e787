"""The base class of our layers, checks for a user's changes to them, and the wrapper that runs a model in 16 bits."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from megatron_npu.core import parallel_state
from megatron_npu.core.dist_checkpointing.sharded_module import ModuleWrapper, ShardedModule
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


class MegatronModule(ShardedModule):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config


def is_ours(function: Any) -> bool:
    """Whether its code is in this package. `__module__` would not do, because a user's wrapper may copy it."""
    module = getattr(getattr(function, "__func__", function), "__globals__", {}).get("__name__", "")
    return module.startswith("megatron_npu.")


def is_standard(part: Any, kind: type, *methods: str) -> bool:
    """Whether it is a `kind` on which no user has put a hook or replaced one of `methods`.

    Only then may a fused path do its work without calling it.
    """
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    hooks = (hook for name in kinds for hook in getattr(part, name, {}).values())
    return isinstance(part, kind) and all(is_ours(getattr(part, name)) for name in methods) and all(map(is_ours, hooks))


class Float16Module(ModuleWrapper):
    """Casts the weights to bf16 or fp16, the first stage's fp32 inputs too, and the last stage's outputs back."""

    def __init__(self, config: TransformerConfig, module: torch.nn.Module) -> None:
        if not (config.bf16 or config.fp16):
            raise ConfigError("Float16Module needs a config with bf16 or fp16 set; an fp32 model needs no wrapper")
        self.dtype = torch.bfloat16 if config.bf16 else torch.float16
        super().__init__(config, module.to(self.dtype))

    def set_input_tensor(self, input_tensor: Any) -> None:
        self.module.set_input_tensor(input_tensor)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if parallel_state.is_pipeline_first_stage():
            inputs = _cast(inputs, torch.float32, self.dtype)
        outputs = self.module(*inputs, **kwargs)
        return _cast(outputs, self.dtype, torch.float32) if parallel_state.is_pipeline_last_stage() else outputs


def _cast(tree: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(target) if tensor.dtype == source else tensor, tree)
