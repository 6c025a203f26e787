"""The distributed optimizer's all-gather of updated weights, blocking or overlapped with the next forward pass."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.nn import Module

from megatron_npu.core.distributed.flat_buffer import Bucket
from megatron_npu.core.runtime.collectives import Pending
from megatron_npu.core.transformer.transformer_layer import TransformerLayer


class ParamGather:
    """Weights are often used without calling their module, so a wait covers a whole unit, never one module alone.

    Each TransformerLayer is a unit, and all that lies outside the layers is another, which is gathered first.
    """

    def __init__(self, model: Module, buckets: Sequence[Bucket], overlaps: bool) -> None:
        bucket_of = {param: bucket for bucket in buckets if bucket.is_sharded for param in bucket.starts}
        self._pending: dict[Bucket, Pending] = {}
        self._order: dict[Bucket, None] = {}
        layers = [list(module.modules()) for module in model.modules() if isinstance(module, TransformerLayer)]
        for unit in (list(_outside_layers(model)), *layers):
            params = (param for module in unit for param in module.parameters(recurse=False))
            needed = dict.fromkeys(bucket_of[param] for param in params if param in bucket_of)
            self._order.update(needed)
            if overlaps and needed:
                for module in unit:
                    module.register_forward_pre_hook(self._waiting_for(needed), prepend=True)
        if overlaps:  # for layers that were skipped, since a loss function may read any weight
            model.register_forward_hook(self._waiting_for(self._order), prepend=True)

    def _waiting_for(self, buckets: Iterable[Bucket]) -> Callable[..., None]:
        def hook(*_: Any) -> None:
            if self._pending:
                self._wait(buckets)

        return hook

    def _wait(self, buckets: Iterable[Bucket]) -> None:
        for bucket in buckets:
            if (pending := self._pending.pop(bucket, None)) is not None:
                pending.wait()

    def start(self) -> None:
        self.finish()
        self._pending = {bucket: bucket.start_gather() for bucket in self._order}

    def finish(self) -> None:
        self._wait(self._order)


def _outside_layers(module: Module) -> Iterator[Module]:
    if not isinstance(module, TransformerLayer):
        yield module
        for child in module.children():
            yield from _outside_layers(child)
