"""Figures over all ranks' weights and gradients, and the check that replicas are equal. All ranks make each call."""

import collections
import dataclasses
import hashlib
import socket
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.optimizer.clip_grads import global_norm
from megatron_npu.core.runtime import collectives
from megatron_npu.errors import DivergenceError

_ROW = 2**16  # bytes, whose sum is exact in fp32
_CHUNK = 2**26  # bytes; bounds the fp32 copy


@dataclasses.dataclass(frozen=True)
class HeldWeight:
    """This rank's part of a weight."""

    name: str
    place: Hashable  # in the whole weight; replicas have the same name and place
    parts: Sequence[Tensor]
    is_first_replica: bool
    grad: Tensor | None  # the share of the gradient that this rank counts; None if the weight is frozen


def place_of(region: Hashable, param: Tensor, tp_rank: int) -> Hashable:
    """Give a `tp_rank` of 0 if the gradient is summed over the tensor-parallel ranks.

    Otherwise each computes its own. An accelerator's kernels may add in any order, so healthy copies drift apart there.
    """
    return region, tp_rank if param.requires_grad and device.is_accelerator() else 0


def weight_norm(weights: Sequence[HeldWeight]) -> float:
    own = (part.reshape(-1) for weight in weights if weight.is_first_replica for part in weight.parts)
    return global_norm(own, device.current_device())


def zeros_in_gradient(weights: Sequence[HeldWeight]) -> int:
    """From the elements that are not zero, so that padding does not count."""
    zeros = torch.zeros(1, dtype=torch.int64, device=device.current_device())
    for weight in weights:
        if weight.grad is not None:
            zeros += weight.is_first_replica * sum(map(torch.numel, weight.parts)) - weight.grad.count_nonzero()
    return int(collectives.all_reduce(zeros, collectives.world(), what="the zeros in the gradient").wait())


def _row_sums(weight: HeldWeight) -> Tensor:
    """Sums of its bytes, which any one changed bit changes. In floating point, as an NPU adds integers slowly."""
    sums = [torch.zeros(0, device=device.current_device())]
    for part in weight.parts:
        for chunk in part.contiguous().view(-1).view(torch.uint8).split(_CHUNK):
            body, tail = chunk.float().tensor_split([len(chunk) - len(chunk) % _ROW])
            sums += [body.view(-1, _ROW).sum(1), tail.sum(0, keepdim=True)]
    return torch.cat(sums)


Checksums = dict[tuple[str, Hashable], bytes]


def require_equal_replicas(weights: Sequence[HeldWeight], iteration: int) -> None:
    sums = [_row_sums(weight) for weight in weights]
    on_host = torch.cat(sums).cpu().split(list(map(len, sums))) if sums else []
    own = {
        (weight.name, weight.place): hashlib.blake2b(rows.numpy().tobytes(), digest_size=8).digest()
        for weight, rows in zip(weights, on_host, strict=True)
    }

    def judge(found: list[tuple[str, Checksums]]) -> None:
        if differences := _differences(*zip(*found, strict=True)):
            raise ReplicaError(
                f"the replicas of the weights differ after iteration {iteration}: {'; '.join(differences[:4])}. That "
                "step was not saved. A faulty device or link shows in this way: check that one with `megatron-npu "
                "doctor` or take its node out, and resume from the last checkpoint"
            )

    ranks.run_on_first("compare the checksums of their weights", (socket.gethostname(), own), judge)


def _differences(hosts: Sequence[str], checksums: Sequence[Checksums]) -> list[str]:
    holders: dict[tuple[str, Hashable], dict[bytes, list[int]]] = collections.defaultdict(dict)
    for rank, own in enumerate(checksums):
        for key, checksum in own.items():
            holders[key].setdefault(checksum, []).append(rank)
    names = collections.defaultdict(list)
    for (name, _), versions in holders.items():
        most, *others = sorted(versions.values(), key=len, reverse=True)
        if others:
            has_majority = len(most) > len(others[0])
            odd = sum(others, [] if has_majority else most)
            names[has_majority, tuple(sorted(odd))].append(name)
    lines = []
    for (has_majority, named_ranks), found in sorted(names.items(), reverse=True):
        who = " and ".join(f"rank {rank} on {hosts[rank]}" for rank in named_ranks[:8])
        verb = "differs" if len(named_ranks) == 1 else "differ"
        how = f"{verb} from the other replicas" if has_majority else "differ, with no majority,"
        lines.append(f"{who} {how} in {found[0]}" + f" and {len(found) - 1} more weights" * (len(found) > 1))
    return lines


class ReplicaError(DivergenceError):
    """Ranks that must hold the same weights do not."""
