"""How a rank's rows are cut into the groups that the overlap pipelines. Pure arithmetic.

A cut is a position among the local experts: 2.25 lies a quarter of the way through the rows of expert 2.
"""

import numpy as np

LEAST_MESSAGE_BYTES = 2**19  # the time of a smaller message is mostly latency
MOST_GROUPS = 6  # with more, the extra launches cost more than the overlap gains


def default_group_count(bytes_per_peer: int) -> int:
    return min(max(bytes_per_peer // LEAST_MESSAGE_BYTES, 1), MOST_GROUPS)


def group_cuts(local_experts: int, groups: int) -> np.ndarray:
    """`groups` + 1 rising cuts, from 0 to `local_experts`, on whole experts where there are enough of them.

    The first and the last group are small, because nothing hides the first dispatch or the last combine.
    """
    has_small_ends = groups > 2
    runs = groups - 2 if has_small_ends else groups
    cuts = np.linspace(0, local_experts, runs + 1)
    if runs <= local_experts:
        cuts = np.floor(cuts + 0.5)
    if not has_small_ends:
        return cuts
    head, tail = (size if size < 1 else np.floor(size) for size in (cuts[1] / 4, (cuts[-1] - cuts[-2]) / 4))
    return np.array([0, head, *cuts[1:-1], local_experts - tail, local_experts])


def split_counts(counts: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Rows per expert [..., experts] -> [..., groups, experts]. Sender and receiver get the same answer."""
    before_cut = np.clip(cuts[:, None] - np.arange(counts.shape[-1]), 0, 1)
    return np.diff((counts[..., None, :] * before_cut).astype(np.int64), axis=-2)


def reorder_blocks(sizes: np.ndarray, axes: tuple[int, ...]) -> np.ndarray | None:
    """The row index that turns blocks of these sizes, in row-major order, into the order of `sizes.transpose(axes)`.

    None if no row moves.
    """
    old_starts = (sizes.cumsum() - sizes.ravel()).reshape(sizes.shape).transpose(axes).ravel()
    new_sizes = sizes.transpose(axes).ravel()
    shifts = old_starts - (new_sizes.cumsum() - new_sizes)
    return np.arange(new_sizes.sum()) + np.repeat(shifts, new_sizes) if shifts[new_sizes > 0].any() else None
