"""Counts the calls that a fused kernel could not take, and that ran the op's portable version instead."""

import collections
import warnings
from collections.abc import Mapping

_fallbacks: collections.Counter[tuple[str, str]] = collections.Counter()


class FallbackWarning(UserWarning):
    """The kernel that was chosen for an op does not take its input."""


def within_limits(op: str, limits: Mapping[str, bool]) -> bool:
    """Whether all of a kernel's limits hold. If one does not, this counts a fallback, and warns the first time."""
    broken = next((limit for limit, holds in limits.items() if not holds), None)
    if broken is None:
        return True
    _fallbacks[op, broken] += 1
    if _fallbacks[op, broken] == 1:
        message = f"{op} runs its portable version, which is slower: the fused kernel needs {broken}"
        warnings.warn(message, FallbackWarning, stacklevel=3)
    return False


def fallbacks() -> collections.Counter[tuple[str, str]]:
    """How often this process has fallen back to a portable version, for each op and limit."""
    return _fallbacks.copy()
