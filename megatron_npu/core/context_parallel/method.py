"""The methods of context parallelism, and how a config selects one."""

import dataclasses
from typing import Any

_ALGOS = {
    "a2a": "ulysses_cp_algo",
    "p2p": "megatron_cp_algo",
    "a2a+p2p": "hybrid_cp_algo",
    "all_gather": "kvallgather_cp_algo",
    "allgather": "kvallgather_cp_algo",
}
_MOST_IN_A_COLLECTIVE_HOP = 8  # ranks; an all-to-all connects and meets every pair, whatever it sends
_AS_ULYSSES = "so context parallelism runs as Ulysses, with equal results"
_SPARSE = "sparse attention gathers the latents of all context-parallel ranks, whatever the algorithm"


@dataclasses.dataclass(frozen=True)
class Method:
    """Groups of `ulysses` adjacent ranks exchange heads, and keys and values are sent between `ring` such groups."""

    ulysses: int = 1
    ring: int = 1
    gathers: bool = False  # one all-gather replaces the ring's hops
    inner_ring: int | None = None  # if set, the ring is split into inner rings of this size
    point_to_point: bool = False  # use sends and receives in a small group too
    notices: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # how this differs from what was asked

    @property
    def sends_hops(self) -> bool:
        """Whether a hop is a send and a receive, instead of one collective with a single destination."""
        return not self.gathers and (self.point_to_point or self.ulysses * self.ring > _MOST_IN_A_COLLECTIVE_HOP)

    @property
    def peers(self) -> int:
        """The largest number of peers with which a rank opens a point-to-point communicator."""
        return min(6 if self.inner_ring else 2, self.ring - 1) if self.sends_hops and self.ring > 2 else 0

    def __str__(self) -> str:
        if self.ring == 1:
            return "Ulysses"
        ring = "an all-gather" if self.gathers else f"a ring of {self.ring}"
        ring += f" in inner rings of {self.inner_ring}" if self.inner_ring else ""
        return ring if self.ulysses == 1 else f"Ulysses over {self.ulysses} ranks, and {ring}"


def _ulysses(size: int, *notices: str) -> Method:
    return Method(ulysses=size, notices=notices)


def _comm_type(config: Any, layer: int) -> Any:
    """The layer's `cp_comm_type`, which is given once or for each layer. MTP's layers take the last value."""
    kinds = config.cp_comm_type
    return kinds[min(layer, len(kinds) - 1)] if isinstance(kinds, list | tuple) and kinds else kinds or None


def _degree(config: Any, size: int) -> int | None:
    """The Ulysses degree of the hybrid, if one is given that divides the size."""
    levels = list(config.hierarchical_context_parallel_sizes or ())
    degree = config.features.ulysses_degree_in_cp
    if degree is None and len(levels) == 2 and levels[0] * levels[1] == size:
        degree = levels[0]
    return degree if degree is not None and degree >= 1 and size % degree == 0 else None


def asked_method(config: Any, size: int, layer: int = 0, comm_type: str | None = None) -> Method:
    """The method that the config asks for, for `size` ranks and a layer's index from 0.

    Settings that select no valid method give Ulysses, with a notice.
    """
    features, notices = config.features, []
    algo, comm_type = features.context_parallel_algo, comm_type or _comm_type(config, layer)
    if size == 1:
        return Method()
    ours = config.our_view() if hasattr(config, "our_view") else config  # `plan` passes flags
    if getattr(ours, "enable_dsa_indexer", False):  # a query may choose any key, and the latents are narrow
        return Method(ring=size, gathers=True, notices=(_SPARSE,))
    if comm_type is not None and algo == "ulysses_cp_algo":
        if comm_type not in _ALGOS:
            return _ulysses(size, f"--cp-comm-type {comm_type} is none of {', '.join(_ALGOS)}, {_AS_ULYSSES}")
        algo = _ALGOS[comm_type]
    elif comm_type is not None and _ALGOS.get(comm_type) != algo:
        notices.append(f"--context-parallel-algo {algo} wins over --cp-comm-type {comm_type}")
    if algo == "kvallgather_cp_algo":
        return Method(ring=size, gathers=True, notices=tuple(notices))
    if (degree := {"ulysses_cp_algo": size, "megatron_cp_algo": 1}.get(algo) or _degree(config, size)) is None:
        need = "--ulysses-degree-in-cp or two --hierarchical-context-parallel-sizes"
        return _ulysses(size, f"the hybrid lacks a {need} that fit --context-parallel-size {size}, {_AS_ULYSSES}")
    if (ring := size // degree) == 1:
        return _ulysses(size, *notices)
    window = features.cp_window_size
    if window < 1 or ring % window:
        notices.append(f"--cp-window-size {window} does not divide the ring of {ring}, which runs as one ring")
    inner = window if 1 < window < ring and ring % window == 0 else None
    return Method(degree, ring, False, inner, features.use_cp_send_recv_overlap, tuple(notices))


def method_in_training(config: Any, size: int, layer: int = 0, comm_type: str | None = None) -> Method:
    """The method that runs. Attention dropout forces Ulysses, as fused kernels cannot replay a block's dropout."""
    method = asked_method(config, size, layer, comm_type)
    if method.ring > 1 and config.attention_dropout:
        return _ulysses(size, f"--attention-dropout is {config.attention_dropout} and {method} has none, {_AS_ULYSSES}")
    return method


def layers_with_own_method(config: Any) -> range:
    """The indices of the first layers, as many as are needed to cover every method of the model."""
    kinds = config.cp_comm_type
    return range(max(len(kinds), 1) if isinstance(kinds, list | tuple) else 1)


def ranks_dividing_heads(config: Any, size: int) -> int:
    """How many of the `size` context-parallel ranks must each get whole heads."""
    return max(asked_method(config, size, layer).ulysses for layer in layers_with_own_method(config))
