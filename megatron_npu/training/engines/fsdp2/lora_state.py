"""LoRA's part in starting, resuming and saving: the adapters to load, and the base that checkpoints may leave out."""

import dataclasses
from pathlib import Path
from typing import Any

from torch import nn

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.weight_files import find_weight_paths
from megatron_npu.core.fsdp2.lora import adapters_of
from megatron_npu.core.fsdp2.lora_loading import load_adapters, merge_adapters, require_targeted
from megatron_npu.core.fsdp2.lora_targets import is_stack, targeted_sites
from megatron_npu.core.fsdp2.stored_weights import StoredWeights
from megatron_npu.core.fsdp2.structure import tensor_names
from megatron_npu.core.lora import lora_config_of
from megatron_npu.errors import CheckpointError, named, raise_config_problems
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.engines.fsdp2.adapter_files import open_adapters
from megatron_npu.training.engines.fsdp2.model import Pretrained
from megatron_npu.training.flags.lora import lora_notices
from megatron_npu.training.hugging_face.lora.record import Base, LoraRecord, changes
from megatron_npu.training.utils import print_rank_0


def rank_to_load(pretrained: Pretrained, origin: Origin | None) -> int:
    """The least LoRA rank that holds the adapters to be loaded. It also checks the targets. All ranks must call it."""
    if (config := pretrained.keys.lora_config()) is None:
        return 0

    def find() -> int:
        sites = targeted_sites(model := pretrained.on_meta(), config)
        if origin is not None:
            return record.config.rank if (record := LoraRecord.of(origin.common)) else 0
        adapters = open_adapters(pretrained.keys.lora_load, model)[0] if pretrained.keys.lora_load else {}
        require_targeted(adapters, {site.name: site for site in sites})
        return max((read().rank for read in adapters.values()), default=0)

    return ranks.compute_on_first("read the adapters", find)


def with_recorded_adapters(pretrained: Pretrained, origin: Origin, lora_base: str | None) -> Pretrained:
    """For a command without LoRA keys: a model that can load the checkpoint, on top of its base model if needed."""
    if (record := LoraRecord.of(origin.common)) is None:
        return pretrained
    config = record.config
    keys = dataclasses.replace(
        pretrained.keys, lora_target_modules=config.targets, lora_r=config.lora_r, lora_alpha=config.lora_alpha
    )
    if record.base and not record.holds_base:
        keys.model_name_or_path = record.base.found(lora_base, origin.folder).path
        keys.train_from_scratch, keys.lora_ckpt_filter = False, True
    adapted = Pretrained(keys)
    adapted.least_rank = config.rank
    return adapted


def _lacking(weights: StoredWeights) -> list[str]:
    """The tensors of a checkpoint that cannot be read from the folder."""
    model, sources = weights.layout.model, weights.layout.sources.keys()
    saved = model.state_dict().keys()
    return [names[0] for names in tensor_names(model).values() if names[0] in saved and sources.isdisjoint(names)]


class LoraState:
    """It serves runs without LoRA too, which merge the adapters that they load. Every rank makes the same calls."""

    def __init__(self, model: nn.Module, pretrained: Pretrained) -> None:
        self.model, self.pretrained, self.config = model, pretrained, lora_config_of(model)
        self.base: Base | None = None
        self._has_base = False  # whether the run's folder is that base
        for notice in lora_notices(pretrained.keys):
            print_rank_0(f"warning: {notice}")
        if self.config:
            adapters = list(adapters_of(model))
            stacks = sum(is_stack(site) for site, _ in adapters)
            count = sum(factors.a.numel() + factors.b.numel() for _, factors in adapters)
            print_rank_0(
                f"LoRA on {len(adapters) - stacks} linear layers and {stacks} stacks of experts' matrices: "
                + self.config.describe(count)
            )

    @property
    def is_filtered(self) -> bool:
        """Whether checkpoints hold the adapters alone."""
        return self.pretrained.keys.lora_ckpt_filter and self._has_base

    def record(self) -> dict[str, Any]:
        return LoraRecord(self.config, self.base, holds_base=not self.is_filtered).as_stored() if self.config else {}

    def start(self) -> None:
        """For a run without a checkpoint."""
        weights = self.pretrained.weights
        with ranks.together(f"read {self.pretrained.folder}"):
            if self.config and weights and find_weight_paths(weights.folder) and not _lacking(weights):
                self.base, self._has_base = Base.of(weights.folder, weights.files), True
        self._warn_unless_filtered()
        if path := self.pretrained.keys.lora_load:
            self._load(path)

    def _load(self, path: str) -> None:
        with ranks.together(f"read {named('--lora-load')} {path}"):
            adapters, record = open_adapters(path, self.model)
            base, weights = record and record.base, self.pretrained.weights
            is_elsewhere = base and weights and Base.of(weights.folder, weights.files).digest != base.digest
        if base and is_elsewhere:
            print_rank_0(
                f"warning: the adapters of {path} were trained on {base.path}, and {self.pretrained.folder} holds "
                "other weights"
            )
        if self.config:
            load_adapters(self.model, adapters)
            print_rank_0(f"loaded the adapters of {path}")
        else:
            merge_adapters(self.model, adapters)
            print_rank_0(f"merged the adapters of {path} into the weights, all of which are now trained")

    def resume(self, origin: Origin) -> bool:
        """Refuse a checkpoint with other adapters. Returns whether it holds the frozen weights too."""
        record = LoraRecord.of(origin.common)
        advice = f"give the same keys, or start a new {named('--save')} from its export or with {named('--lora-load')}"
        found = changes(record.config if record else None, self.config)
        raise_config_problems(f"{change} for the checkpoint {origin.folder}; {advice}" for change in found)
        if record is None:
            return True
        self.base, self._has_base = record.base, False
        try:
            with ranks.together(f"read {self.pretrained.folder}"):
                base = self._find_base(record, origin.folder)
            self.base, self._has_base = base, True
        except CheckpointError:
            if not record.holds_base:
                raise
        self._warn_unless_filtered()
        return record.holds_base

    def _find_base(self, record: LoraRecord, checkpoint: Path) -> Base:
        weights, folder = self.pretrained.weights, self.pretrained.folder
        if record.base is None or weights is None or _lacking(weights):
            raise CheckpointError(
                f"{checkpoint} holds only adapters, and not all the other weights are read from {folder}; give the "
                "whole folder that the run began with, and no model.train_from_scratch"
            )
        return record.base.found(str(folder), checkpoint)

    def _warn_unless_filtered(self) -> None:
        if self.config and self.pretrained.keys.lora_ckpt_filter and not self._has_base:
            print_rank_0(
                f"warning: in spite of {named('--lora-ckpt-filter')}, checkpoints hold all weights, since "
                f"{self.pretrained.folder} does not have all of those that are frozen"
            )
