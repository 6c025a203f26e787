"""DPO's reference model. Start-up scores the pairs that the run will read, and checkpoints store those scores."""

import abc
import contextlib
import dataclasses
import functools
import hashlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.fsdp2.tensors import local
from megatron_npu.core.lora import adapters_off, lora_config_of
from megatron_npu.core.parameters.adapter import Adapter
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import CheckpointError, named
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.checkpointer import TaskState
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.data.batches import Sample
from megatron_npu.training.data.samples import Samples
from megatron_npu.training.engines.engine import Engine
from megatron_npu.training.evaluation import samples_per_corpus
from megatron_npu.training.hugging_face.lora.peft_folder import is_peft_folder
from megatron_npu.training.hugging_face.lora.record import Base
from megatron_npu.training.tasks.dpo import PreferenceTask
from megatron_npu.training.tasks.pair_scores import PairScores, key_of
from megatron_npu.training.utils import print_rank_0

KEY = "dpo_reference"  # in a checkpoint's common state
_SECONDS_BETWEEN_LINES = 30
_FIND = "find DPO's reference"

Read = tuple[Samples, int]  # a dataset, and the number of a pair in it
# Takes a function that reads a global batch's pairs by index, and returns their log-probabilities [pairs, 2].
Scorer = Callable[[Callable[[int], Sample]], Tensor]


def identify_adapters(path: str) -> Base | None:
    """The path and digest of the adapters that --lora-load names, in either engine."""
    if not is_peft_folder(path):
        folder = folders.latest_checkpoint(path) or folders.latest_checkpoint(Path(path, "checkpoints"))
        return Base.of(folder) if folder else None
    digest = hashlib.sha256()
    for file in sorted(Path(path).glob("adapter_*.*")):
        digest.update(file.read_bytes())
    return Base(str(Path(path).resolve()), digest.hexdigest())


@dataclasses.dataclass(frozen=True)
class Source:
    """Which model the reference is."""

    weights: Base | None  # None for random ones
    seeding: str = ""  # the flags that determine random weights
    adapters: Base | None = None  # loaded on top of the weights
    has_adapters: bool = False  # it has non-zero adapters, from `adapters` or stored with the weights
    is_base: bool = False  # it is the run's own model with its adapters off

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Source":
        files: dict[str, Any] = {name: stored[name] and Base(**stored[name]) for name in ("weights", "adapters")}
        return cls(**stored | files)

    def __str__(self) -> str:
        weights = self.weights.path if self.weights else "the run's first, random weights"
        if self.is_base:
            return f"the base of the adapters, {weights}"
        if self.adapters:
            return f"{weights} with the adapters of {self.adapters.path}"
        return weights + ", with its adapters as the run loaded them" * self.has_adapters


class Reference(TaskState):
    """Every rank must make the same calls."""

    source: Source

    def __init__(self, engine: Engine, task: PreferenceTask, model: Sequence[torch.nn.Module]) -> None:
        self.engine, self.task, self.model = engine, task, model

    @abc.abstractmethod
    def identify(self, path: str) -> Base | None:
        """The model that a path stands for, if it holds one. It runs on one rank."""

    @abc.abstractmethod
    def first_model(self, origin: Origin | None) -> Source:
        """Where the weights that the engine has just loaded are from. It runs on one rank."""

    @abc.abstractmethod
    def scorer(self, source: Source | None) -> contextlib.AbstractContextManager[Scorer]:
        """Scores with that model, or with the engine's own if it is None. Afterwards the engine is as it was."""

    @abc.abstractmethod
    def held_out(self, split: str, owes_validation: bool) -> range:
        """The numbers of the samples that the rest of the run evaluates, unless those are fixed."""

    def other_places(self) -> list[str | None]:
        """Paths in the flags where the run's initial model may be now."""
        return []

    def gather(self) -> dict[str, Any]:
        return {KEY: {"source": dataclasses.asdict(self.source), "scores": self.task.reference.as_stored()}}

    def after_loading(self, origin: Origin | None, is_same_run: bool, end: int) -> None:
        common = origin.common if origin and is_same_run else {}
        if stored := common.get(KEY):
            self._take(stored)
        else:
            self._begin(origin)
        keys, reads = self._missing(self._reads(end, common.get("loop", {}).get("owes_validation", False)))
        held = len(self.task.reference)
        print_rank_0(f"DPO's reference is {self.source}; {held} pairs have its scores, and {len(reads)} need them")
        if reads:
            with self._reference_scorer(is_held=not (stored or self.task.flags.ref_model)) as scorer:
                self._score(scorer, keys, reads)

    def score_own_model(self) -> None:
        """For an engine that loads nothing: the weights that it now holds become the reference."""
        keys, reads = self._missing(self._reads(self.engine.start_from_progress(), owes_validation=False))
        with self.scorer(None) as scorer:
            self._score(scorer, keys, reads)

    def _begin(self, origin: Origin | None) -> None:
        if path := self.task.flags.ref_model:
            if (weights := ranks.compute_on_first(_FIND, lambda: self.identify(path))) is None:
                raise CheckpointError(f"{named('--ref-model')} {path} holds no model's weights; fix the path")
            self.source = Source(weights)
            return
        if origin and (iteration := self.engine.progress.iteration):
            raise CheckpointError(
                f"{origin.folder} is at iteration {iteration} of a run, and does not say what its reference was. Name "
                f"that model with {named('--ref-model')}, or add --finetune to start a new run with this one as its "
                "reference"
            )
        modules = (module for chunk in self.model for module in chunk.modules())
        are_zero = [not local(module.b.detach()).any() for module in modules if isinstance(module, Adapter)]
        has_lora, is_unchanged = (any(ranks.gather_on_all(bool(are_zero))), all(ranks.gather_on_all(all(are_zero))))
        source = ranks.compute_on_first(_FIND, lambda: self.first_model(origin))
        self.source = dataclasses.replace(source, has_adapters=not is_unchanged, is_base=has_lora and is_unchanged)

    def stored_source(self, stored: dict[str, Any]) -> Source:
        """A run that goes on without LoRA has merged the adapters, so it no longer holds their base."""
        source = Source.from_stored(stored["source"])
        return source if lora_config_of(self.model) else dataclasses.replace(source, is_base=False)

    def _take(self, stored: dict[str, Any]) -> None:
        self.source, scores = self.stored_source(stored), PairScores(stored["scores"])
        self.task.reference.add(scores.keys, scores.log_probs)
        path, weights = self.task.flags.ref_model, self.source.weights
        given = path and ranks.compute_on_first(_FIND, lambda: self.identify(path))
        if given and not (weights and given.digest == weights.digest):
            raise CheckpointError(
                f"{named('--ref-model')} {path} is another model than this run's reference, which is {self.source}. "
                f"To resume, give that model or leave {named('--ref-model')} out. Another reference needs a new run"
            )

    def _reference_scorer(self, is_held: bool) -> contextlib.AbstractContextManager[Scorer]:
        if is_held:
            return self.scorer(None)
        if self.source.is_base:
            return self._base_scorer()
        if recorded := self.source.weights:
            if not (found := self._find(recorded, [self.task.flags.ref_model, *self.other_places()], self.identify)):
                raise self.lost(f"its weights are no longer there; name them with {named('--ref-model')}")
            self.source = dataclasses.replace(self.source, weights=found)
        return self.scorer(self.source)

    def adapters_of(self, source: Source, lora_load: str | None) -> str | None:
        """The current path of the adapters that were loaded on top of the source's weights, if there were any."""
        if source.adapters is None:
            return None
        if not (found := self._find(source.adapters, [lora_load], identify_adapters)):
            raise self.lost(f"those adapters are no longer there; name them with {named('--lora-load')}")
        return found.path

    def _find(self, recorded: Base, others: list[str | None], identify: Callable[[str], Base | None]) -> Base | None:
        def search() -> Base | None:
            for place in filter(None, [recorded.path, *others]):
                with contextlib.suppress(CheckpointError):  # what is left of a deleted model
                    if (found := identify(place)) and found.digest == recorded.digest:
                        return found
            return None

        return ranks.compute_on_first(_FIND, search)

    @contextlib.contextmanager
    def _base_scorer(self) -> Iterator[Scorer]:
        with adapters_off(self.model), self.scorer(None) as scorer:
            yield scorer

    def lost(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"the run is to read pairs that its reference has not scored. The reference is {self.source}, but {cause}. "
            "Or keep the data and the length that the run had"
        )

    def _reads(self, end: int, owes_validation: bool) -> Iterator[Read]:
        engine, args = self.engine, self.engine.args
        for split, samples in engine.datasets.items():
            if split == "train":
                spans = [] if args.skip_train else [(samples, range(engine.progress.consumed_train_samples, end))]
            elif args.eval_fixed_samples:
                counts = samples_per_corpus(samples, args.eval_iters * args.global_batch_size)
                spans = [(Samples(each.dataset), range(n)) for each, n in zip(samples.corpora, counts, strict=True)]
            else:
                spans = [(samples, self.held_out(split, owes_validation))]
            yield from ((data, number) for data, numbers in spans for number in data.first_reads(numbers))

    def _missing(self, all_reads: Iterator[Read]) -> tuple[np.ndarray, list[Read]]:
        """The keys and reads of the unscored pairs. In training order, the first steps round as the reference did."""
        reads, count = list(all_reads), ranks.count()
        with fail_together():
            own = np.array([key_of(data[number]) for data, number in reads[ranks.rank() :: count]], np.uint64)
        keys = np.empty(len(reads), np.uint64)
        for rank, part in enumerate(ranks.gather_on_all(own)):
            keys[rank::count] = part
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        new = firsts[~np.isin(keys[firsts], self.task.reference.keys)]
        return keys[new], [reads[place] for place in new]

    @torch.no_grad()
    def _score(self, scorer: Scorer, keys: np.ndarray, reads: list[Read]) -> None:
        size, last_line = self.engine.args.global_batch_size, time.monotonic()
        found = np.empty((len(reads), 2), np.float32)
        for first in range(0, len(reads), size):
            batch = reads[first : first + size]
            found[first : first + size] = scorer(functools.partial(_pair_at, batch))[: len(batch)].cpu().numpy()
            if not np.isfinite(found[first : first + size]).all():
                raise CheckpointError("DPO's reference gives log-probabilities that are not finite; check its weights")
            if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                print_rank_0(f"DPO's reference has scored {first + len(batch)} of {len(reads)} pairs")
                last_line = time.monotonic()
        self.task.reference.add(keys, found)


def _pair_at(reads: list[Read], place: int) -> Sample:
    """An incomplete last batch is padded by repeating its pairs."""
    data, number = reads[place % len(reads)]
    return data[number]
