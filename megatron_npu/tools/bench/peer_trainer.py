"""A peer's side of `bench step` and `bench tune`: its model, with our batches, clipping and AdamW."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from megatron_npu.core import device
from megatron_npu.tools.bench.peer_models import PEER_MODELS
from megatron_npu.tools.bench.trainers import CLIP, LEARNING_RATE, WEIGHT_DECAY, peer_batches
from megatron_npu.tools.bench.workloads import Workload


@dataclasses.dataclass(frozen=True)
class Peer:
    setting: str
    # Pure bf16 is less work than ours: its gradients and AdamW's state are in bf16 too.
    precision: Literal["fp32", "fp32 masters", "pure bf16"]

    def __str__(self) -> str:
        package = PEER_MODELS[self.setting].package
        return ", ".join(dict.fromkeys([package, self.setting, self.precision]))


def _trained(model: nn.Module) -> list[Tensor]:
    return [weight for weight in model.parameters() if weight.requires_grad]


class _OwnWeights:
    """The optimizer updates the model's weights, in their dtype. Several ranks use DDP."""

    def __init__(self, model: nn.Module) -> None:
        self.trained, self.is_shared = _trained(model), dist.get_world_size() > 1
        self.model: Any = DistributedDataParallel(model, gradient_as_bucket_view=True) if self.is_shared else model

    def backward(self, batch: Any, count: int, is_last: bool) -> Tensor:
        """For one of this rank's `count` micro-batches. After the last, the gradients are the mean over all."""
        with self.model.no_sync() if self.is_shared and not is_last else contextlib.nullcontext():
            (loss := self.model(batch) / count).backward()
        return loss.detach()

    def finish_step(self) -> None:
        self.model.zero_grad()


class _MasterWeights:
    """As on our side, the model computes in bf16, while gradients are accumulated and weights are updated in fp32.

    This is cheaper for a peer than `fully_shard`'s mixed precision, which copies through its own buffers.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.weights = model, _trained(model)
        self.trained = [weight.detach().float() for weight in self.weights]
        self._grads = [torch.zeros_like(master) for master in self.trained]
        self._reduces, self._reductions = False, list[Any]()
        for weight, master, grad in zip(self.weights, self.trained, self._grads, strict=True):
            master.grad = grad
            weight.register_post_accumulate_grad_hook(functools.partial(self._take_grad, grad))

    def _take_grad(self, total: Tensor, weight: Any) -> None:
        total.add_(weight.grad)
        weight.grad = None
        if self._reduces:
            self._reductions.append(dist.all_reduce(total, async_op=True))

    def backward(self, batch: Any, count: int, is_last: bool) -> Tensor:
        self._reduces = is_last and dist.get_world_size() > 1
        ((loss := self.model(batch) / count) / dist.get_world_size()).backward()
        while self._reductions:
            self._reductions.pop().wait()
        return loss.detach()

    @torch.no_grad()
    def finish_step(self) -> None:
        torch._foreach_copy_(self.weights, self.trained)
        torch._foreach_zero_(self._grads)


class PeerTrainer:
    def __init__(self, work: Workload, peer: Peer) -> None:
        dtype = torch.float32 if peer.precision == "fp32" else torch.bfloat16
        self.batches = self.read_batches(work)
        torch.manual_seed(0)
        with device.current_device():
            model = self.prepare(PEER_MODELS[peer.setting].build(work, dtype)).train()
        for weight in model.parameters():  # buffers, such as RoPE's angles, keep their dtype
            weight.data = weight.data.to(dtype)
        self.weights = _MasterWeights(model) if peer.precision == "fp32 masters" else _OwnWeights(model)
        self.optimizer = torch.optim.AdamW(self.weights.trained, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def read_batches(self, work: Workload) -> Iterator[Sequence[Any]]:
        """For each step, this rank's micro-batches."""
        return peer_batches(work)

    def prepare(self, model: nn.Module) -> nn.Module:
        """A module that gives the loss of one of those micro-batches."""
        return model

    def step(self) -> tuple[float, float]:
        """Returns this rank's mean loss, and the gradient norm."""
        own = next(self.batches)
        losses = [self.weights.backward(batch, len(own), is_last=batch is own[-1]) for batch in own]
        norm = torch.nn.utils.clip_grad_norm_(self.weights.trained, CLIP)
        self.optimizer.step()
        self.weights.finish_step()
        loss = torch.stack(losses).sum()
        if not (loss + norm).isfinite():  # NaN sends every token to the same experts, which is other work
            raise RuntimeError(f"its loss is {loss:g} and its gradient norm {norm:g}")
        return loss.item(), norm.item()
