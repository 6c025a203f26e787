"""Which tokens a record keeps when it is too long."""

from collections.abc import Sequence

import numpy as np


def _shares(prompt: int, answer: int, room: int) -> tuple[int, int]:
    """A short part stays whole, and two long ones shrink in proportion."""
    if 2 * answer >= room:
        answer = min(answer, room - prompt if 2 * prompt < room else room * answer // (prompt + answer))
    return min(prompt, room - answer), answer


def _by_turns(is_target: np.ndarray, room: int) -> np.ndarray:
    # A turn is a run of tokens that take no loss, and then a run of those that do.
    edges = [0, *np.flatnonzero(np.diff(is_target, prepend=False, append=False)), len(is_target), len(is_target)]
    kept = []
    for start, middle, end in zip(edges[::2], edges[1::2], edges[2::2], strict=False):
        if room > 0:
            prompt, answer = _shares(middle - start, end - middle, room)
            kept += [np.arange(start, start + prompt), np.arange(middle, middle + answer)]
            room -= prompt + answer
    return np.concatenate(kept)


def kept_places(sides: Sequence[np.ndarray], room: int, at_end: bool = False) -> list[np.ndarray]:
    """The indices of at most `room` tokens to keep. `sides` is the loss mask of a record, or the two of a pair."""
    if at_end or max(map(len, sides)) <= room:
        return [np.arange(min(len(side), room)) for side in sides]
    if len(sides) == 1:
        return [_by_turns(sides[0], room)]
    starts = [int(side.argmax()) if side.any() else len(side) for side in sides]
    longest = max(len(side) - start for side, start in zip(sides, starts, strict=True))
    prompt, answer = _shares(max(starts), longest, room)
    return [
        np.r_[: min(start, prompt), start : min(start + answer, len(side))]
        for side, start in zip(sides, starts, strict=True)
    ]
