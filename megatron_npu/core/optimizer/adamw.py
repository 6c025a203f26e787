"""MindSpeed's three AdamW classes, for plain and DTensor parameters. State has its parameter's dtype and placement."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from megatron_npu.core.ops.adamw import AdamWState, AdamWStep, ema_step_
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.errors import ConfigError

ParamGroup = dict[str, Any]
_NEVER_BIASED = 2**30  # a step so late that both corrections are exactly 1


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "placements") else tensor


def _grad_of(param: Any) -> Tensor:
    grad = param.grad
    if hasattr(param, "placements") and grad.placements != param.placements:  # such as a sum that is still partial
        return grad.redistribute(placements=param.placements)
    return grad


class AdamW(torch.optim.Optimizer):
    """One fused kernel for each group, device and dtype. A group's `step` counts for all of its parameters."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        rates = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in rates.items():
            if not value >= 0:
                raise ConfigError(f"{name} is {value}; use 0 or more")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ConfigError(f"betas is {betas}; use two numbers that are at least 0 and below 1")
        super().__init__(params, {**rates, "betas": betas, "amsgrad": amsgrad, "maximize": maximize})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        trained = [[param for param in group["params"] if param.grad is not None] for group in self.param_groups]
        if any(param.grad.is_sparse for params in trained for param in params):
            raise RuntimeError(f"{type(self).__name__} takes no sparse gradients; build embeddings with sparse=False")
        for group, params in zip(self.param_groups, trained, strict=True):
            batches = defaultdict(list)
            for param, step in zip(params, self._count_step(group, params), strict=True):
                tensors = {"param": param, "grad": _grad_of(param), **self._state_of(param, group)}
                if (local := _local(param)).numel():
                    batches[step, local.device, local.dtype].append({n: _local(each) for n, each in tensors.items()})
            for (step, *_), batch in batches.items():
                # The kernel reads memory in order, whatever the strides are.
                lists = {name: [tensors[name].contiguous() for tensors in batch] for name in batch[0]}
                self._update(lists, group, step)
                for name in lists.keys() - {"grad"}:
                    for tensors, updated in zip(batch, lists[name], strict=True):
                        if updated is not tensors[name]:
                            tensors[name].copy_(updated)
        return loss

    def _count_step(self, group: ParamGroup, params: list[Tensor]) -> list[int]:
        group["step"] = int(group.get("step", 0)) + 1
        return [group["step"]] * len(params)

    def _state_of(self, param: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        state, names = self.state[param], ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        state.update({name: torch.zeros_like(param) for name in names if name not in state})
        return {name: state[name] for name in names}

    def _update(self, lists: dict[str, list[Tensor]], group: ParamGroup, step: int) -> None:
        state = AdamWState(
            *(lists.get(name, []) for name in ("param", "grad", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
        )
        settings = {name: group[name] for name in ("betas", "eps", "weight_decay", "maximize")}
        # Level 0 has torch's kernel, which takes many small tensors in one launch.
        choose_kernels(level=0).adamw.step_(state, AdamWStep(step, float(group["lr"]), **settings))


class FusedTorchAdamW(AdamW):
    """Each parameter counts its own steps, and the state dict is that of `torch.optim.AdamW`."""

    def _count_step(self, group: ParamGroup, params: list[Tensor]) -> list[int]:
        states = [self.state[param] for param in params]
        steps = [int(state.get("step", 0)) + 1 for state in states]
        for state, step in zip(states, steps, strict=True):
            state["step"] = torch.tensor(step, dtype=torch.float32, device="cpu")  # reading it then costs no sync
        return steps


class FusedEmaAdamW(AdamW):
    """Also keeps `ema_params`, a moving average of each parameter. Groups hold its count, so that it is saved."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        eps: float = 1e-8,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 1e-2,
        ema_decay: float = 0.9999,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        use_num_updates: bool = True,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad or maximize:
            raise RuntimeError("FusedEmaAdamW has neither amsgrad nor maximize; leave them off, or use AdamW")
        if not 0 <= ema_decay <= 1:
            raise ConfigError(f"ema_decay is {ema_decay}; use a number from 0 to 1")
        super().__init__(params, lr, betas, eps, weight_decay)
        self.ema_decay, self.use_num_updates, self.set_grad_none = ema_decay, use_num_updates, set_grad_none
        self.bias_correction, self.adam_w_mode = bias_correction, adam_w_mode
        self._stored: list[Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        names = ("ema_decay", "use_num_updates", "set_grad_none", "bias_correction", "adam_w_mode", "_stored")
        return super().__getstate__() | {name: getattr(self, name) for name in names}

    @property
    def num_updates(self) -> int:
        return max(group.get("num_updates", 0) for group in self.param_groups)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _count_step(self, group: ParamGroup, params: list[Tensor]) -> list[int]:
        steps = super()._count_step(group, params)
        group["step"] = torch.tensor([group["step"]], device="cpu")
        group["num_updates"] = group.get("num_updates", 0) + 1
        return steps

    def _state_of(self, param: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        if "ema_params" not in (state := self.state[param]):
            state["ema_params"] = param.detach().clone()
        return {**super()._state_of(param, group), "ema_params": state["ema_params"]}

    def _update(self, lists: dict[str, list[Tensor]], group: ParamGroup, step: int) -> None:
        if not self.adam_w_mode:
            grads = torch._foreach_add(lists["grad"], lists["param"], alpha=group["weight_decay"])
            lists, group = {**lists, "grad": list(grads)}, {**group, "weight_decay": 0.0}
        super()._update(lists, group, step if self.bias_correction else _NEVER_BIASED)
        updates = group["num_updates"] if self.use_num_updates else None
        ema_step_(lists["ema_params"], lists["param"], self.ema_decay, updates)

    @torch.no_grad()
    def store(self, param_groups: Iterable[ParamGroup]) -> None:
        """Keep a copy of the parameters on the host, for `restore`."""
        self._stored = [_local(param).to("cpu", copy=True) for group in param_groups for param in group["params"]]

    @torch.no_grad()
    def copy_to(self) -> None:
        """Overwrite each parameter with its average."""
        for param, state in self.state.items():
            if "ema_params" in state:
                param.copy_(state["ema_params"])

    @torch.no_grad()
    def restore(self, param_groups: Iterable[ParamGroup]) -> None:
        if self._stored is None:
            raise RuntimeError("there is nothing to restore; call store() before copy_to()")
        params = (param for group in param_groups for param in group["params"])
        for param, stored in zip(params, self._stored, strict=True):
            _local(param).copy_(stored)
        self._stored = None
