"""The launches and host syncs of one of our steps, and of one layer's forward and backward pass within it."""

import contextlib
from typing import Any, NamedTuple

from torch import Tensor, nn

from megatron_npu.core.ops.counting import Counts, counted
from megatron_npu.core.transformer.transformer_layer import TransformerLayer
from megatron_npu.tools.bench.trainers import OurTrainer


class Launches(NamedTuple):
    launches: float
    syncs: float


class _Passes:
    """Adds up the launches and syncs inside a module's forward and backward passes."""

    def __init__(self, module: nn.Module, counts: Counts, hooks: contextlib.ExitStack) -> None:
        self.counts, self.passes, self.launches, self.syncs = counts, 0, 0, 0
        hooks.enter_context(module.register_forward_pre_hook(self._before, with_kwargs=True))
        hooks.enter_context(module.register_forward_hook(self._after))

    def _mark(self, sign: int) -> None:
        self.launches += sign * len(self.counts.launches)
        self.syncs += sign * len(self.counts.syncs)

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._mark(-1)
        (args[0] if args else kwargs["hidden_states"]).register_hook(lambda _: self._mark(1))

    def _after(self, module: nn.Module, args: Any, output: tuple[Tensor, Any]) -> None:
        self.passes += 1
        self._mark(1)
        output[0].register_hook(lambda _: self._mark(-1))

    def mean(self) -> Launches:
        return Launches(self.launches / self.passes, self.syncs / self.passes)


def count_step(trainer: OurTrainer) -> dict[str, Launches]:
    layer = next(module for module in trainer.engine.model[0].modules() if isinstance(module, TransformerLayer))
    with counted() as counts, contextlib.ExitStack() as hooks:
        whole, moe = _Passes(layer, counts, hooks), _Passes(layer.mlp, counts, hooks)
        trainer.step()
    return {
        "one layer, forward and backward": whole.mean(),
        "its MoE part": moe.mean(),
        "the whole step": Launches(len(counts.launches), len(counts.syncs)),
    }
