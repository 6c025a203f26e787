"""Each collective that training uses, in each dtype and reduction: its result, and its speed."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.cases import TOLERANCES, relative_error
from megatron_npu.core.ops.matmul import matmul
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.tensor_parallel import mc2
from megatron_npu.tools.doctor.measuring import attempt, excess, kernels_of, name_of, seconds
from megatron_npu.tools.doctor.report import Finding, Table

TABLE = Table({"collective": 36, "dtype": 8, "MiB": 7, "GB/s": 8})
MC2_TABLE = Table({"MC2": 36, "dtype": 8, "error": 7, "speed-up": 8, "kernel": 44})

_COMBINE: dict[str, Callable[..., Tensor]] = {"SUM": torch.add, "MAX": torch.maximum, "MIN": torch.minimum}
Trial = tuple[Callable[[], Tensor], Tensor]  # a transfer, and what its first run must give


@dataclasses.dataclass(frozen=True)
class _Trials:
    group: Group
    dtype: torch.dtype
    share: int  # elements in one rank's share of a buffer

    @property
    def own(self) -> slice:
        return slice(self.group.rank * self.share, (self.group.rank + 1) * self.share)

    def _values(self, rank: int, count: int, start: int = 0) -> Tensor:
        """Small whole numbers that differ with the rank and the place."""
        places = torch.arange(start, start + count, dtype=torch.int32, device=device.current_device())
        return ((places + 17 * rank) % (2 if self.dtype == torch.bool else 31)).to(self.dtype)

    def _terms(self, combine: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """This rank's input, and the expected result. In 16 bits only eight ranks contribute, to keep the sum exact."""
        size, count = self.group.size, self.group.size * self.share
        ranks = range(size)[-8:] if self.dtype.itemsize == 2 else range(size)
        own = self._values(self.group.rank, count) * (self.group.rank in ranks)
        return own, functools.reduce(combine, (self._values(rank, count) for rank in ranks))

    def all_reduce(self, op: str = "SUM") -> Trial:
        own, expected = self._terms(_COMBINE[op])
        return lambda: collectives.all_reduce(own, self.group, getattr(dist.ReduceOp, op)).wait(), expected

    def reduce_scatter(self, in_place: bool = False) -> Trial:
        own, expected = self._terms(torch.add)
        out = own[self.own] if in_place else None
        return lambda: collectives.reduce_scatter(own, self.group, out=out).wait(), expected[self.own]

    def all_gather(self, in_place: bool = False) -> Trial:
        expected = torch.cat([self._values(rank, self.share) for rank in range(self.group.size)])
        whole = torch.zeros_like(expected)
        own = whole[self.own].copy_(expected[self.own])
        return lambda: collectives.all_gather(own, self.group, out=whole if in_place else None).wait(), expected

    def broadcast(self) -> Trial:
        own, expected = (self._values(rank, self.group.size * self.share) for rank in (self.group.rank, 0))
        return lambda: collectives.broadcast(own, self.group).wait(), expected

    def all_to_all(self, idle_ranks: int = 0) -> Trial:
        """An uneven all-to-all. The first `idle_ranks` neither send nor receive, as when their experts get no token."""
        me, ranks = self.group.rank, range(self.group.size)

        def message(source: int, target: int) -> Tensor:
            count = max(self.share - source - 2 * target, 1) if min(source, target) >= idle_ranks else 0
            return self._values(source, count, start=target)

        sent, expected = [message(me, rank) for rank in ranks], [message(rank, me) for rank in ranks]
        rows, counts = torch.cat(sent), [list(map(len, parts)) for parts in (sent, expected)]
        return lambda: collectives.all_to_all(rows, counts[0], counts[1], self.group).wait(), torch.cat(expected)

    def ring(self) -> Trial:
        group, count = self.group, self.group.size * self.share
        after, before = ((group.rank + step) % group.size for step in (1, -1))
        own, expected = self._values(group.rank, count), self._values(before, count)
        arrived = torch.zeros_like(own)
        moves = [
            functools.partial(collectives.send, own, group.ranks[after], group, "the next rank to receive"),
            functools.partial(collectives.receive, arrived, group.ranks[before], group, "the previous rank to send"),
        ]

        def run() -> Tensor:
            for move in moves[::-1] if group.rank % 2 else moves:  # in one communicator, someone must listen first
                move().wait()
            return arrived

        return run, expected


_FLOATS = (torch.float32, torch.bfloat16)
TRANSFERS: dict[str, tuple[Callable[[_Trials], Trial], tuple[torch.dtype, ...]]] = {
    "all-reduce SUM": (_Trials.all_reduce, (*_FLOATS, torch.int64, torch.int32)),
    "all-reduce MAX": (lambda trials: trials.all_reduce("MAX"), (torch.float32,)),
    "all-reduce MIN": (lambda trials: trials.all_reduce("MIN"), (torch.int32,)),
    "reduce-scatter": (_Trials.reduce_scatter, _FLOATS),
    "reduce-scatter in place": (lambda trials: trials.reduce_scatter(in_place=True), (torch.float32,)),
    "all-gather": (_Trials.all_gather, (*_FLOATS, torch.int64, torch.bool)),
    "all-gather in place": (lambda trials: trials.all_gather(in_place=True), (torch.bfloat16,)),
    "broadcast": (_Trials.broadcast, (torch.bfloat16, torch.uint8)),
    "all-to-all": (_Trials.all_to_all, (*_FLOATS, torch.int64)),
    "all-to-all, rank 0 empty": (lambda trials: trials.all_to_all(idle_ranks=1), (torch.bfloat16,)),
    "send and receive": (_Trials.ring, (*_FLOATS, torch.int64)),
}


def _check_transfer(name: str, build: Callable[[_Trials], Trial], dtype: torch.dtype) -> Finding:
    world, size = collectives.world(), 2**26 if device.is_accelerator() else 2**18
    run, expected = build(_Trials(world, dtype, size // dtype.itemsize // world.size))
    problem = None if torch.equal(run().cpu(), expected.cpu()) else "the result is wrong"
    rate = size / seconds(run) / 1e9
    return Finding(name, [name_of(dtype), f"{size / 2**20:g}", f"{rate:.3g}" if len(expected) else ""], problem)


def _check_objects() -> Finding:
    """Checks torch's collectives of Python objects, which carry errors and checkpoint metadata between ranks."""
    world = collectives.world()
    expected = ["x" * rank for rank in range(world.size)]
    own, everywhere, at_first = [expected[world.rank]], [None] * world.size, [None] * world.size
    dist.all_gather_object(everywhere, own[0])
    dist.gather_object(own[0], at_first if world.rank == 0 else None, dst=0)
    dist.broadcast_object_list(own, world.size - 1, device=device.current_device())
    dist.barrier()
    is_right = everywhere == expected and own == expected[-1:] and (world.rank > 0 or at_first == expected)
    return Finding("objects and a barrier", ["pickle"], None if is_right else "the result is wrong")


def check_transfers() -> Iterator[Finding]:
    for name, (build, dtypes) in TRANSFERS.items():
        for dtype in dtypes:
            yield attempt(name, name_of(dtype), functools.partial(_check_transfer, name, build, dtype))
    yield attempt("objects and a barrier", "pickle", _check_objects)


def _check_mc2(name: str, group: Group, gathers: bool) -> Finding:
    dtype, (length, width) = torch.bfloat16, (2048, 4096) if device.is_accelerator() else (16, 256)
    generator = torch.Generator().manual_seed(group.rank)
    rows, weight = (
        torch.randn(count, width, generator=generator).to(device.current_device(), dtype)
        for count in (length if gathers else length * group.size, width)
    )

    def fused() -> Tensor:
        if gathers:
            return mc2.all_gather_matmul(rows, weight.t(), group)[0]
        return mc2.matmul_reduce_scatter(rows, weight.t(), group)

    def unfused(left: Tensor = rows, right: Tensor = weight) -> Tensor:
        if gathers:
            return matmul(collectives.all_gather(left, group).wait(), right.t())
        return collectives.reduce_scatter(matmul(left, right.t()), group).wait()

    error = relative_error(fused(), unfused(rows.float(), weight.float()))
    kernels, remark = kernels_of(fused)
    cells = [name_of(dtype), f"{error:.1e}", f"{seconds(unfused) / seconds(fused):.2f}x", kernels]
    return Finding(name, cells, excess(error, TOLERANCES[dtype]), remark)


def check_mc2() -> Iterator[Finding]:
    """Checks MC2 in the largest groups that lie within one node."""
    ranks = collectives.world().size
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    sizes = torch.tensor([per_node % n == ranks % n == 0 for n in (8, 4, 2)], dtype=torch.int32)
    fits = collectives.all_reduce(device.to_device(sizes), collectives.world(), dist.ReduceOp.MIN).wait().tolist()
    if not any(fits):
        yield Finding("not checked", remark="it needs an even count of ranks on each node")
        return
    group = Group.of(dist.new_subgroups((8, 4, 2)[fits.index(1)], group_desc="MC2")[0])
    for what, gathers in (("all-gather + matmul", True), ("matmul + reduce-scatter", False)):
        name = f"{what}, {group.size} ranks"
        yield attempt(name, "bfloat16", functools.partial(_check_mc2, name, group, gathers))
