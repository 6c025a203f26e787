"""What the loop asks of an engine, and the order of a step, which is the same in both."""

import abc
import argparse
import dataclasses
import math
from collections.abc import Sequence

from megatron_npu.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.transformer.moe.metrics import MoEMetrics
from megatron_npu.errors import DivergenceError, named
from megatron_npu.training.data.samples import Samples
from megatron_npu.training.metrics.losses import LossTotals
from megatron_npu.training.utils import print_rank_0


@dataclasses.dataclass
class Progress:
    iteration: int = 0
    consumed_train_samples: int = 0
    consumed_valid_samples: int = 0


@dataclasses.dataclass(frozen=True)
class StepResult:
    losses: LossTotals
    grad_norm: float | None  # None when fp16 overflowed, or the step was not run
    learning_rate: float
    is_skipped: bool
    tokens: float


class Engine(abc.ABC):
    """Every rank must make the same calls."""

    args: argparse.Namespace  # at least the run, log, profile and checkpoint options, under the names of `pretrain`
    progress: Progress
    datasets: dict[str, Samples]  # by split
    scheduler: OptimizerParamScheduler
    flops_per_token: float | None = None

    @abc.abstractmethod
    def compute_gradients(self) -> tuple[LossTotals, float]:
        """Run forward and backward on the next global batch. Returns its losses, and its tokens on all ranks."""

    @abc.abstractmethod
    def update(self) -> tuple[bool, float | None]:
        """Step the optimizer if the gradients are finite. Returns whether it did, and their norm."""

    @abc.abstractmethod
    def evaluate(self, split: str) -> dict[str, float]:
        """The mean losses, at least on the last rank."""

    @abc.abstractmethod
    def mean_losses(self, steps: Sequence[LossTotals]) -> tuple[dict[str, float], MoEMetrics | None]:
        """The mean losses of these steps, and the experts' metrics, for a log line. At least on the last rank."""

    @abc.abstractmethod
    def reseed(self) -> None:
        """Start new random streams, which the seed and the iteration decide."""

    def loss_scale(self) -> float:
        return 1.0

    def pass_over(self, split: str) -> None:
        """Move past the samples of one step or evaluation."""
        if split == "train":
            self.progress.consumed_train_samples += self.args.global_batch_size

    def train_step(self) -> StepResult:
        args, progress, rate = self.args, self.progress, self.scheduler.get_lr()
        args.curr_iteration = progress.iteration
        if progress.iteration + 1 in args.iterations_to_skip:
            print_rank_0(f"skipping {self._next_step()}, as {named('--iterations-to-skip')} asks")
            self.pass_over("train")
            progress.iteration += 1
            return StepResult({}, None, rate, is_skipped=True, tokens=0)
        losses, tokens = self.compute_gradients()
        if args.check_for_nan_in_loss_and_grad:
            with fail_together():
                for name, (total, _) in losses.items():
                    self._require_finite(f"the {name} on rank {collectives.world().rank}", total.item())
        is_updated, grad_norm = self.update()
        if args.check_for_nan_in_loss_and_grad and grad_norm is not None:
            self._require_finite("the gradient norm", grad_norm)
        if is_updated:
            self.scheduler.step(args.global_batch_size)
        progress.iteration += 1
        progress.consumed_train_samples += args.global_batch_size
        return StepResult(losses, grad_norm, rate, not is_updated, tokens)

    def _next_step(self) -> str:
        first, count = self.progress.consumed_train_samples, self.args.global_batch_size
        return f"iteration {self.progress.iteration + 1} (samples {first} to {first + count - 1})"

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise DivergenceError(
                f"{what} is {'NaN' if math.isnan(value) else 'infinite, not finite'} at {self._next_step()}. That "
                f"step was not applied. Resume from the last checkpoint with a lower {named('--lr')}, a longer warm-up "
                f"or {named('--iterations-to-skip')} {self.progress.iteration + 1}, or pass "
                f"{named('--no-check-for-nan-in-loss-and-grad')} to skip all such steps"
            )
