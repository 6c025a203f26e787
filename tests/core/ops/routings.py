"""Drawn routings, and any kernel's way to the experts and back against loops over the slots."""

import dataclasses

import torch
from hypothesis import strategies as st

from megatron_npu.core.ops.permute import Routing, permute, unpermute, with_gradient_to
from tests.models import assert_close


@dataclasses.dataclass
class Problem:
    tokens: int
    experts: int
    topk: int
    width: int = 3
    dropping: str | None = None  # or "dropped", or "padded"
    seed: int = 0

    def slots_of_rows(self, experts, capacity):
        """Each row's (token, slot), or None for padding."""
        rows = []
        for expert in range(self.experts):
            own = [tuple(slot) for slot in (experts == expert).nonzero().tolist()]
            rows += own + [None] * (capacity - len(own)) * (self.dropping == "padded")
        return rows

    def check(self, permuter, dtype, tolerance):
        generator, has_gaps = torch.Generator().manual_seed(self.seed), self.dropping is not None
        experts = torch.rand(self.tokens, self.experts, generator=generator).argsort(1)[:, : self.topk].int()
        if has_gaps:
            experts = experts.masked_fill(torch.rand(experts.shape, generator=generator) < 0.3, self.experts)
        counts = permuter.count(experts, self.experts + has_gaps)[0, : self.experts]
        assert counts.dtype == torch.int32
        assert counts.tolist() == [int((experts == expert).sum()) for expert in range(self.experts)]
        if self.tokens % 2 == 0:
            each = permuter.count(experts, self.experts + 1, sequences=2).tolist()
            assert each == [
                experts[first::2].flatten().bincount(minlength=self.experts + 1).tolist() for first in (0, 1)
            ]

        capacity = int(counts.max()) + 1 if self.dropping == "padded" else None
        shapes = (self.tokens, 2 * self.width), (self.tokens, self.topk)
        wide, weights = (torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes)
        order, probs = permuter.sort(Routing(experts, weights, counts, has_gaps, capacity, capacity is not None))
        slots = self.slots_of_rows(experts, capacity or 0)
        slots += [None] * (order.rows - len(slots))
        rows, probs = permute(wide[:, ::2], permuter, order), with_gradient_to(weights, probs, order)
        assert rows.tolist() == [wide[slot[0], ::2].tolist() if slot else [0] * self.width for slot in slots]
        assert probs.tolist() == [weights[slot].item() if slot else 0 for slot in slots]

        # The factor differs from row to row, and gives the padding values that must not be collected.
        factor = torch.linspace(1, 2, order.rows).to(dtype)[:, None]
        output = unpermute(rows * probs[:, None] * factor + factor, permuter, order)
        mix = torch.zeros(self.tokens, self.topk)
        for row, slot in enumerate(slots):
            if slot:
                mix[slot] = factor[row, 0]
        expected = wide.float()[:, ::2] * (weights.float() * mix).sum(1, keepdim=True) + mix.sum(1, keepdim=True)
        grad = torch.randn(expected.shape, generator=generator).to(dtype)
        found, wanted = ([y, *torch.autograd.grad(y, (wide, weights), grad.to(y.dtype))] for y in (output, expected))
        for name, ours, theirs in zip(("output", "tokens' gradient", "weights' gradient"), found, wanted, strict=True):
            assert_close(
                ours.float(), theirs.float(), name, tolerance, theirs.abs().max().clamp(min=1) if theirs.numel() else 1
            )

        # Any other order of the rows, in parts, as the overlap asks for.
        new_row = torch.randperm(order.rows, generator=generator)
        moved, parts = order.with_rows_moved(new_row.int()), [slice(0, 1), slice(1, 1), slice(1, order.rows)]
        spread = torch.cat(list(permuter.spread_in_parts(wide.detach()[:, ::2], moved, parts)))
        assert torch.equal(spread[new_row], rows)


@st.composite
def _problems(draw):
    experts = draw(st.integers(1, 7))
    sizes = draw(st.integers(0, 9)), experts, draw(st.integers(1, min(experts, 3))), draw(st.integers(1, 5))
    return Problem(*sizes, draw(st.sampled_from([None, None, "dropped", "padded"])), draw(st.integers(0, 99)))


problems = _problems()
