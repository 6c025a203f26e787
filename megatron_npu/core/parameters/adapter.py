"""The two factors that LoRA adds to a weight, as the layers hold them and as checkpoints name them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

# In a checkpoint, the factors of `MODULE.weight` have these after MODULE.
A_SUFFIX, B_SUFFIX = ".lora.a", ".lora.b"


def is_factor(key: str) -> bool:
    return key.endswith((A_SUFFIX, B_SUFFIX))


class LowRank(NamedTuple):
    """Stands for scale * b @ a. For stacked experts, both factors have a further first axis."""

    a: Tensor  # [r, in]
    b: Tensor  # [out, r]
    scale: float

    @property
    def rank(self) -> int:
        return self.a.shape[-2]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that this is added to."""
        return *self.b.shape[:-1], self.a.shape[-1]

    def add_to_(self, weight: Tensor, region: tuple[slice, ...] = ()) -> Tensor:
        """Merge, in fp32, into a weight or into the part of one that lies at `region`."""
        *experts, rows, columns = region or (slice(None),) * weight.dim()
        a, b = self.a[(*experts, slice(None), columns)], self.b[(*experts, rows)]
        wide = torch.promote_types(weight.dtype, torch.float32)
        for matrix, own_a, own_b in zip(weight, a, b, strict=True) if experts else [(weight, a, b)]:
            left, right = own_b.to(weight.device, wide), own_a.to(weight.device, wide)
            matrix.copy_(torch.addmm(matrix.to(wide), left, right, alpha=self.scale))
        return weight


class Adapter(torch.nn.Module):
    """Parts of a fused matrix share one A. The first part's adapter holds it, and is passed as the others' `a`."""

    def __init__(self, a: "Parameter | Adapter", b: Parameter, scale: float) -> None:
        super().__init__()
        self.a: Parameter | None = None if isinstance(a, Adapter) else a
        self._holder: list[Adapter] = [a] if isinstance(a, Adapter) else []  # in a list, so that it is no submodule
        self.b, self.scale, self.is_on, self.is_asked_for = b, scale, True, False

    @property
    def factors(self) -> LowRank:
        return LowRank(self._holder[0].factors.a if self.a is None else self.a, self.b, self.scale)


def factors_in_use(adapter: Adapter | None) -> LowRank | None:
    """What a layer's forward pass applies. A program's subclass may keep something else under that name."""
    if not isinstance(adapter, Adapter):
        return None
    adapter.is_asked_for = True
    return adapter.factors if adapter.is_on else None
