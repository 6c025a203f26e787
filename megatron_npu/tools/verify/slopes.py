"""Compares the serial gradient with the slope of the loss, measured by finite differences.

A factor that is wrong on every layout alike, such as an auxiliary loss's, passes any comparison between layouts.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megatron_npu.core.transformer.indexer import LOSS, collect_indexer_loss, indexers_of
from megatron_npu.core.transformer.moe.metrics import collect_moe_metrics
from megatron_npu.core.transformer.multi_token_prediction import collect_mtp_losses
from megatron_npu.tools.plan.build import named_tensors
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.compare import TOLERANCES, Finding, in_backward_order
from megatron_npu.tools.verify.record import start_amid_training
from megatron_npu.training.data.batches import Batch
from megatron_npu.training.data.loader import micro_batches
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.global_vars import get_args, get_tokenizer

_RISE, _LONGEST_STEP = 2e-3, 0.004  # the change of the loss to aim at, and the most that an element moves on average
_LONGEST_RANDOM_STEP = 0.001  # of every element
_LEAST_RISE = 5e-4  # below this, fp32 cannot tell a difference of the tolerated size


class _SameChoices(TorchFunctionMode):
    """Every pass after the first chooses the experts and keys that the first did, which makes the loss smooth.

    For the same reason, an indexer's ReLU lets the same products through.
    """

    def __init__(self) -> None:
        super().__init__()
        self.choices: list[Tensor] = []
        self.position = 0

    def _first(self, choice: Tensor) -> Tensor:
        if self.position == len(self.choices):
            self.choices.append(choice)
        self.position += 1
        return self.choices[self.position - 1]

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if function is Tensor.relu_:
            return args[0].mul_(self._first(args[0] > 0))
        result = function(*args, **(kwargs or {}))
        if function not in (torch.topk, Tensor.topk):
            return result
        indices = self._first(result.indices)
        axis = (kwargs or {}).get("dim", args[2] if len(args) > 2 else -1)
        return torch.return_types.topk((args[0].gather(axis, indices), indices))


def _mtp_share(batch: Batch, depth: int) -> float:
    """The share of the targets that a depth has too: it lacks the first ones of each record."""
    targets, records = batch.get("mtp_mask", batch["loss_mask"]) != 0, batch.get("segment_ids")
    if records is None:
        is_end = (batch["tokens"] == get_tokenizer().eod) & get_args().reset_attention_mask
        records = is_end.cumsum(1) - is_end.long()
    is_kept = targets[:, depth:] & (records[:, depth:] == records[:, :-depth])
    return int(is_kept.sum()) / max(int(targets.sum()), 1)


class _Objective:
    def __init__(self, engine: MegatronEngine) -> None:
        self.engine, self.choices = engine, _SameChoices()
        batches = micro_batches(engine.datasets["train"], 0, engine.args, engine.collate)
        self.batches = list(itertools.islice(batches, engine.args.num_microbatches))
        self.weights = self.router_weights = [1 / len(self.batches)] * len(self.batches)
        # An indexer's loss depends on the other weights too, but trains only its own.
        self.moves_indexers = False
        self._returned: list[tuple[float, float]] = []  # each micro-batch's loss, and the count that divides it

    def _forward_step(self, *args: Any) -> tuple[Any, Callable[..., Any]]:
        """Records what the loss function returns, since a user's loss may be more than the `lm loss` that it logs."""
        output, loss_func = self.engine.forward_step_func(*args)

        def recording(output: Any) -> Any:
            loss, *count, report = loss_func(output)
            self._returned.append((float(loss.detach()), float(count[0]) if count else 1))
            return loss, *count, report

        return output, recording

    def _run(self, batches: list[Batch], forward_only: bool) -> tuple[float, list[float]]:
        """The routers' losses times their coefficients, and the loss of each MTP depth, from the log's figures."""
        engine, config, routers = self.engine, self.engine.config, 0.0
        self._returned.clear()
        with self.choices:
            engine.forward_backward(
                forward_step_func=self._forward_step,
                data_iterator=[iter(batches)],
                model=engine.model,
                num_microbatches=len(batches),
                forward_only=forward_only,
            )
        if moe := collect_moe_metrics(engine.model, config):
            weights = {"load_balancing_loss": config.moe_aux_loss_coeff, "z_loss": config.moe_z_loss_coeff}
            routers = len(moe.layers) * sum(weights[name] * loss for name, loss in moe.losses.items())
        trained = sum(bool(indexer.loss_passes) for indexer in indexers_of(engine.model))
        if (logged := collect_indexer_loss(engine.model, config)) and self.moves_indexers:
            routers += trained * engine.args.indexer_loss_coeff * logged[LOSS]
        return routers, list(collect_mtp_losses(config).values())

    def backward(self) -> None:
        self._run(self.batches, forward_only=False)
        if self.engine.config.calculate_per_token_loss:
            args, counts = self.engine.args, [count for _, count in self._returned]
            self.weights = [count / sum(counts) for count in counts]
            # Pre-training weights a router loss by all tokens, as Megatron does, whether or not they take loss.
            tokens = [args.micro_batch_size * args.seq_length / sum(counts)] * len(counts)
            self.router_weights = self.weights if self.engine.task else tokens

    def __call__(self) -> float:
        """The total loss that training is meant to minimise."""
        config, self.choices.position, total = self.engine.config, 0, 0.0
        for batch, weight, router_weight in zip(self.batches, self.weights, self.router_weights, strict=True):
            routers, depths = self._run([batch], forward_only=True)
            ((summed, count),) = self._returned
            main = summed / max(count, 1)
            for depth, loss in enumerate(depths, 1):
                share = _mtp_share(batch, depth) if config.calculate_per_token_loss else 1
                main += config.mtp_loss_scaling_factor * share * loss / len(depths)
            total += weight * main + router_weight * routers
        return total


def _kinds(engine: MegatronEngine) -> dict[str, list[Any]]:
    """Parameters that differ only in their layer or expert are moved together."""
    tensors = [(name, tensor) for name, tensor in named_tensors(engine.model[0]) if tensor.requires_grad]
    order = {name: place for place, name in enumerate(in_backward_order([name for name, _ in tensors]))}
    kinds: dict[str, list[Any]] = {}
    for name, param in sorted(tensors, key=lambda pair: order[pair[0]]):
        kind = re.sub(r"^(decoder\.layers\.\d+|mtp\.layers\.\d+\.transformer_layer)\.", "layers.*.", name)
        kinds.setdefault(kind, []).append(param)
    return kinds


def _rise(objective: _Objective, params: list[Any], step: Tensor) -> float:
    """How much the loss changes over a short step of these parameters."""
    starts, losses = [param.detach().clone() for param in params], []
    for sign in (1, -1, 0):
        for param, start, move in zip(params, starts, step.split([x.numel() for x in params]), strict=True):
            param.detach().copy_(start + sign * move.view_as(start))
        losses += [objective()] if sign else []
    return (losses[0] - losses[1]) / 2


def _findings(objective: _Objective, kind: str, params: list[Any]) -> Iterator[Finding]:
    """A step along the gradient shows a wrong factor. A term that is missing shows only in another direction."""
    objective.moves_indexers = ".indexer." in kind
    gradient = torch.cat([param.main_grad.flatten() for param in params])
    size = float(gradient.norm())
    if size:
        length = min(_RISE / size, _LONGEST_STEP * len(gradient) ** 0.5)
        claimed, step = size * length, gradient * (length / size)
        found = _rise(objective, params, step)
        if abs(claimed - found) > TOLERANCES["slope"] / 2 * max(abs(found), _LEAST_RISE):
            # The loss may curve within the step. Richardson extrapolation removes that, and leaves a wrong factor.
            found = (8 * _rise(objective, params, step / 2) - found) / 3
        detail = f"on one rank its gradient promises {claimed / (found or 1e-30):.3g} times the true change of the loss"
        yield Finding("slope", 0, kind, abs(claimed - found) / max(abs(found), _LEAST_RISE), detail)
    length = min(_LEAST_RISE / (size or 1e-30), _LONGEST_RANDOM_STEP)  # the loss then changes by about size x length
    step = torch.randn_like(gradient).sign() * length
    claimed, found = float(gradient @ step), _rise(objective, params, step)
    detail = f"on one rank a random step changes the loss by {found:.3g}, where its gradient promises {claimed:.3g}"
    yield Finding("random slope", 0, kind, abs(claimed - found) / _LEAST_RISE, detail)


def check_slopes(launch: Launch) -> list[Finding]:
    engine = start_amid_training(launch)
    objective = _Objective(engine)
    objective.backward()
    return [finding for kind in _kinds(engine).items() for finding in _findings(objective, *kind)]
