"""Checks that the replicas of each weight are equal, which shows up a faulty device. All ranks make each call."""

import collections
import hashlib
import socket
from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.errors import DivergenceError
from megatron_npu.training.health.weights import HeldWeight

_ROW = 2**16  # bytes, whose sum is exact in fp32
_CHUNK = 2**26  # bytes; bounds the fp32 copy

Checksums = dict[tuple[str, Hashable], bytes]  # by a weight's name and place


class ReplicaError(DivergenceError):
    """Ranks that must hold the same weights do not."""


def _row_sums(weight: HeldWeight) -> Tensor:
    """Sums of its bytes, which any one changed bit changes. In floating point, as an NPU adds integers slowly."""
    sums = [torch.zeros(0, device=device.current_device())]
    for part in weight.parts:
        for chunk in part.contiguous().view(-1).view(torch.uint8).split(_CHUNK):
            body, tail = chunk.float().tensor_split([len(chunk) - len(chunk) % _ROW])
            sums += [body.view(-1, _ROW).sum(1), tail.sum(0, keepdim=True)]
    return torch.cat(sums)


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
