"""Replacements for transformers' experts, with the same parameters, that send tokens to their experts' ranks."""

import abc
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_npu.core.fsdp2.parallel_state import ParallelState
from megatron_npu.core.fsdp2.tensors import all_rows, local, own_rows, split_parameter, with_scaled_gradient
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.ops.permute import Permuter, Routing
from megatron_npu.core.parameters.adapter import LowRank, factors_in_use
from megatron_npu.core.runtime.collectives import ALONE
from megatron_npu.core.transformer.activation import Activation
from megatron_npu.core.transformer.moe.all_to_all import AllToAllHandle
from megatron_npu.core.transformer.moe.counts import CountExchange
from megatron_npu.core.transformer.moe.expert_kernel import ExpertKernel, ExpertWeight
from megatron_npu.core.transformer.moe.grouped_bias import GroupedBias
from megatron_npu.core.transformer.moe.placement import ExpertPlacement

_WEIGHTS = {"gate_up_proj", "down_proj"}, {"up_proj", "down_proj"}


def is_stacked_experts(module: nn.Module) -> bool:
    """Whether it is two stacks of matrices, with or without biases, under transformers' experts interface."""
    names = {name for name, _ in module.named_parameters()}
    return hasattr(module, "_apply_gate") and any(names in (w, w | {f"{n}_bias" for n in w}) for w in _WEIGHTS)


class RoutedExperts(nn.Module, abc.ABC):
    """With a `state`, the experts are spread over its expert meshes. Without, they are dense parameters of a layer.

    Attributes that it lacks, such as `act_fn`, are those of the module that it replaces.
    """

    def __init__(self, original: nn.Module, name: str, state: ParallelState | None, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.name, self.compute_dtype = name, dtype
        self.owners, self.sharers = (ALONE, ALONE) if state is None else (state.group("ep"), state.group("tp"))
        self._is_in_by_out = getattr(original, "is_transposed", False)
        first = next(original.parameters())
        self.num_experts, self.kernels = len(first), choose_kernels(dtype or first.dtype)
        for key, whole in list(original.named_parameters(recurse=False)):
            delattr(original, key)
            self.register_parameter(key, whole if state is None else split_parameter(whole, state.mesh("ep"), 0))
        for key, child in original.named_children():
            self.register_module(key, child)
        self.train(original.training)
        vars(self)["_original"] = original  # outside the tree of modules

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "_original" not in vars(self):
                raise
            return getattr(self._original, name)

    @abc.abstractmethod
    def _run(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor: ...

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[T, H], [T, K] and [T, K] give [T, H]. TP ranks have the same tokens, so each sends a share of them."""
        tokens, choices, weights = (own_rows(x, self.sharers) for x in (hidden_states, top_k_index, top_k_weights))
        # On W ranks, an expert's gradient is summed over EP and averaged by FSDP over W / EP, but must be a mean over
        # W / TP. Scaling the activations' gradients is cheaper than scaling the weights' gradients.
        scale = self.sharers.size / self.owners.size
        output = self._run(with_scaled_gradient(tokens, 1 / scale), choices, with_scaled_gradient(weights, 1 / scale))
        if scale != 1 and output.requires_grad:
            output.register_hook(lambda grad: grad * scale)
        return all_rows(output, len(hidden_states), self.sharers)

    def _own(self, parameter: Tensor) -> Tensor:
        return local(parameter).to(self.compute_dtype or parameter.dtype)

    def _weight(self, key: str) -> ExpertWeight:
        if (factors := factors_in_use(getattr(self, f"{key}_lora", None))) is not None:
            factors = LowRank(self._own(factors.a), self._own(factors.b), factors.scale)
        matrices = (lambda stack: stack) if self._is_in_by_out else (lambda stack: stack.mT)
        if (bias := self._parameters.get(f"{key}_bias")) is None:
            return ExpertWeight(self._own(getattr(self, key)), matrices, factors)
        added = GroupedBias(self._own(bias), bias.shape[1], self.kernels.dense.plain())
        return ExpertWeight(self._own(getattr(self, key)), matrices, factors, added)

    @property
    def _first(self) -> str:
        return "gate_up_proj" if "gate_up_proj" in self._parameters else "up_proj"

    @property
    def _activate(self) -> Callable[[Tensor], Tensor]:
        return self._original._apply_gate if self._first == "gate_up_proj" else self.act_fn

    def _start_dispatch(self, tokens: Tensor, choices: Tensor, weights: Tensor, groups: int | None) -> AllToAllHandle:
        # The portable count refuses an expert that does not exist, which a model's own router could name.
        routing = Routing(choices.int(), weights, Permuter().count(choices, self.num_experts)[0])
        counts = CountExchange(ExpertPlacement(self.owners, ALONE, self.owners)).start(routing, self.name)
        handle = AllToAllHandle(self.name, self.kernels.permutation, tokens, routing, counts, choices.shape[1], groups)
        handle.start_dispatch()
        return handle


def _is_swiglu(activate: Callable[[Tensor], Tensor], width: int) -> bool:
    """Compares outputs on a probe, which also reveals a clamp or interleaved columns."""
    ramp = torch.linspace(-2, 3, width, dtype=torch.float32, device="cpu")
    hidden = torch.stack([ramp, -ramp, 1e4 * ramp, -1e4 * ramp])
    (gate, up), result = hidden.chunk(2, -1), activate(hidden)
    return result.shape == gate.shape and torch.allclose(result, F.silu(gate) * up, rtol=1e-6, atol=1e-7)


class ParallelExperts(RoutedExperts):
    """Grouped matmuls, overlapped with the transfers."""

    def __init__(self, original: nn.Module, name: str, state: ParallelState | None, dtype: torch.dtype | None) -> None:
        super().__init__(original, name, state, dtype)
        width = getattr(self, self._first).shape[2 if self._is_in_by_out else 1]
        is_swiglu = self._first == "gate_up_proj" and _is_swiglu(self._activate, width)
        self.activation = Activation(F.silu if is_swiglu else self._activate, is_swiglu, self.kernels.swiglu)

    def _run(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        fc1, fc2 = self._weight(self._first), self._weight("down_proj")
        handle = self._start_dispatch(
            tokens.to(fc1.parameter.dtype), choices, weights, None if self.owners.size > 1 else 1
        )
        handle.run_overlapped(ExpertKernel(fc1, fc2, self.activation, self.kernels.grouped))
        return handle.finish_combine().to(tokens.dtype)


class CustomExperts(RoutedExperts):
    """Calls `dispatcher(ep_group, module, tokens, choices, weights)`, which needs no scale factor of its own."""

    dispatcher: Callable[..., Tensor]

    def _run(self, tokens: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        return self.dispatcher(self.owners.handle, self, tokens, choices, weights)
