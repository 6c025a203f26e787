"""Turns an error that some ranks meet into the same error on all of them, so that none is left waiting."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.errors import UserError


@contextlib.contextmanager
def fail_together() -> Iterator[None]:
    """A barrier over all ranks that raises, everywhere, the UserError of the lowest rank that had one.

    The body must not hold a collective that a failing rank would skip.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    failure: list[UserError | None] = [None]
    try:
        yield
    except UserError as error:
        failure = [error]
    place = torch.device("cpu") if dist.get_backend() == "gloo" else device.current_device()
    nobody = dist.get_world_size()
    first = torch.tensor([nobody if failure[0] is None else dist.get_rank()], dtype=torch.int32, device=place)
    dist.all_reduce(first, dist.ReduceOp.MIN)
    if (source := int(first)) != nobody:
        dist.broadcast_object_list(failure, source, device=place)
    if failure[0] is not None:
        raise failure[0]
