"""DPO's reference on the FSDP2 engine. Unless it is the run's own model, it is built for the scoring and then freed."""

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.fsdp2 import ParallelEngine
from megatron_npu.core.fsdp2.lora_loading import load_adapters, merge_adapters
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import CheckpointError, ConfigError
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.data.batches import Batch, Padding, Sample
from megatron_npu.training.engines.fsdp2.adapter_files import open_adapters
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from megatron_npu.training.engines.fsdp2.loss import TaskLoss
from megatron_npu.training.engines.fsdp2.model import Pretrained, build_engine, engine_config, refusing_sharded_reads
from megatron_npu.training.engines.reference import KEY, Reference, Scorer, Source, identify_adapters
from megatron_npu.training.hugging_face.lora.record import Base
from megatron_npu.training.tasks.dpo import PreferenceTask, answer_log_probs, pair_rows
from megatron_npu.training.tasks.task import Task


class _Sums(Task):
    def datasets(self, sample_counts: Sequence[int | None]) -> Sequence[Any]:
        return [None] * len(sample_counts)

    def loss(self, batch: Batch, log_probs: Tensor) -> tuple[Tensor, dict[str, Any]]:
        sums = answer_log_probs(batch["loss_mask"], log_probs)
        return sums.sum(), {"sums": sums}


class Fsdp2Reference(Reference):
    engine: Fsdp2Engine

    def __init__(self, engine: Fsdp2Engine, task: PreferenceTask) -> None:
        super().__init__(engine, task, [engine.parallel])
        self._seeding = f"training.seed {engine.settings.training.seed}"

    def _pretrained(self, path: str, is_random: bool = False) -> Pretrained:
        keys = dataclasses.replace(self.engine.settings.model, model_name_or_path=path, train_from_scratch=is_random)
        return Pretrained(keys)

    def identify(self, path: str) -> Base | None:
        try:
            return _weights_of(self._pretrained(path))
        except ConfigError:  # it is no Hugging Face folder
            return None

    def first_model(self, origin: Origin | None) -> Source:
        weights = _weights_of(self.engine.pretrained)
        lora_load = self.engine.settings.model.lora_load
        return Source(weights, "" if weights else self._seeding, identify_adapters(lora_load) if lora_load else None)

    def other_places(self) -> list[str | None]:
        return [str(self.engine.pretrained.folder)]

    def held_out(self, split: str, owes_validation: bool) -> range:
        args = self.engine.args
        return range(min(self.engine.datasets[split].per_epoch, args.eval_iters * args.global_batch_size))

    def _build(self, source: Source) -> ParallelEngine:
        settings, own = self.engine.settings, self.engine.pretrained
        adapters, config = self.adapters_of(source, settings.model.lora_load), engine_config(settings)
        if source.weights is None and source.seeding != self._seeding:
            raise self.lost(f"they can be drawn again only with {source.seeding}")
        with fail_together():
            other = self._pretrained(source.weights.path if source.weights else str(own.folder), not source.weights)
        theirs, ours = (each.config.get_text_config().vocab_size for each in (other, own))
        if theirs != ours:
            raise CheckpointError(
                f"the reference {source} has a vocabulary of {theirs}, and the model one of {ours}; give "
                "training.ref_model a model with the same tokenizer"
            )
        config = config if adapters else dataclasses.replace(config, lora_plan=None)
        other.least_rank = own.least_rank
        with torch.random.fork_rng(devices=[]), device.generator_at(device.default_generator().get_state()):
            parallel = build_engine(config, other, settings.training.seed)
        if adapters:
            with ranks.together(f"read {adapters}"):
                stored, _ = open_adapters(adapters, parallel.model)
            (load_adapters if config.lora_plan else merge_adapters)(parallel.model, stored)
        return parallel

    @contextlib.contextmanager
    def scorer(self, source: Source | None) -> Iterator[Scorer]:
        self._parallel = self.engine.parallel if source is None else self._build(source)
        self._parallel.eval()
        try:
            yield self._log_probs
        finally:
            self._parallel.train()
            del self._parallel
            gc.collect()  # FSDP's modules refer to each other

    def _log_probs(self, read: Callable[[int], Sample]) -> Tensor:
        parallel, args = self._parallel, self.engine.args
        size, loss = args.micro_batch_size, TaskLoss(parallel, _Sums())
        found = torch.zeros(args.global_batch_size, 2, device=device.current_device())
        for first in range(parallel.data_rank * size, len(found), parallel.data_size * size):
            rows = pair_rows([read(place) for place in range(first, first + size)], Padding())
            batch = {name: device.to_device(part) for name, part in rows.items()}
            with refusing_sharded_reads(parallel):
                found[first : first + size] = loss.forward(batch, {"input_ids": batch["tokens"]}, 1)[2]["sums"]
        return collectives.all_reduce(found, parallel.data_group, what="the scores of DPO's reference").wait()


def _weights_of(pretrained: Pretrained) -> Base | None:
    return Base.of(pretrained.folder, pretrained.weights.files) if pretrained.weights else None


def require_same_stage(origin: Origin | None, is_dpo: bool) -> None:
    """A checkpoint is always resumed in full here, with its step and its optimizer."""
    if origin is not None and (KEY in origin.common) != is_dpo:
        raise CheckpointError(
            f"{origin.folder} is {'not ' * is_dpo}from a run of stage dpo, so this stage cannot resume it. To tune "
            "that model, give its Hugging Face export as model.model_name_or_path, with a new training.output_dir and "
            "no training.resume_from_checkpoint"
        )
