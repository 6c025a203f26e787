"""Holds the serial gradient against the slope of the logged losses.

A factor that is wrong on every layout alike, such as an auxiliary loss's, passes any comparison between layouts.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_npu.core.transformer.moe.metrics import collect_moe_metrics
from megatron_npu.core.transformer.multi_token_prediction import collect_mtp_losses
from megatron_npu.tools.plan.build import named_tensors
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.compare import Finding, in_backward_order
from megatron_npu.tools.verify.record import start_run
from megatron_npu.training.data import micro_batches
from megatron_npu.training.losses import mean_losses, sum_reports
from megatron_npu.training.run import Run

_RISE, _LONGEST_STEP = 2e-3, 0.004  # the change of the loss to aim at, and the most that an element moves on average
_LEAST_RISE = 2e-4  # below this, fp32 cannot tell a difference of the tolerated size


class _SameChoices(TorchFunctionMode):
    """Every pass after the first chooses the experts that the first did, which makes the loss smooth."""

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[Tensor] = []
        self.position = 0

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        if self.position == len(self.choices):
            self.choices.append(result.indices)
        indices, self.position = self.choices[self.position], self.position + 1
        axis = (kwargs or {}).get("dim", args[2] if len(args) > 2 else -1)
        return torch.return_types.topk((args[0].gather(axis, indices), indices))


class _Objective:
    def __init__(self, run: Run) -> None:
        self.run, self.choices = run, _SameChoices()
        batches = micro_batches(run.datasets["train"], 0, run.args)
        self.batches = list(itertools.islice(batches, run.args.num_microbatches))

    def __call__(self, with_backward: bool = False) -> float:
        """The sum that training is meant to descend, from the figures of the log."""
        run, config, self.choices.position = self.run, self.run.config, 0
        with self.choices:
            reports = run.forward_backward(
                forward_step_func=run.forward_step_func,
                data_iterator=[iter(self.batches)],
                model=run.model,
                num_microbatches=len(self.batches),
                forward_only=not with_backward,
            )
        total = mean_losses([sum_reports(reports)])["lm loss"]
        if moe := collect_moe_metrics(run.model, config):
            weights = {"load_balancing_loss": config.moe_aux_loss_coeff, "z_loss": config.moe_z_loss_coeff}
            total += len(moe.layers) * sum(weights[name] * loss for name, loss in moe.losses.items())
        if depths := collect_mtp_losses(config):
            total += config.mtp_loss_scaling_factor * sum(depths.values()) / len(depths)
        return total


def _kinds(run: Run) -> dict[str, list[Any]]:
    """Parameters that differ only in their layer or expert are moved together."""
    tensors = [(name, tensor) for name, tensor in named_tensors(run.model[0]) if tensor.requires_grad]
    order = {name: place for place, name in enumerate(in_backward_order([name for name, _ in tensors]))}
    kinds: dict[str, list[Any]] = {}
    for name, param in sorted(tensors, key=lambda pair: order[pair[0]]):
        kind = re.sub(r"^(decoder\.layers\.\d+|mtp\.layers\.\d+\.transformer_layer)\.", "layers.*.", name)
        kinds.setdefault(kind, []).append(param)
    return kinds


def _rises(objective: _Objective, params: list[Any]) -> tuple[float, float]:
    """How much the loss changes along a short step: by its gradient, and in fact."""
    gradient = torch.cat([param.main_grad.flatten() for param in params])
    direction = gradient if gradient.any() else torch.randn_like(gradient)
    direction = direction / direction.norm()
    slope = float(gradient @ direction)
    length = min(_RISE / max(slope, 1e-30), _LONGEST_STEP * len(direction) ** 0.5)
    starts, losses = [param.detach().clone() for param in params], []
    for distance in (length, -length, 0):
        for param, start, move in zip(params, starts, direction.split([x.numel() for x in params]), strict=True):
            param.detach().copy_(start + distance * move.view_as(start))
        losses += [objective()] if distance else []
    return slope * length, (losses[0] - losses[1]) / 2


def _findings(run: Run) -> Iterator[Finding]:
    objective = _Objective(run)
    objective(with_backward=True)
    for kind, params in _kinds(run).items():
        claimed, found = _rises(objective, params)
        detail = f"on one rank its gradient promises {claimed / (found or 1e-30):.3g} times the true change of the loss"
        yield Finding("slope", 0, kind, abs(claimed - found) / max(abs(found), _LEAST_RISE), detail)


def check_slopes(launch: Launch) -> list[Finding]:
    return list(_findings(start_run(launch)))
