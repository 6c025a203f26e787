"""Which pipeline rank holds which stage, and which layers. Nothing here starts a process or needs one."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

from megatron_npu.errors import ConfigError

_ENDS = "--decoder-first-pipeline-num-layers and --decoder-last-pipeline-num-layers"


@dataclasses.dataclass(frozen=True)
class StagePlacement:
    """Each of `ranks` pipeline ranks holds `chunks` stages. The first stage has the embedding, the last the loss.

    Stages are assigned round-robin, as in Megatron. For another placement, override `stage` and `goes_up`.
    """

    ranks: int
    chunks: int = 1

    def stage(self, rank: int, chunk: int) -> int:
        return chunk * self.ranks + rank

    def goes_up(self, stage: int) -> bool:
        """Whether the next stage is reached through the next pipeline rank, rather than the previous one."""
        return True

    def stages_of(self, rank: int) -> list[int]:
        return [self.stage(rank, chunk) for chunk in range(self.chunks)]

    @functools.cached_property
    def holders(self) -> list[tuple[int, int]]:
        """The rank and the chunk of each stage."""
        return sorted(itertools.product(range(self.ranks), range(self.chunks)), key=lambda pair: self.stage(*pair))

    def rank_of(self, stage: int) -> int:
        return self.holders[stage][0]

    def chunk_of(self, stage: int) -> int:
        return self.holders[stage][1]

    @property
    def last_stage(self) -> int:
        return self.ranks * self.chunks - 1

    @property
    def end_ranks(self) -> tuple[int, int]:
        """The rank with the embedding, and the rank with the loss."""
        return self.rank_of(0), self.rank_of(self.last_stage)

    def split_layers(
        self, layers: int, first: int | None = None, last: int | None = None, listed: Sequence[int] | None = None
    ) -> list[range]:
        """The layers of each stage. `first` and `last` fix the count on those two ranks, and `listed` on all ranks."""
        counts = _layers_per_rank(self.ranks, layers, first, last, listed)
        if self.chunks > 1 and listed is not None:
            raise ConfigError("--num-layer-list cannot be combined with virtual stages; use --noop-layers instead")
        if self.chunks > 1 and (self.ranks == 1 or any(count % self.chunks for count in counts)):
            raise ConfigError(
                f"the pipeline ranks hold {counts} layers, which cannot be cut into {self.chunks} virtual stages each; "
                "with 2 or more ranks, give each a multiple of that"
            )
        bounds = itertools.accumulate((counts[rank] // self.chunks for rank, _ in self.holders), initial=0)
        return list(itertools.starmap(range, itertools.pairwise(bounds)))


class VShapedPlacement(StagePlacement):
    """DualPipeV's placement: stages go up the ranks and back down, so the first rank has the first and last stage."""

    def stage(self, rank: int, chunk: int) -> int:
        return super().stage(self.ranks - 1 - rank if chunk % 2 else rank, chunk)

    def goes_up(self, stage: int) -> bool:
        return self.chunk_of(stage) % 2 == 0

    def split_layers(
        self, layers: int, first: int | None = None, last: int | None = None, listed: Sequence[int] | None = None
    ) -> list[range]:
        """`listed` has a layer count for each stage, or a count for each rank that its stages share equally."""
        if listed is None:
            return super().split_layers(layers, first, last)
        if len(listed) == self.ranks and not any(count % self.chunks for count in listed):
            listed = [listed[rank] // self.chunks for rank, _ in self.holders]
        return StagePlacement(self.last_stage + 1).split_layers(layers, first, last, listed)


def stage_placement(ranks: int, chunks: int | None, is_v_shaped: bool = False) -> StagePlacement:
    return (VShapedPlacement if is_v_shaped else StagePlacement)(ranks, chunks or 1)


def _layers_per_rank(
    ranks: int, layers: int, first: int | None, last: int | None, listed: Sequence[int] | None
) -> list[int]:
    if listed is not None:
        if first is not None or last is not None:
            raise ConfigError(f"--num-layer-list cannot be combined with {_ENDS}; drop one of them")
        if ranks == 1 or len(listed) != ranks or sum(listed) != layers:
            raise ConfigError(
                f"--num-layer-list {','.join(map(str, listed))} does not fit {layers} layers on {ranks} "
                "pipeline ranks; with 2 or more ranks, give one number for each, adding up to --num-layers"
            )
        return list(listed)
    head, tail = ([] if count is None else [count] for count in (first, last))
    others, left = ranks - len(head + tail), layers - sum(head + tail)
    if head + tail and (ranks == 1 or left < 0 or (left % others if others else left)):
        raise ConfigError(
            f"{_ENDS} leave {left} layers for {max(others, 0)} other pipeline ranks; "
            "with 2 or more ranks, leave a number that divides evenly"
        )
    if others and left % others:
        raise ConfigError(
            f"--num-layers {left} is not divisible by --pipeline-model-parallel-size {ranks}; "
            "change one of them, fill up with --noop-layers, or give --num-layer-list"
        )
    return head + [left // max(others, 1)] * others + tail
