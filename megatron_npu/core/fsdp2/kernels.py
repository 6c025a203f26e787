"""Core's RMSNorm and attention in place of a model's own, wherever they compute the same."""

import copy
import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from megatron_npu.core.fsdp2.masks import CausalMask, mask_for_eager, mask_for_sdpa
from megatron_npu.core.fsdp2.structure import text_config
from megatron_npu.core.ops.attention import Attention
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.norm import plain_rms_norm


class FusedRMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, variance_epsilon: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon, self.kernel = weight, variance_epsilon, choose_kernels().rms_norm

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.kernel(hidden_states, self.weight, self.variance_epsilon)


def _fused_norm(norm: Any) -> FusedRMSNorm | None:
    """A replacement, if a probe shows a plain RMSNorm. Some RMSNorm classes add 1 to the weight, or use groups."""
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if not type(norm).__name__.endswith("RMSNorm") or not isinstance(eps, float):
        return None
    if list(norm.state_dict()) != ["weight"] or norm.weight.ndim != 1:
        return None
    if len(inspect.signature(norm.forward).parameters) != 1:  # such as a gate
        return None
    weight = torch.linspace(-2, 3, len(norm.weight), dtype=torch.float32, device="cpu")
    probe = torch.stack([weight, weight * eps**0.5])[None]
    found = torch.func.functional_call(norm, {"weight": weight}, (probe,))
    is_same = found.shape == probe.shape and torch.allclose(found, plain_rms_norm(probe, weight, eps), atol=1e-6)
    return FusedRMSNorm(norm.weight, eps) if is_same else None


def use_fused_norms(model: nn.Module) -> None:
    fused = {name: norm for name, module in model.named_modules() if (norm := _fused_norm(module))}
    for name, norm in fused.items():
        model.set_submodule(name, norm)
    if not fused:
        warnings.warn(f"use_fused_rmsnorm has no effect: {type(model).__name__} has no plain RMSNorm", stacklevel=3)


def set_attention(model: Any, name: str, attend: Callable[..., Any], make_mask: Callable[..., Any]) -> bool:
    """Returns whether the model accepts this attention. Its config is copied first, as other models may share it."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(name, attend)
    AttentionMaskInterface.register(name, make_mask)
    shared, private = model.config, copy.deepcopy(model.config)
    for module in model.modules():
        if vars(module).get("config") is shared:
            module.config = private
    model.set_attn_implementation(name)
    return private._attn_implementation == name


def attention_of(module: nn.Module) -> Attention:
    """transformers passes an attention function only the module, so the module caches its kernel on first use."""
    if "attention_kernel" not in vars(module):
        vars(module)["attention_kernel"] = choose_kernels().attention
    return vars(module)["attention_kernel"]


def _in_our_kernel(module: nn.Module, inputs: tuple[Tensor, ...], options: dict[str, Any], **pattern: Any) -> Any:
    q, k, v = (x.permute(2, 0, 1, 3) for x in inputs)
    scale, dropout = options.get("scaling") or q.shape[-1] ** -0.5, options.get("dropout", 0.0)
    return attention_of(module)(q, k, v, scale=scale, dropout=dropout, **pattern).transpose(0, 1).contiguous(), None


def _attend(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Replaces sdpa, so it ignores sinks and soft caps too. Non-causal attention falls back to transformers."""
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_described = isinstance(attention_mask, CausalMask)
    is_plain = query.shape[2] == key.shape[2] and options.get("position_bias") is None
    if is_plain and (is_described or (attention_mask is None and is_causal)):
        return _in_our_kernel(module, (query, key, value), options, **attention_mask.pattern if is_described else {})
    from transformers import AttentionInterface

    mask = attention_mask.written_out if is_described else attention_mask
    return AttentionInterface()["sdpa"](module, query, key, value, mask, **options)


def _attend_as_eager(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    """Replaces eager attention, with sinks and soft caps. As there, only the mask decides what is hidden."""
    if isinstance(attention_mask, CausalMask):
        pattern = attention_mask.pattern
    elif attention_mask is None:
        pattern = {"causal": False}
    elif attention_mask.is_floating_point():  # a user's, which may add any bias to the scores
        eager = sys.modules[module.forward.__module__].eager_attention_forward
        return eager(module, query, key, value, attention_mask, **options)
    else:
        pattern = {"causal": False, "mask": ~attention_mask.bool()[..., : key.shape[2]]}
    scoring = {"sinks": options.get("s_aux"), "cap": options.get("softcap") or None}
    return _in_our_kernel(module, (query, key, value), options, **pattern, **scoring)


def use_fused_attention(model: Any) -> None:
    config = text_config(model)
    if getattr(model, "_supports_attention_backend", False) and config is model.config:
        use = functools.partial(set_attention, model)
        if config._attn_implementation == "sdpa" and use("megatron_npu_sdpa", _attend, mask_for_sdpa):
            return
        # These run with eager attention because sdpa cannot compute them.
        is_special = getattr(config, "attn_logit_softcapping", None) or config.model_type == "gpt_oss"
        is_eager = config._attn_implementation == "eager"
        if is_special and is_eager and use("megatron_npu_blocks", _attend_as_eager, mask_for_eager):
            return
    warnings.warn("use_flash_attn has no effect: it needs a model of text alone that runs with sdpa", stacklevel=3)
