"""An update rule says which state it keeps, and updates ranges of the flat buffers. The optimizer does all the rest."""

import abc
import dataclasses
from typing import NamedTuple

from torch import Tensor

from megatron_npu.core.ops.adamw import AdamW, AdamWState, AdamWStep, write_copies_
from megatron_npu.core.ops.sgd import sgd_step_
from megatron_npu.core.optimizer.bucket_state import MASTER
from megatron_npu.core.optimizer.optimizer_config import OptimizerConfig


class Step(NamedTuple):
    number: int  # counts from 1
    lr: float
    weight_decay: float
    grad_factor: float  # multiplies the gradients, to unscale and clip them


class Runs(NamedTuple):
    """Lists of equal length, with a flat tensor for each run."""

    state: dict[str, list[Tensor]]  # in fp32, by name
    grads: list[Tensor]  # which may be overwritten
    copies: list[Tensor | None]  # the 16-bit weights, which must get the new masters


class UpdateRule(abc.ABC):
    state: tuple[str, ...]  # the names of what it keeps for each element, beside the master
    narrow: tuple[str, ...] = ()  # those that --o2-optimizer keeps in bf16
    prepared: tuple[str, ...] = ()  # those that `prepare_` changes; `update_` gets the others, and the masters

    def prepare_(self, runs: Runs, step: Step) -> None:  # noqa: B027
        """A first pass over all runs, for a rule that needs whole matrices."""

    def transform_matrices_(self) -> None:  # noqa: B027
        """Between the passes: transform the whole matrices that `prepare_` has written over the gradients."""

    @abc.abstractmethod
    def update_(self, runs: Runs, step: Step) -> None: ...


@dataclasses.dataclass(eq=False)
class AdamWRule(UpdateRule):
    config: OptimizerConfig
    kernel: AdamW
    state = narrow = ("exp_avg", "exp_avg_sq")

    def update_(self, runs: Runs, step: Step) -> None:
        betas, state = (self.config.adam_beta1, self.config.adam_beta2), runs.state
        self.kernel.step_(
            AdamWState(state[MASTER], runs.grads, state["exp_avg"], state["exp_avg_sq"], copies=runs.copies),
            AdamWStep(betas=betas, eps=self.config.adam_eps, **step._asdict()),
        )


@dataclasses.dataclass(eq=False)
class SGDRule(UpdateRule):
    config: OptimizerConfig
    state = ("momentum_buffer",)

    def update_(self, runs: Runs, step: Step) -> None:
        params, grads = runs.state[MASTER], [grad.float() for grad in runs.grads]
        rates = {"lr": step.lr, "weight_decay": step.weight_decay, "momentum": self.config.sgd_momentum}
        sgd_step_(params, grads, runs.state["momentum_buffer"], grad_factor=step.grad_factor, **rates)
        write_copies_(runs.copies, params)
