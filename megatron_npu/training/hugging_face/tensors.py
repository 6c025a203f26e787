"""A family's rules, worked out for one model: every tensor's names and shapes, and where its rows go."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_npu.core.models.architecture import Architecture, LayerKind
from megatron_npu.core.models.mlps import MoE
from megatron_npu.errors import CheckpointError
from megatron_npu.training.hugging_face.families import rules
from megatron_npu.training.hugging_face.families.rules import Rule

Shape = tuple[int, ...]
_MOST_NAMED = 8


class Overlap(NamedTuple):
    name: str
    region: tuple[slice, ...]  # of their tensor
    view: Tensor  # of ours


@dataclasses.dataclass(frozen=True)
class Link:
    """One of our tensors, and those of theirs that it is made of."""

    parts: dict[str, Shape]
    groups: int
    experts: int | None

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        matrix = sum(shape[0] for shape in shapes), *shapes[0][1:]
        return matrix if self.experts is None else (self.experts, *matrix)

    @property
    def their_shapes(self) -> dict[str, Shape]:
        return {name.format(expert=e): shape for e in range(self.experts or 1) for name, shape in self.parts.items()}

    def overlaps(self, box: Tensor, offset: Sequence[int]) -> Iterator[Overlap]:
        """The pieces of the box at `offset` in our tensor. Those of one name come in the order of its rows."""
        if self.experts is None:
            box, offset = box.unsqueeze(0), (0, *offset)
        first_row, last_row = offset[1], offset[1] + box.shape[1]
        others = [slice(start, start + size) for start, size in zip(offset[2:], box.shape[2:], strict=True)]
        for index in range(len(box)):
            for name, ours, theirs, rows in self._runs():
                if (low := max(ours, first_row)) < (high := min(ours + rows, last_row)):
                    region = slice(theirs + low - ours, theirs + high - ours), *others
                    view = box[index, low - first_row : high - first_row]
                    yield Overlap(name.format(expert=offset[0] + index), region, view)

    def take_apart(self, whole: Tensor) -> Iterator[Tensor]:
        """Their tensors, in the order of `their_shapes`."""
        views: dict[str, list[Tensor]] = {name: [] for name in self.their_shapes}
        for name, _, view in self.overlaps(whole, (0,) * whole.ndim):
            views[name].append(view)
        return (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in views.values())

    def _runs(self) -> Iterator[tuple[str, int, int, int]]:
        """A name, the first row in our tensor and in theirs, and the number of rows."""
        ours = 0
        for group in range(self.groups):
            for name, shape in self.parts.items():
                rows = shape[0] // self.groups
                yield name, ours, group * rows, rows
                ours += rows


def links_of(
    architecture: Architecture, moe_mlp: tuple[Rule, ...], slots: Sequence[int], mtp_layers: int = 0
) -> dict[str, Link]:
    """By our key. `slots` has our number of each of their layers."""

    def layer_scopes(ours: str, theirs: str, layer: LayerKind) -> Iterator[tuple[str, str, tuple[Rule, ...], Any]]:
        yield ours, theirs, rules.EVERY_LAYER, architecture
        for block in (layer.mixer, layer.mlp):
            yield ours, theirs, (moe_mlp if isinstance(block, MoE) else ()) + rules.RULES_OF_KIND[type(block)], block

    # Our prefix, theirs, the rules under those, and what has their sizes.
    scopes: list[tuple[str, str, tuple[Rule, ...], Any]] = [("", "", rules.OUTSIDE_LAYERS, architecture)]
    for number, (slot, layer) in enumerate(zip(slots, architecture.layers, strict=True)):
        scopes += layer_scopes(f"decoder.layers.{slot}.", f"model.layers.{number}.", layer)
    for depth in range(mtp_layers):
        ours, theirs = f"mtp.layers.{depth}.", f"model.layers.{len(slots) + depth}."
        scopes.append((ours, theirs, rules.AROUND_MTP_LAYER, architecture))
        scopes += layer_scopes(f"{ours}transformer_layer.", theirs, architecture.mtp_layer)
    return {
        ours + rule.ours: _link(rule, theirs, sizes)
        for ours, theirs, own_rules, sizes in scopes
        for rule in own_rules
        if (not rule.when or getattr(sizes, rule.when)) and not (rule.unless and getattr(sizes, rule.unless))
    }


def mtp_copies(architecture: Architecture, mtp_layers: int) -> dict[str, str]:
    """The tensors that their MTP layers repeat, each with the name of its original."""
    return {
        f"model.layers.{len(architecture.layers) + depth}.{copy}": (
            original if architecture.untie_embeddings_and_output_weights else rules.EMBEDDING
        )
        for depth in range(mtp_layers)
        for copy, original in rules.MTP_COPIES.items()
    }


def _link(rule: Rule, prefix: str, sizes: Any) -> Link:
    parts = {
        prefix + name: tuple(getattr(sizes, axis) for axis in (rows, *rule.other_axes))
        for name, rows in rule.theirs.items()
    }
    experts = sizes.num_moe_experts if any("{expert}" in name for name in parts) else None
    return Link(parts, getattr(sizes, rule.groups) if rule.groups else 1, experts)


def check_shapes(found: Mapping[str, Shape], expected: Mapping[str, Shape], failure: str, fix: str) -> None:
    """Name the tensors that are missing, surplus or misshapen."""
    flaws = {
        "missing": [name for name in expected if name not in found],
        "without a counterpart": [name for name in found if name not in expected],
        "of the wrong shape": [
            f"{name} ({list(shape)}, not {list(expected[name])})"
            for name, shape in found.items()
            if expected.get(name, shape) != shape
        ],
    }
    sentences = [
        f"Tensors {flaw}: {', '.join(names[:_MOST_NAMED])}"
        + (f" and {len(names) - _MOST_NAMED} more." if len(names) > _MOST_NAMED else ".")
        for flaw, names in flaws.items()
        if names
    ]
    if sentences:
        raise CheckpointError(f"{failure}. {' '.join(sentences)} {fix}")
