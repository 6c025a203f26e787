"""A family's rules, worked out for one model: every tensor's names and shapes, and where its rows go."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor

from megatron_npu.core.models.architecture import Architecture, LayerKind
from megatron_npu.core.models.mlps import MoE
from megatron_npu.errors import CheckpointError
from megatron_npu.training.hugging_face.families.family import Family
from megatron_npu.training.hugging_face.families.rules import EMBEDDING, RULES_OF_KIND, Fused, Part, Rule, Size

Shape = tuple[int, ...]
_MOST_NAMED = 8


class Overlap(NamedTuple):
    name: str
    region: tuple[slice, ...]  # of their tensor; a slice may have a step
    view: Tensor  # of ours, with the axes of theirs


class Run(NamedTuple):
    """Rows that follow each other in our tensor, and are `step` apart in one of theirs."""

    part: int
    first: int
    rows: int
    step: int = 1


@dataclasses.dataclass(frozen=True)
class Link:
    """One of our tensors, and those of theirs that it is made of."""

    parts: dict[str, Shape]  # for one expert, and with our order of axes
    runs: tuple[Run, ...]  # in the order of our rows
    experts: int | None = None
    is_stacked: bool = False
    is_transposed: bool = False

    @classmethod
    def whole(cls, name: str, shape: Shape) -> "Link":
        return cls({name: shape}, (Run(0, 0, shape[0]),))

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        matrix = sum(shape[0] for shape in shapes), *shapes[0][1:]
        return matrix if self.experts is None else (self.experts, *matrix)

    @property
    def their_shapes(self) -> dict[str, Shape]:
        if self.is_stacked:
            return {name: self._as_theirs((self.experts, *shape)) for name, shape in self.parts.items()}
        experts = range(self.experts or 1)
        return {name.format(expert=e): self._as_theirs(shape) for e in experts for name, shape in self.parts.items()}

    @property
    def is_plain(self) -> bool:
        """Whether ours is one tensor of theirs, as it stands."""
        return len(self.runs) == len(self.their_shapes) == 1 and not self.is_transposed

    def by_expert(self) -> Iterator[tuple[range | None, "Link"]]:
        """The smallest ranges of experts that make up whole tensors of theirs, each with its link."""
        if self.experts is None or self.is_stacked:
            yield None if self.experts is None else range(self.experts), self
            return
        for expert in range(self.experts):
            parts = {name.format(expert=expert): shape for name, shape in self.parts.items()}
            yield range(expert, expert + 1), dataclasses.replace(self, parts=parts, experts=1)

    def overlaps(self, box: Tensor, offset: Sequence[int]) -> Iterator[Overlap]:
        """The pieces of the box at `offset` in our tensor."""
        if self.experts is None:
            box, offset = box.unsqueeze(0), (0, *offset)
        experts, own_rows, *others = (slice(start, start + n) for start, n in zip(offset, box.shape, strict=True))
        names, ours = list(self.parts), 0
        for part, first, count, step in self.runs:
            if (low := max(ours, own_rows.start)) < (high := min(ours + count, own_rows.stop)):
                rows = slice(first + (low - ours) * step, first + (high - 1 - ours) * step + 1, step)
                views = box[:, low - own_rows.start : high - own_rows.start]
                views = views.mT if self.is_transposed else views
                if self.is_stacked:
                    yield Overlap(names[part], self._as_theirs((experts, rows, *others)), views)
                else:
                    for expert, view in enumerate(views, experts.start):
                        yield Overlap(names[part].format(expert=expert), self._as_theirs((rows, *others)), view)
            ours += count

    def take_apart(self, whole: Tensor) -> Iterator[Tensor]:
        """Their tensors, in the order of `their_shapes`. The other axes of `whole` may have any sizes."""
        pieces: dict[str, list[Overlap]] = {name: [] for name in self.their_shapes}
        for overlap in self.overlaps(whole, (0,) * whole.ndim):
            pieces[overlap.name].append(overlap)
        for overlaps in pieces.values():
            if len(overlaps) == 1:
                yield overlaps[0].view
                continue
            axes = zip(*(overlap.region for overlap in overlaps), strict=True)
            theirs = whole.new_empty([max(each.stop for each in axis) for axis in axes])
            for _, region, view in overlaps:
                theirs[region] = view
            yield theirs

    def _as_theirs(self, axes: tuple[Any, ...]) -> tuple[Any, ...]:
        return (*axes[:-2], axes[-1], axes[-2]) if self.is_transposed else axes


class _Sizes:
    """The attributes of several objects, of which the first that has one wins."""

    def __init__(self, architecture: Architecture, *kinds: Any) -> None:
        self._owners = *kinds, architecture, SimpleNamespace(**architecture.other_options)

    def __getattr__(self, name: str) -> Any:
        return getattr(next((owner for owner in self._owners if hasattr(owner, name)), self._owners[0]), name)

    def __call__(self, size: Size) -> Any:
        return getattr(self, size) if isinstance(size, str) else size(self) if callable(size) else size


def renamed(name: str, renames: Mapping[str, str]) -> str:
    """Each of `renames` in turn replaces the first place where it stands between dots."""
    for old, new in renames.items():
        name = f".{name}.".replace(f".{old}.", f".{new}.", 1)[1:-1]
    return name


def _rules_of(family: Family, kind: Any) -> list[Rule]:
    classes = type(kind).__mro__[::-1]
    usual, own = ([rule for each in classes for rule in table.get(each, ())] for table in (RULES_OF_KIND, family.rules))
    return [*(family.moe_mlp if isinstance(kind, MoE) else ()), *usual, *own]


def links_of(architecture: Architecture, family: Family, slots: Sequence[int], mtp_layers: int = 0) -> dict[str, Link]:
    """By our key. `slots` has our number of each of their layers."""
    links: dict[str, Link] = {}

    def add(ours: str, theirs: str, rules: Iterable[Rule], part: Part, *around: Any) -> None:
        size = _Sizes(architecture, part.kind, *around)
        for rule in rules:
            if (rule.when is None or size(rule.when)) and not (rule.unless and size(rule.unless)):
                key = ours + renamed(rule.ours, part.ours)
                names = [renamed(theirs + renamed(name, part.theirs), family.renames) for name in rule.theirs]
                if names:
                    links[key] = _link(rule, names, size)
                else:
                    links.pop(key, None)

    def add_layer(ours: str, theirs: str, layer: LayerKind, family: Family = family) -> None:
        for part in family.parts(layer):
            add(ours, theirs, _rules_of(family, part.kind), part, layer)

    add("", "", _rules_of(family, architecture), Part(architecture))
    for number, (slot, layer) in enumerate(zip(slots, architecture.layers, strict=True)):
        add_layer(f"decoder.layers.{slot}.", f"model.layers.{number}.", layer)
    if mtp := family.mtp:
        in_mtp = dataclasses.replace(family, moe_mlp=mtp.moe_mlp or family.moe_mlp)
        for depth in range(mtp_layers):
            ours, place = f"mtp.layers.{depth}.", _mtp_place(architecture, depth)
            add(ours, mtp.prefix.format(**place), mtp.rules, Part(architecture))
            add_layer(f"{ours}transformer_layer.", mtp.layer_prefix.format(**place), architecture.mtp_layer, in_mtp)
    return links


def _mtp_place(architecture: Architecture, depth: int) -> dict[str, int]:
    return {"depth": depth, "number": len(architecture.layers) + depth}


def mtp_layers_in(architecture: Architecture, family: Family, names: Collection[str]) -> int:
    """Counted from the tensors, since transformers declares an MTP layer in the config and saves none."""
    depth = 0
    while (mtp := family.mtp) and depth != mtp.most:
        place = _mtp_place(architecture, depth)
        around = [mtp.prefix.format(**place) + name for rule in mtp.rules for name in rule.theirs]
        inside = renamed(mtp.layer_prefix.format(**place), family.renames)
        if not any(renamed(name, family.renames) in names for name in around):
            break
        if not any(name.startswith(inside) for name in names):
            break
        depth += 1
    return depth


def mtp_copies(architecture: Architecture, family: Family, mtp_layers: int) -> dict[str, str]:
    """The tensors that their MTP layers repeat, each with the name of its original."""
    if (mtp := family.mtp) is None:
        return {}
    return {
        renamed(mtp.prefix.format(**_mtp_place(architecture, depth)) + copy, family.renames): renamed(
            original if architecture.untie_embeddings_and_output_weights else EMBEDDING, family.renames
        )
        for depth in range(mtp_layers)
        for copy, original in mtp.copies.items()
    }


def spelling_of(architecture: Architecture, family: Family, names: Collection[str]) -> Family:
    """The family, under the names that fit these best."""

    def missing(spelling: Family) -> int:
        links = links_of(
            architecture, spelling, architecture.slots, mtp_layers_in(architecture, spelling, names)
        ).values()
        return sum(any(name.format(expert=0) not in names for name in link.parts) for link in links)

    return min(family.spellings(), key=missing)


def _link(rule: Rule, names: Sequence[str], size: _Sizes) -> Link:
    fused = [rows if isinstance(rows, Fused) else Fused((rows,)) for rows in rule.theirs.values()]
    layouts = tuple((tuple(map(size, each.sections)), size(each.groups)) for each in fused)
    others = tuple(map(size, rule.other_axes))
    parts = {name: (sum(widths), *others) for name, (widths, _) in zip(names, layouts, strict=True)}
    experts = size("num_moe_experts") if rule.is_stacked or any("{expert}" in name for name in names) else None
    runs = _runs(layouts, size(rule.groups or 1), rule.order)
    return Link(parts, runs, experts, rule.is_stacked, rule.is_transposed and bool(others))


@functools.lru_cache
def _runs(layouts: tuple[tuple[Shape, int], ...], groups: int, order: Shape | None) -> tuple[Run, ...]:
    """`layouts` has, for each of their tensors, the widths of its sections and its number of groups."""
    sections = [(part, index) for part, (widths, _) in enumerate(layouts) for index in range(len(widths))]
    runs = []
    for group in range(groups):
        for part, index in [sections[number] for number in order] if order else sections:
            widths, their_groups = layouts[part]
            start, length, period = (n // their_groups for n in (sum(widths[:index]), widths[index], sum(widths)))
            row, end = (n * widths[index] // groups for n in (group, group + 1))
            while row < end:
                first = row // length * period + start + row % length
                count = end - row if length == 1 else min(end - row, length - row % length)
                runs.append(Run(part, first, count, period if length == 1 else 1))
                row += count
    return tuple(runs)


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
