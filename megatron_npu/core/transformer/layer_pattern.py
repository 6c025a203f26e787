"""Patterns that choose some of a model's layers, such as those with experts or with a window."""

import ast
from typing import Any


def real_layers(config: Any) -> list[int]:
    """The global indices of the layers that are not no-op layers."""
    return [index for index in range(config.num_layers) if not config.is_noop(index)]


def is_in_moe_pattern(index: int, pattern: int | list[int], dense_layers: int | None) -> bool:
    """Also takes a pattern that is 0 or too short, which the config's own check reports."""
    is_listed = any(pattern[index : index + 1]) if isinstance(pattern, list) else index % (pattern or 1) == 0
    return is_listed and index >= (dense_layers or 0)


def layer_pattern(text: str) -> int | list[int]:
    """Read a number, or a list built with + and *, such as `[0]*3+[1]*58`. Nothing is evaluated."""

    def read(node: ast.expr) -> int | list[int]:
        if not isinstance(node, ast.BinOp):
            value = ast.literal_eval(node)
            if all(type(item) is int for item in (value if isinstance(value, list) else [value])):
                return value
            raise ValueError(text)
        match read(node.left), node.op, read(node.right):
            case list() as left, ast.Add(), list() as right if len(left) + len(right) <= 100_000:
                return left + right
            case (list() as run, ast.Mult(), int() as times) | (int() as times, ast.Mult(), list() as run):
                if len(run) * times <= 100_000:
                    return run * times
        raise ValueError(text)

    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, OverflowError) as error:
        raise ValueError(text) from error
