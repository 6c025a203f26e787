"""Converts between our adapters, which have one A for a fused matrix, and peft's, which have one for each part."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from megatron_npu.core.lora.factors import stacked, summed
from megatron_npu.core.lora.loading import Adapters
from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.errors import CheckpointError
from megatron_npu.training.hugging_face.families.family import Family
from megatron_npu.training.hugging_face.lora.peft_folder import PeftFolder
from megatron_npu.training.hugging_face.tensors import Link, links_of


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def linear_modules(key: str, link: Link) -> list[str]:
    is_matrix = all(len(shape) == 2 for shape in link.parts.values()) and not key.startswith("embedding.")
    return list(map(_module, link.their_shapes)) if is_matrix else []


def _matrices(link: Link) -> Iterator[Link]:
    """The link of each expert's matrix, or the link itself. peft's factors never are transposed."""
    for expert in range(link.experts or 1):
        parts = {name.format(expert=expert): shape for name, shape in link.parts.items()}
        yield Link(parts, link.runs)


def taken_apart(factors: LowRank, link: Link) -> Iterator[tuple[str, LowRank]]:
    """Splits our adapter into peft's. Each Hugging Face module gets a copy of A, and its own rows of B."""
    if link.is_stacked:
        stacks = dataclasses.replace(link, is_transposed=False).take_apart(factors.b)
        yield from ((name, factors._replace(b=rows)) for name, rows in zip(link.parts, stacks, strict=True))
        return
    for expert, matrix in enumerate(_matrices(link)):
        a, b = (factor[expert] if link.experts else factor for factor in factors[:2])
        for name, rows in zip(matrix.parts, matrix.take_apart(b), strict=True):
            yield _module(name), LowRank(a, rows, factors.scale)


def _terms(peft: PeftFolder, present: set[str], matrix: Link) -> list[LowRank]:
    """The adapters of a matrix's parts, each with zeros in the rows of the other parts."""
    terms = []
    for name, shape in matrix.their_shapes.items():
        if _module(name) not in present:
            continue
        if (part := peft.read(_module(name))).shape != shape:
            raise CheckpointError(
                f"the adapter of {_module(name)} in {peft.folder} is for a weight of shape {list(part.shape)}, and "
                f"the model's is {list(shape)}; load the model that it was trained on"
            )
        b = part.b.new_zeros(*matrix.shape[:-1], part.rank)
        for overlap in matrix.overlaps(b, (0,) * b.ndim):
            if overlap.name == name:
                overlap.view.copy_(part.b[overlap.region])
        terms.append(part._replace(b=b))
    return terms


def _put_together(peft: PeftFolder, present: set[str], link: Link) -> LowRank:
    if link.is_stacked:
        (stack,) = _terms(peft, present, dataclasses.replace(link, is_transposed=False))
        return stack
    if link.experts:
        return stacked([_terms(peft, present, matrix) for matrix in _matrices(link)])
    return summed(_terms(peft, present, link))


def adapters_of_peft(peft: PeftFolder, architecture: Architecture, families: Sequence[Family]) -> Adapters:
    """The folder's adapters under our names, by the first of `families` that has a name for each of its modules."""
    present = unplaced = set(peft.modules)
    for family in families:
        found, left = {}, set(present)
        for spelling in family.spellings():
            links = links_of(architecture, spelling, architecture.slots, architecture.mtp_num_layers) if left else {}
            for key, link in links.items():
                if _module(key) not in found and (own := left.intersection(linear_modules(key, link))):
                    found[_module(key)] = functools.partial(_put_together, peft, present, link)
                    left -= own
        if not left:
            return found
        unplaced = min(unplaced, left, key=len)
    raise CheckpointError(
        f"{peft.folder} has an adapter for {min(unplaced)}, which is no linear layer of this model; load the "
        "model that it was trained on"
    )
