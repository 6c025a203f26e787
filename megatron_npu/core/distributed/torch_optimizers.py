"""Lets a plain torch optimizer train a wrapped model, as Megatron's quick start has it.

The wrapper keeps gradients in `main_grad`, where such an optimizer would find none and silently change nothing.
"""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from megatron_npu.core.runtime import collectives
from megatron_npu.core.tensor_parallel.vocabulary import finish_checks
from megatron_npu.errors import ConfigError

_loans: "weakref.WeakSet[GradientLoan]" = weakref.WeakSet()


class GradientLoan:
    """Sets each `grad` to the `main_grad` during a torch optimizer's step, and zeroes it before the next forward pass.

    A program that sets `grad` itself is left alone.
    """

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = weakref.ref(wrapper)
        self._held = {param for bucket in wrapper.buckets for param in bucket.starts}
        self._lent: list[Any] = []
        self._spent: list[Any] = []
        _loans.add(self)
        _watch_optimizers()

    def lend(self, optimizer: torch.optim.Optimizer) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"] if param in self._held]
        if (wrapper := self._wrapper()) is None or not params or any(param.grad is not None for param in params):
            return
        if wrapper.ddp_config.use_distributed_optimizer:
            raise ConfigError(
                "use_distributed_optimizer leaves a rank only part of each gradient; turn it off, or build the "
                "optimizer with get_megatron_optimizer"
            )
        if not wrapper._is_reduced and collectives.world().size > 1:
            raise ConfigError("the gradients are not complete yet; call finalize_model_grads([model]) before step()")
        for param in params:
            param.grad = param.main_grad.to(param.dtype)
        if not self._spent:
            self._next_forward = wrapper.module.register_forward_pre_hook(self._start_afresh)
        self._lent, self._spent = params, self._spent + params

    def take_back(self) -> None:
        while self._lent:
            self._lent.pop().grad = None

    def _start_afresh(self, *_: Any) -> None:
        if not self._spent[-1].main_grad.untyped_storage().nbytes():  # offloaded, so this pass only scores
            return
        while self._spent:
            self._spent.pop().main_grad.zero_()
        self._next_forward.remove()


@functools.cache
def _watch_optimizers() -> None:
    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        finish_checks()
        for loan in list(_loans):
            loan.lend(optimizer)

    def after_step(*_: Any) -> None:
        for loan in list(_loans):
            loan.take_back()

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)
