"""Turns an error that some ranks meet into the same error on all of them, so that none is left waiting."""

import contextlib
from collections.abc import Iterator

import torch.distributed as dist

from megatron_npu.core.runtime import collectives
from megatron_npu.errors import CommunicationError, UserError


@contextlib.contextmanager
def fail_together(action: str = "finish a step of their own") -> Iterator[None]:
    """A barrier after the block. If any rank raised a UserError, all ranks raise that of the lowest such rank.

    The block must not contain a collective that a failing rank would skip. `action` appears in the message about a lost
    peer.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    failure: list[UserError | None] = [None]
    try:
        yield
    except CommunicationError:  # asking the others would mean waiting for the lost one again
        raise
    except UserError as error:
        failure = [error]
    nobody, what = dist.get_world_size(), f"the other ranks to {action}"
    source = collectives.reduce_number(nobody if failure[0] is None else dist.get_rank(), dist.ReduceOp.MIN, what)
    if source != nobody:
        with collectives.naming_lost_peers(what):
            dist.broadcast_object_list(failure, source, device=collectives.carrying_device())
    if failure[0] is not None:
        raise failure[0]
