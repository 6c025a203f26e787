"""LoRA's part in loading and saving: where the frozen weights and the adapters come from, and what is saved."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import ShardedTensor, ranks
from megatron_npu.core.lora import (
    adapter_entries,
    base_entries,
    load_adapters,
    lora_config_of,
    merge_adapters,
)
from megatron_npu.core.lora.loading import Adapters
from megatron_npu.core.parameters.adapter import is_factor
from megatron_npu.errors import CheckpointError, UserError, raise_config_problems
from megatron_npu.training import hugging_face
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.engines.megatron.layer_numbers import renumber_as_stored
from megatron_npu.training.hugging_face.config import ModelConfig
from megatron_npu.training.hugging_face.lora.record import Base, LoraRecord, changes, is_weight, weights_in
from megatron_npu.training.hugging_face.lora.sources import adapters_in_checkpoint, open_adapters
from megatron_npu.training.utils import print_rank_0

Models = dict[str, dict[str, Any]]  # each chunk's sharded state dict


def _each(select: Callable[[dict[str, Any]], dict[str, Any]], models: Models) -> Models:
    return {name: select(state) for name, state in models.items()}


def _empty_factor_requests(folder: Path, is_ours: bool) -> list[ShardedTensor]:
    """Empty requests, which tell a strict load that the adapters have not been overlooked."""
    stored = dist_checkpointing.load_tensors_metadata(folder)
    if all(map(is_factor, stored)) and not is_ours:
        raise CheckpointError(f"{folder} holds only adapters; give it as --lora-load, and their base as --load")
    factors = (whole for key, whole in stored.items() if is_factor(key) and is_weight(key))
    return [dataclasses.replace(whole, local_shape=(0,) * len(whole.local_shape)) for whole in factors]


def load_base(chunks: Sequence[Any], folder: Path, args: argparse.Namespace) -> None:
    """Fill all but the adapters, from a Hugging Face folder or any checkpoint. All ranks must call it."""
    if ranks.compute_on_first(f"read {folder}", lambda: hugging_face.is_hugging_face_folder(folder)):
        hugging_face.load_weights(chunks, folder, args)
        return
    request = {f"model{index}": base_entries(chunk.sharded_state_dict()) for index, chunk in enumerate(chunks)}
    renumber_as_stored(request, folder)
    loaded = dist_checkpointing.load(request, folder)
    for chunk, name in zip(chunks, request, strict=True):
        chunk.load_state_dict(loaded[name], strict=False)


class LoraState:
    """Runs without LoRA use it too, to merge any adapters that they load. Every rank makes the same calls."""

    def __init__(self, chunks: Sequence[Any], args: argparse.Namespace) -> None:
        self.chunks, self.args, self.config = chunks, args, lora_config_of(chunks)
        self.base: Base | None = None
        self.is_filtered = bool(self.config and args.lora_ckpt_filter)
        self.loads_all = True  # whether the request to a checkpoint has every entry of the model
        self._has_weights = False  # if so, a rollback need not read the base again
        self._pending: tuple[Adapters, str] | None = None  # adapters to load after the weights, and their path

    def to_save(self, models: Models) -> dict[str, Any]:
        if self.config is None:
            return models
        record = LoraRecord(self.config, self.base, holds_base=not self.is_filtered)
        return (_each(adapter_entries, models) if self.is_filtered else models) | record.as_stored()

    def start_from(self, base: Path | None) -> None:
        """For a run without a checkpoint, once its weights are loaded from that Hugging Face folder."""
        if base and (self.config or self.args.lora_load):
            self.base = ranks.compute_on_first(f"read {base}", lambda: Base.of(base))
        if self.args.lora_load:
            self._open_lora_load()
        self.finish_loading()

    def request(self, origin: Origin, models: Models, is_same_run: bool) -> tuple[dict[str, Any], bool]:
        """What to load from a checkpoint, and whether its optimizer state fits. Loads the base if it is separate."""
        folder, record = origin.folder, LoraRecord.of(origin.common)
        continues = origin.is_resumed or bool(is_same_run and record and self.config and not self.args.lora_load)
        if continues:
            advice = "give the same flags, or start a new --save from it with --load and --finetune"
            found = changes(record.config if record else None, self.config)
            raise_config_problems(f"{change} for the checkpoint {folder}; {advice}" for change in found)
        if (record or self.config) and not self._has_weights:
            self.base = ranks.compute_on_first("read the adapters' base", lambda: self._find_base(origin, record))
        if record and not record.holds_base:
            if self.base and not self._has_weights:
                load_base(self.chunks, Path(self.base.path), self.args)
                print_rank_0(f"loaded the base of the adapters from {self.base.path}")
            models, self.loads_all = _each(adapter_entries, models), False
        if continues:
            return models, True
        with ranks.together(f"read {folder}"):
            adapters = adapters_in_checkpoint(folder, origin.common, self.args)
            acknowledged = {"adapters": _empty_factor_requests(folder, record is not None)} if adapters else {}
        self._pending = (adapters, str(folder)) if adapters else None
        if self.args.lora_load:
            if adapters:
                print_rank_0(f"warning: the adapters of --lora-load take the place of those in {folder}")
            self._open_lora_load()
        if not (self._pending or self.config):
            return models, True
        self.loads_all = False
        return _each(base_entries, models) | acknowledged, False

    def _find_base(self, origin: Origin, record: LoraRecord | None) -> Base | None:
        if record is None:
            return Base.of(origin.folder)
        if record.holds_base and not self.is_filtered:  # nothing will be read from the base
            return record.base
        try:
            if record.base:
                base = record.base.found(self._named_base(origin, record.base), origin.folder)
                if hugging_face.is_hugging_face_folder(base.path):  # --finetune may have changed the model since
                    raise_config_problems(ModelConfig.of_folder(base.path).contradictions(self.args, set()))
                return base
        except UserError:
            if not record.holds_base:
                raise
        return None if origin.is_in_save else Base.of(origin.folder)  # a run's own checkpoints may be deleted

    def _named_base(self, origin: Origin, base: Base) -> str | None:
        """--lora-base, or else the --load of a resumed run, unless the run's first adapters came from there."""
        load = self.args.load
        if self.args.lora_base or not (load and origin.is_in_save):
            return self.args.lora_base
        if Path(base.path).is_relative_to(Path(load).resolve()) or (folder := weights_in(load)) is None:
            return None
        is_checkpoint = not hugging_face.is_hugging_face_folder(folder)
        return None if is_checkpoint and LoraRecord.of(dist_checkpointing.load_common_state_dict(folder)) else load

    def _open_lora_load(self) -> None:
        path = self.args.lora_load
        with ranks.together(f"read --lora-load {path}"):
            adapters, record = open_adapters(path, self.args)
        if record and record.base and self.base and record.base.digest != self.base.digest:
            print_rank_0(
                f"warning: the adapters of --lora-load were trained on {record.base.path}, and --load holds other "
                "weights, or the same in another format"
            )
        self._pending = adapters, path

    def finish_loading(self) -> None:
        """Once the weights are in the model, and before the optimizer takes them."""
        if self._pending and self.config:
            load_adapters(self.chunks, self._pending[0])
            print_rank_0(f"loaded the adapters of {self._pending[1]}")
        elif self._pending:
            merge_adapters(self.chunks, self._pending[0])
            print_rank_0(f"merged the adapters of {self._pending[1]} into the weights, all of which are now trained")
        self._pending, self._has_weights = None, True
        if self.is_filtered and self.base is None:
            self.is_filtered = False
            print_rank_0(
                "warning: in spite of --lora-ckpt-filter, checkpoints hold all weights, since no base has them"
            )
