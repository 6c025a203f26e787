"""Takes nested dicts and lists apart into their sharded and common leaves, and puts them together again."""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from megatron_npu.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase

ABSENT: Any = object()
_NOT_COMMON = (ShardedBase, LocalNonpersistentObject)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(child)
    else:
        yield tree


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_leaves(function, child) for name, child in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, child) for child in tree]
    return function(tree)


def common_part(tree: Any) -> Any:
    """The tree without its sharded and local leaves, or ABSENT if nothing else is in it. Lists keep their length."""
    if isinstance(tree, _NOT_COMMON):
        return ABSENT
    if not isinstance(tree, dict | list) or not tree:
        return tree
    if isinstance(tree, dict):
        return {name: part for name, child in tree.items() if (part := common_part(child)) is not ABSENT} or ABSENT
    parts = [common_part(child) for child in tree]
    return ABSENT if all(part is ABSENT for part in parts) else [None if part is ABSENT else part for part in parts]


def fill(request: Any, common: Any, load_leaf: Callable[[Any], Any]) -> Any:
    """The common state, overwritten with `load_leaf(leaf)` for each requested leaf, except where that is ABSENT."""
    if not isinstance(request, dict | list):
        return common if (loaded := load_leaf(request)) is ABSENT else loaded
    kinds = {isinstance(leaf, _NOT_COMMON) for leaf in leaves(request)}
    # An empty container stays, since a pipeline stage may own nothing.
    if kinds == {False} or (not kinds and common is not ABSENT and not isinstance(common, dict)):
        return common
    if isinstance(request, list):
        pairs = zip_longest(request, common if isinstance(common, list) else [], fillvalue=ABSENT)
        return [None if (item := fill(child, part, load_leaf)) is ABSENT else item for child, part in pairs]
    stored = common if isinstance(common, dict) else {}
    filled = {name: fill(child, stored.get(name, ABSENT), load_leaf) for name, child in request.items()}
    return stored | {name: child for name, child in filled.items() if child is not ABSENT}
