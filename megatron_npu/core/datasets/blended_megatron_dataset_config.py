"""Which corpora a run reads, and how they are split."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_npu.core.datasets.utils import Blend, Split, normalize
from megatron_npu.errors import ConfigError, named, raise_config_problems

SplitMatrix = list[tuple[float, float] | None]


@dataclass
class BlendedMegatronDatasetConfig:
    """Give `blend` with `split`, or `blend_per_split`, or neither for mock data."""

    random_seed: int
    sequence_length: int
    blend: Blend | None = None
    """Prefixes and their weights. With None for weights, each counts by its length."""
    blend_per_split: list[Blend | None] | None = None
    """One blend each for training, validation and test."""
    split: str | None = None
    """The shares of each corpus for training, validation and test, such as "98,2,0"."""
    split_matrix: SplitMatrix | None = field(init=False, default=None)
    num_dataset_builder_threads: int = 1
    path_to_cache: str | None = None
    """The folder for sample indices. By default they go in `PREFIX/cache`."""
    mmap_bin_files: bool = True
    mock: bool = field(init=False, default=False)
    tokenizer: Any = None
    mid_level_dataset_surplus: float = 0.005
    """The share of spare samples that each part of a weighted blend is built with."""

    def __post_init__(self) -> None:
        if self.blend_per_split is not None and not any(self.blend_per_split):
            self.blend_per_split = None
        raise_config_problems(self._problems())
        self.mock = self.blend is None and self.blend_per_split is None
        if self.mock:
            self.split = "1,1,1"
        if self.split is not None:
            self.split_matrix = convert_split_vector_to_split_matrix(parse_and_normalize_split(self.split))

    def _problems(self) -> Iterator[str]:
        if self.sequence_length < 1:
            yield f"--seq-length is {self.sequence_length}; use 1 or more"
        if not 0 <= self.random_seed < 2**32:
            yield f"--seed is {self.random_seed}; use a number from 0 to {2**32 - 1}"
        if self.blend_per_split is not None:
            if self.blend is not None or self.split is not None:
                yield (
                    "--train-data-path, --valid-data-path and --test-data-path (blend_per_split) exclude "
                    "--data-path (blend) and --split; use one way or the other"
                )
            if len(self.blend_per_split) != len(Split):
                yield f"blend_per_split has {len(self.blend_per_split)} entries; give 3, with None for an unused split"
        elif self.blend is not None and self.split is None:
            yield "--data-path (blend) needs --split; add, for example, --split 98,2,0"
        for prefixes, weights in filter(None, [self.blend, *(self.blend_per_split or [])]):
            if isinstance(prefixes, str) or not prefixes:
                yield f"the prefixes of a blend are {prefixes!r}; give a list of one or more"
            elif weights is not None and len(weights) != len(prefixes):
                yield f"a blend has {len(prefixes)} prefixes and {len(weights)} weights; give one weight for each"
            elif weights is not None and max(weights) < math.inf == sum(weights):
                yield f"the weights of a blend, {weights}, are too large to add up; scale them down"
            elif weights is not None:
                for prefix, weight in zip(prefixes, weights, strict=True):
                    if not 0 < weight < math.inf:
                        yield f"the weight of {prefix} is {weight}; use more than 0, or leave the dataset out"


def parse_and_normalize_split(split: str) -> list[float]:
    """The three shares of a string such as "99,1"."""
    try:
        shares = [float(number) for number in re.findall(r"-?[.0-9]+(?:[eE][-+]?[0-9]+)?", split)]
    except ValueError:
        shares = []
    if not any(shares) or min(shares) < 0 or sum(shares) == math.inf or len(shares) > len(Split):
        raise ConfigError(
            f"{named('--split')} is {split!r}; give up to three shares, not all 0 or negative, as in 98,2,0"
        )
    return normalize(shares + [0.0] * (len(Split) - len(shares)))


def convert_split_vector_to_split_matrix(
    vector_a: Sequence[float], vector_b: Sequence[float] | None = None
) -> SplitMatrix:
    """Each split's range as fractions of the corpus, or None if it is empty. Two vectors give their overlap."""
    ranges_a, ranges_b = (
        itertools.pairwise(itertools.accumulate(vector, initial=0.0)) for vector in (vector_a, vector_b or vector_a)
    )
    overlaps = [(max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(ranges_a, ranges_b, strict=True)]
    return [(start, end) if start < end else None for start, end in overlaps]
