"""Where the rows of their tensors go in ours, against plain reshapes."""

import itertools
import random
from types import SimpleNamespace

import torch

from megatron_npu.training.hugging_face.families.rules import Fused, Rule
from megatron_npu.training.hugging_face.tensors import _link, _Sizes


def _sections(rows, fused):
    widths = [width // fused.groups for width in fused.sections]
    return [each.flatten(1, 2) for each in rows.unflatten(1, (fused.groups, -1)).split(widths, 2)]


def test_any_box_is_read_and_the_whole_is_taken_apart():
    draw, sizes = random.Random(0), _Sizes(SimpleNamespace(other_options={}, num_moe_experts=3))
    for _, is_stacked, is_transposed in itertools.product(range(25), (False, True), (False, True)):
        theirs = {}
        for name in ["a", "b"][: draw.randint(1, 2)]:
            widths = tuple(draw.choices((6, 12), k=draw.randint(1, 3)))
            theirs[name if is_stacked else name + "{expert}"] = Fused(widths, draw.choice((1, 2, 3, 6)))
        count, groups = sum(len(each.sections) for each in theirs.values()), draw.choice((1, 2, 3, 6))
        order = tuple(draw.sample(range(count), count))
        rule = Rule("", theirs, (5,), groups, order=order, is_stacked=is_stacked, is_transposed=is_transposed)
        stacks = {name: torch.randn(3, sum(each.sections), 5) for name, each in theirs.items()}
        sections = [section for name, each in theirs.items() for section in _sections(stacks[name], each)]
        whole = torch.cat([sections[index].unflatten(1, (groups, -1)) for index in order], 2).flatten(1, 2)
        files = {name: each.mT if is_transposed else each for name, each in stacks.items()}
        if not is_stacked:
            files = {name.format(expert=e): each[e] for e in range(3) for name, each in files.items()}

        link = _link(rule, list(theirs), sizes)
        assert link.shape == whole.shape and link.their_shapes == {name: each.shape for name, each in files.items()}
        assert all(torch.equal(a, b) for a, b in zip(link.take_apart(whole), files.values(), strict=True))
        region = tuple(slice(*sorted(draw.sample(range(size + 1), 2))) for size in whole.shape)
        box = torch.full_like(whole[region], torch.nan)
        for name, theirs_region, view in link.overlaps(box, [each.start for each in region]):
            view.copy_(files[name][theirs_region])
        assert torch.equal(box, whole[region])
