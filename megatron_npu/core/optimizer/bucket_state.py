"""The optimizer's state for this rank's part of a bucket: on the device, on the host, or with compressed masters."""

import itertools
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core.distributed.flat_buffer import Bucket, round_up, staggered_zeros

MASTER = "fp32_param"
_PIECE = 2**24  # elements; bounds the temporaries of a conversion


class BucketState:
    """Flat tensors by name, on the weights' device. Weights that are fp32 are their own master.

    The tensors cover this rank's part of `params`, which are adjacent in the bucket and have one update rule.
    The tensors named in `narrow` are stored in bf16, but updates and checkpoints see all tensors in fp32.
    """

    def __init__(
        self, bucket: Bucket, params: Sequence[Parameter], names: Sequence[str], narrow: Container[str] = ()
    ) -> None:
        self.bucket, self.params = bucket, params
        is_last = params[-1] is next(reversed(bucket.starts))  # then the bucket's padding is included
        last = bucket.owned_span(params[-1], len(bucket.grads) if is_last else round_up(params[-1].numel()))
        self._part = slice(bucket.owned_span(params[0]).start, last.stop)
        self.weights, self.grads = bucket.weights[bucket.owned][self._part], bucket.grads[bucket.owned][self._part]
        self.flats: dict[str, Tensor] = {}
        for name in names:
            self.flats[name] = self._new_flat(torch.bfloat16 if name in narrow else torch.float32)
        self._allocate_master()

    def _new_flat(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return staggered_zeros(self.weights, dtype, slot=2 + len(self.flats))

    def _allocate_master(self) -> None:
        self.flats[MASTER] = self.weights if self.weights.dtype == torch.float32 else self._new_flat()

    def span_of(self, param: Parameter, length: int | None = None) -> slice:
        """Where one of the `params` lies in the flat tensors. It may be empty."""
        span = self.bucket.owned_span(param, length)
        return slice(span.start - self._part.start, span.stop - self._part.start)

    def runs(self, label: Callable[[Parameter], Any]) -> Iterator[tuple[Any, slice]]:
        """The longest stretches of adjacent parameters with the same label, with the gaps after them."""
        for value, run in itertools.groupby(self.params, label):
            spans = [self.span_of(param, round_up(param.numel())) for param in run]
            if spans[0].start < spans[-1].stop:
                yield value, slice(spans[0].start, spans[-1].stop)

    def fetch(self, span: slice, names: Collection[str]) -> dict[str, Tensor]:
        """The tensors for an update to change in place; `store` then takes them back."""
        return {name: flat[span].float() for name, flat in self.flats.items() if name in names}

    def store(self, span: slice, tensors: dict[str, Tensor]) -> None:
        for name, flat in self.flats.items():
            if name in tensors and flat.dtype != torch.float32:
                flat[span].copy_(tensors[name])

    def narrow_weights(self, span: slice) -> Tensor | None:
        """The 16-bit weights that the update must write the new masters to, or None if it need not write any."""
        return None if self.flats[MASTER] is self.weights else self.weights[span]

    def tensors(self, span: slice) -> dict[str, Tensor]:
        """The state in fp32, for a checkpoint. A tensor may be a view or a copy, on the device or on the host."""
        views = {name: flat[span] for name, flat in self.flats.items()}
        return {name: view if view.dtype == torch.float32 else _on_host(view).float() for name, view in views.items()}

    def set_master(self, span: slice, values: Tensor) -> None:
        self.weights[span].copy_(self.flats[MASTER][span].copy_(values))

    def reload_master(self) -> None:
        self.flats[MASTER].copy_(self.weights)

    def held(self) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors on the device and those on the host, beyond the model's own weights."""
        return [flat for flat in self.flats.values() if flat is not self.weights], []


class SwappedState(BucketState):
    """Keeps its tensors on the host, and copies to the device only the span that is being updated."""

    def _new_flat(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.weights.is_meta:
            return super()._new_flat(dtype)
        return torch.zeros(len(self.weights), dtype=dtype, device="cpu", pin_memory=not self.weights.is_cpu)

    def fetch(self, span: slice, names: Collection[str]) -> dict[str, Tensor]:
        return {
            name: flat[span].to(self.weights.device, non_blocking=True, copy=flat is not self.weights).float()
            for name, flat in self.flats.items()
            if name in names
        }

    def store(self, span: slice, tensors: dict[str, Tensor]) -> None:
        for name, flat in self.flats.items():
            if name in tensors and flat is not self.weights:
                flat[span].copy_(tensors[name].to(flat.dtype), non_blocking=True)

    def held(self) -> tuple[list[Tensor], list[Tensor]]:
        return [], super().held()[0]


class ResidualState(BucketState):
    """Keeps no master, only the distance from each bf16 weight to it, in units of fp32's last place.

    Rounding to even leaves a distance from -2^15 to 2^15, one value more than an int16 holds. That one wraps around,
    and a bit per element says so. So weights and masters are exactly those that BucketState would have.
    """

    def _allocate_master(self) -> None:
        self.residuals = torch.zeros_like(self.weights, dtype=torch.int16)
        self.wrapped = self.weights.new_zeros(len(self.weights) // 8, dtype=torch.uint8)
        self._bits = self.wrapped.new_tensor([1 << bit for bit in range(8)])

    def _join(self, span: slice) -> Tensor:
        is_wrapped = (self.wrapped[span.start // 8 : span.stop // 8, None] & self._bits).view(-1) != 0
        master = self.weights[span].float()
        master.view(torch.int32).add_(self.residuals[span].int().masked_fill_(is_wrapped, 2**15))
        return master

    def _store_weights(self, span: slice, master: Tensor) -> None:
        distances = master.view(torch.int32) - self.weights[span].copy_(master).float().view(torch.int32)
        is_wrapped = (distances == 2**15).view(-1, 8)
        self.wrapped[span.start // 8 : span.stop // 8] = (is_wrapped * self._bits).sum(1, dtype=torch.uint8)
        self.residuals[span].copy_(distances)

    def fetch(self, span: slice, names: Collection[str]) -> dict[str, Tensor]:
        return super().fetch(span, names) | ({MASTER: self._join(span)} if MASTER in names else {})

    def store(self, span: slice, tensors: dict[str, Tensor]) -> None:
        if MASTER in tensors:
            self._store_weights(span, tensors[MASTER])
        super().store(span, tensors)

    def narrow_weights(self, span: slice) -> None:
        return None

    def tensors(self, span: slice) -> dict[str, Tensor]:
        master = torch.cat([_on_host(self._join(piece)) for piece in _aligned_pieces(span)])
        return {**super().tensors(span), MASTER: master[: span.stop - span.start]}

    def set_master(self, span: slice, values: Tensor) -> None:
        for piece, part in zip(_aligned_pieces(span), values.split(_PIECE), strict=True):
            master = self._join(piece)
            master[: len(part)].copy_(part)
            self._store_weights(piece, master)

    def reload_master(self) -> None:
        self.residuals.zero_()
        self.wrapped.zero_()

    def held(self) -> tuple[list[Tensor], list[Tensor]]:
        return [*super().held()[0], self.residuals, self.wrapped], []


def _on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else tensor.cpu()


def cut(span: slice, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, span.stop)) for start in range(span.start, span.stop, size))


def _aligned_pieces(span: slice) -> Iterator[slice]:
    return cut(slice(span.start, round_up(span.stop)), _PIECE)
