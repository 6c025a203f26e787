"""What a transformers model gets in place of a square attention mask: a description that core's attention takes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only


def document_lengths(starts: Tensor) -> list[int] | None:
    """`starts` [b, s] is True at each document's first token. None if every sequence is one document."""
    firsts = starts.flatten().nonzero().flatten().tolist()
    ends = [*firsts[1:], starts.numel()]
    return [end - first for first, end in zip(firsts, ends, strict=True)] if len(firsts) > len(starts) else None


class CausalMask:
    """`pattern` holds the attention op's keywords. The full mask is built only if the model reads or edits it."""

    def __init__(self, pattern: dict[str, Any], write_out: Callable[[], Tensor]) -> None:
        self.pattern, self._write_out = pattern, write_out

    @functools.cached_property
    def written_out(self) -> Tensor:
        return self._write_out()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.written_out, name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.written_out[index]

    def __invert__(self) -> Tensor:
        return ~self.written_out

    def __and__(self, other: Tensor) -> Tensor:
        return self.written_out & other

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, lambda mask: mask.written_out, (args, kwargs or {}))
        return function(*args, **kwargs)


def _square_mask(**request: Any) -> Any:
    from transformers import AttentionMaskInterface

    return AttentionMaskInterface()["sdpa"](**request)


def _pattern(request: dict[str, Any]) -> dict[str, Any] | None:
    """The attention op's keywords for a mask, or None under a KV cache or if the model adds its own mask rules.

    A document starts at each token that cannot see the token before it.
    """
    places, rows, length = request.get("cache_position"), request["batch_size"], request["kv_length"]
    queries, place = (request["q_length"], request["device"]) if places is None else (len(places), places.device)
    if request.get("use_vmap") or queries != length or request.get("kv_offset") or request.get("q_offset"):
        return None
    sees, row, later = request["mask_function"], torch.arange(rows, device=place), torch.arange(1, length, device=place)
    if sees(row[:, None], row[:1], later[None] - 1, later[None]).any():
        return None
    goes_on = sees(row[:, None], row[:1], later[None], later[None] - 1).expand(rows, -1)
    documents, padding = document_lengths(F.pad(~goes_on, (1, 0), value=True)), request.get("attention_mask")
    hidden = None if padding is None or padding.all() else ~padding.bool()[:, None, None]
    if hidden is not None and (documents or hidden.shape[-1] != length):
        return None
    return {"window": request.get("local_size"), "documents": documents, "mask": hidden}


def mask_for_eager(**request: Any) -> CausalMask | Tensor:
    write_out = functools.partial(_square_mask, **request | {"allow_is_causal_skip": False})
    return write_out() if (pattern := _pattern(request)) is None else CausalMask(pattern, write_out)


def mask_for_sdpa(**request: Any) -> CausalMask | Tensor | None:
    """Layers without a window keep transformers' mask, which is None where attention is plainly causal."""
    has_window = request.get("local_size") and request["local_size"] < request["kv_length"]
    return mask_for_eager(**request) if has_window else _square_mask(**request)
