"""Between our adapters, which have one A for a fused matrix, and peft's, which have one for each of its parts."""

import dataclasses
import functools
from collections.abc import Iterator

from megatron_npu.core.lora.factors import stacked, summed
from megatron_npu.core.lora.loading import Adapters
from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.errors import CheckpointError
from megatron_npu.training.hugging_face.families import FAMILIES
from megatron_npu.training.hugging_face.families.rules import EMBEDDING, STACKED_MOE_MLP
from megatron_npu.training.hugging_face.lora.peft_folder import PeftFolder
from megatron_npu.training.hugging_face.tensors import Link, links_of


def _module(name: str) -> str:
    return name.removesuffix(".weight")


def linear_modules(link: Link) -> list[str]:
    return [_module(name) for name, shape in link.their_shapes.items() if len(shape) > 1 and name != EMBEDDING]


def _matrices(link: Link) -> Iterator[Link]:
    """The link of each expert's matrix, or the link itself."""
    for expert in range(link.experts or 1):
        parts = {name.format(expert=expert): shape for name, shape in link.parts.items()}
        yield dataclasses.replace(link, parts=parts, experts=None)


def taken_apart(factors: LowRank, link: Link) -> Iterator[tuple[str, LowRank]]:
    """Each of their modules gets a copy of A, and its rows of B."""
    for expert, matrix in enumerate(_matrices(link)):
        a, b = (factor[expert] if link.experts else factor for factor in factors[:2])
        for name, rows in zip(matrix.parts, matrix.take_apart(b), strict=True):
            yield _module(name), LowRank(a, rows, factors.scale)


def _terms(peft: PeftFolder, present: set[str], matrix: Link) -> list[LowRank]:
    """The adapters of a matrix's parts, each with zeros in the rows of the other parts."""
    terms = []
    for name in (name for name in matrix.parts if _module(name) in present):
        if (part := peft.read(_module(name))).shape != matrix.parts[name]:
            raise CheckpointError(
                f"the adapter of {_module(name)} in {peft.folder} is for a weight of shape {list(part.shape)}, and "
                f"the model's is {list(matrix.parts[name])}; load the model that it was trained on"
            )
        b = part.b.new_zeros(matrix.shape[0], part.rank)
        for overlap in matrix.overlaps(b, (0, 0)):
            if overlap.name == name:
                overlap.view.copy_(part.b[overlap.region])
        terms.append(part._replace(b=b))
    return terms


def _put_together(peft: PeftFolder, present: set[str], link: Link) -> LowRank:
    if link.experts:
        return stacked([_terms(peft, present, matrix) for matrix in _matrices(link)])
    return peft.read(*link.parts) if len(link.shape) == 3 else summed(_terms(peft, present, link))


def adapters_of_peft(peft: PeftFolder, architecture: Architecture) -> Adapters:
    """Its experts may be named as any family names them."""
    found, present = {}, set(peft.modules)
    unplaced = set(present)
    for moe_mlp in [STACKED_MOE_MLP, *(family.moe_mlp for family in FAMILIES if family.moe_mlp)]:
        links = links_of(architecture, moe_mlp, architecture.slots, architecture.mtp_num_layers) if unplaced else {}
        for key, link in links.items():
            if _module(key) not in found and (own := unplaced.intersection(linear_modules(link))):
                found[_module(key)] = functools.partial(_put_together, peft, present, link)
                unplaced -= own
    if unplaced:
        raise CheckpointError(
            f"{peft.folder} has an adapter for {min(unplaced)}, which is no linear layer of this model; load the "
            "model that it was trained on"
        )
    return found
