"""Rewrites sums and stacks of low-rank products as one product, without changing their value."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.errors import ConfigError, named


def summed(terms: Sequence[LowRank]) -> LowRank:
    """The sum of terms of one shape. Terms with an equal A, or an equal B, do not add to the rank."""
    scale, pairs = terms[0].scale, list[list[torch.Tensor]]()
    for term in terms:
        a, b = term.a.float(), term.b.float() * (term.scale / scale)
        if same_a := next((pair for pair in pairs if torch.equal(pair[0], a)), None):
            same_a[1] = same_a[1] + b
        elif same_b := next((pair for pair in pairs if torch.equal(pair[1], b)), None):
            same_b[0] = same_b[0] + a
        else:
            pairs.append([a, b])
    return LowRank(torch.cat([a for a, _ in pairs]), torch.cat([b for _, b in pairs], 1), scale)


def stacked(experts: Sequence[Sequence[LowRank]]) -> LowRank:
    """Sums each expert's terms, which may be none, and stacks the sums. Lower ranks are padded with zeros."""
    sums = {index: summed(terms) for index, terms in enumerate(experts) if terms}
    widest = max(sums.values(), key=lambda each: each.rank)
    a, b = torch.zeros(len(experts), *widest.a.shape), torch.zeros(len(experts), *widest.b.shape)
    for index, each in sums.items():
        a[index, : each.rank], b[index, :, : each.rank] = each.a, each.b * (each.scale / widest.scale)
    return LowRank(a, b, widest.scale)


def widened(module: str, stored: LowRank, like: LowRank) -> LowRank:
    """`stored` at the rank and the scale of `like`.

    Where a row of A is zero, its column of B is made zero too, so that the row may later take any values.
    """
    if (more := like.rank - stored.rank) < 0:
        raise ConfigError(
            f"the adapter of {module} needs rank {stored.rank}; set {named('--lora-r')} to that, or least_rank in a "
            "LoraConfig"
        )
    b = stored.b.float() * stored.a.any(-1).unsqueeze(-2) * (stored.scale / like.scale)
    return LowRank(F.pad(stored.a, (0, 0, 0, more)), F.pad(b, (0, more)), like.scale)


def with_one_a(parts: Sequence[LowRank]) -> list[LowRank]:
    """Gives the parts of a fused matrix one A. Different As are stacked, and each B then reads only its own rows."""
    if all(torch.equal(part.a, parts[0].a) for part in parts[1:]):
        return list(parts)
    a, ranks = torch.cat([part.a for part in parts], -2), [part.rank for part in parts]
    return [
        LowRank(a, F.pad(part.b, (sum(ranks[:index]), sum(ranks[index + 1 :]))), part.scale)
        for index, part in enumerate(parts)
    ]
