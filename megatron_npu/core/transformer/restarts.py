"""Where a recurrent layer resets its state, so that each token depends on the tokens that attention would show it.

Each function returns a bool tensor [length, rows] that is True at the first token of each document.
"""

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.errors import ConfigError


def restarts_every(tokens: int, length: int, rows: int, place: torch.device) -> Tensor:
    """For documents of `tokens` tokens each."""
    return (torch.arange(length, dtype=torch.int32, device=place) % tokens == 0)[:, None].expand(length, rows)


def restarts_of_documents(packing: PackedSeqParams, length: int, rows: int, place: torch.device) -> Tensor | None:
    """None if each sequence is one document. The layers of a micro-batch share the result."""
    packing.require_size(length * rows)
    if (key := ("restarts", length, rows, place)) not in packing.derived:
        is_first = np.zeros((rows, length), bool)
        is_first.flat[np.cumsum([0, *packing.document_lengths[:-1]])] = True
        if not is_first[:, 0].all():
            raise ConfigError("a document of cu_seqlens_q runs on into the next sequence; end one with each sequence")
        has_any = is_first[:, 1:].any()
        with torch.inference_mode(False):  # it outlives the call, and a later one may keep it for backward
            packing.derived[key] = device.to_device(torch.from_numpy(is_first.T.copy()), place) if has_any else None
    return packing.derived[key]


def restarts_of_mask(mask: Tensor, length: int, rows: int) -> Tensor:
    """A token restarts if the one before is hidden from it. The `length` tokens are the last of the mask's keys.

    That covers padding at either end and documents in a square mask. Checking for any other mask costs a host sync.
    """
    hidden, keys = mask[:, 0], mask.shape[-1]
    columns = torch.arange(keys, dtype=torch.int32, device=mask.device)
    own = columns[keys - length :]
    if hidden.shape[1] == 1:
        restarts = torch.cat([torch.ones_like(hidden[:, 0, :1]), hidden[:, 0, :-1]], 1)
        is_wrong = (restarts & ~hidden[:, 0]).sum(1) > 1
        restarts = restarts[:, keys - length :]
    else:
        starts = own + 1 - (~hidden).sum(-1, dtype=torch.int32)
        restarts, is_real = starts >= own, ~hidden.diagonal(keys - length, 1, 2)
        is_wrong = (hidden != ((columns < starts[..., None]) | (columns > own[:, None]))).any(-1)
        is_wrong[:, 1:] |= ~restarts[:, 1:] & (starts[:, 1:] != starts[:, :-1])
        is_wrong &= is_real
    if is_wrong.any():
        raise ConfigError(
            "DeltaNet reads all earlier tokens of a document and nothing else, so it cannot follow this "
            "attention_mask; hide only other documents and padding, and pad prompts on the left"
        )
    return restarts.t().expand(length, rows)
