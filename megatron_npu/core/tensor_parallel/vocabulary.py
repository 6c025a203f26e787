"""Checks that token ids and labels lie within the vocabulary. Under TP, one outside it would be silently ignored.

An NPU has no assert kernel. So the minimum and maximum are copied to the host, and checked once they have arrived.
Training never waits for the check.
"""

import collections

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.errors import VocabularyError

_pending: collections.deque[tuple[device.HostCopy, str, int, bool]] = collections.deque()


def require_within_vocabulary(ids: Tensor, size: int, what: str, may_be_negative: bool = False) -> None:
    """In training on an accelerator the error comes from a later call, or at the latest from `finish_checks`."""
    if ids.numel() > 0 and not ids.is_meta:
        _pending.append((device.HostCopy(torch.stack([ids.amin(), ids.amax()])), what, size, may_be_negative))
    finish_checks(wait=not torch.is_grad_enabled())  # evaluation has no step that would finish them


def finish_checks(wait: bool = True) -> None:
    """The optimizer calls this before it changes a weight."""
    while _pending:
        copy, what, size, may_be_negative = _pending[0]
        if (extremes := copy.poll() or (copy.wait() if wait else None)) is None:
            return
        _pending.popleft()
        least, most = extremes
        if most >= size or (least < 0 and not may_be_negative):
            _pending.clear()
            raise VocabularyError(
                f"a {what} is outside the vocabulary of {size}: {most if most >= size else least}; "
                "use the tokenizer that made the data, or a larger vocab_size"
            )
