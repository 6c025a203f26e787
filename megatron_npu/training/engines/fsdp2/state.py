"""Puts the FSDP2 engine into a checkpoint under transformers' names, and takes it out again on any layout."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import ShardedTensor, directory, ranks
from megatron_npu.core.fsdp2.config import dtype_named
from megatron_npu.core.fsdp2.lora import stored_name
from megatron_npu.core.fsdp2.stored_weights import StoredWeights
from megatron_npu.core.fsdp2.tensors import local, local_region, replica_id
from megatron_npu.core.parameters.adapter import is_factor
from megatron_npu.core.runtime import collectives
from megatron_npu.errors import CheckpointError
from megatron_npu.training.checkpointing.checkpointer import EngineState
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from megatron_npu.training.engines.fsdp2.lora_state import LoraState
from megatron_npu.training.engines.fsdp2.model_record import ModelRecord
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer
from megatron_npu.training.utils import print_rank_0

FORMAT = 1
UNTRAINED = "untrained."  # before the names of the tensors that are only kept for the export
EXPORT_MARK = "exported_from.txt"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _record(key: str, tensor: Tensor) -> ShardedTensor:
    own, offset = local(tensor.detach()), tuple(span.start for span in local_region(tensor))
    return ShardedTensor(key, own, own.dtype, tuple(own.shape), tuple(tensor.shape), offset, None, replica_id(tensor))


def distinct_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    repeated = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return {name: tensor for name, tensor in model.state_dict().items() if name not in repeated}


def identity(checkpoint: Path) -> str:
    """The checkpoint's name and time of saving. After a rollback, a run saves other weights under the same name."""
    return f"{checkpoint.name}, saved at {(checkpoint / directory.MARKER).stat().st_mtime_ns}\n"


def is_exported(checkpoint: Path, folder: Path) -> bool:
    return (folder / EXPORT_MARK).is_file() and (folder / EXPORT_MARK).read_bytes() == identity(checkpoint).encode()


def require_own_checkpoint(origin: Origin | None, load: str | None) -> None:
    if origin is None and load:
        raise CheckpointError(
            f"training.resume_from_checkpoint is {load}, which holds no checkpoint; fix the path, or remove the key: "
            "a run resumes from its own training.output_dir without it"
        )
    if origin is not None and origin.common.get("fsdp2_format") != FORMAT:
        raise CheckpointError(
            f"{origin.folder} is no checkpoint that this release of `megatron-npu fsdp2` can resume; use another "
            "training.output_dir, and give a Hugging Face export of it as model.model_name_or_path"
        )


class Fsdp2State(EngineState):
    engine: Fsdp2Engine

    def __init__(self, engine: Fsdp2Engine, tokenizer: HuggingFaceTokenizer | None) -> None:
        self.engine, sizes = engine, engine.settings.parallel
        self.layout = [device.device_type(), collectives.world().size, sizes.tp_size, sizes.cp_size]
        with ranks.together(f"read {engine.pretrained.folder}"):
            dtype = dtype_named(sizes.param_dtype) or torch.float32
            self.record = ModelRecord.of(engine.pretrained, tokenizer, dtype).tuned_by(engine.task)
        self._lora = LoraState(engine.parallel.model, engine.pretrained)

    def gather(self) -> dict[str, Any]:
        facts = {
            "fsdp2_format": FORMAT,
            "model_record": self.record.state(),
            "skipped_steps": self.engine.skipped_steps,
            "applied_samples": self.engine.scheduler.num_steps,
        }
        tensors = _tensors(self.engine, with_frozen=not self._lora.is_filtered)
        return {**tensors, "untrained": self._untrained, **facts, **self._lora.record()}

    def start(self) -> bool:
        self._lora.start()
        self._keep_untrained(self.engine.pretrained.weights)
        return False

    def request(self, origin: Origin, is_same_run: bool, wants_optimizer: bool) -> dict[str, Any]:
        holds_frozen = self._lora.resume(origin)
        if not (stored := origin.common.get("model_record")):  # the first release kept none
            self._keep_untrained(self.engine.pretrained.weights)
            return _tensors(self.engine)
        with ranks.together(f"read {origin.folder}"):
            self._require_same_model(ModelRecord.from_state(stored), origin.folder)
        self._keep_untrained(None if holds_frozen else self.engine.pretrained.weights)
        return _tensors(self.engine, holds_frozen) | {"untrained": self._untrained if holds_frozen else {}}

    def take(self, origin: Origin, loaded: dict[str, Any], takes_optimizer: bool, takes_schedule: bool) -> None:
        """The tensors have been loaded in place."""
        self.engine.resume_schedule(origin.common.get("skipped_steps", 0), origin.common.get("applied_samples"))

    def _keep_untrained(self, source: StoredWeights | None) -> None:
        if self._lora.base:  # the export at the end may read it, and it may have moved
            self.record = dataclasses.replace(self.record, folder=self._lora.base.path)
        with ranks.together(f"read {self.engine.pretrained.folder}"):
            self._untrained = {} if self._lora.is_filtered else _untrained_share(self.record, source)
        _report_unread(self.record, self.engine.pretrained.weights)

    def _require_same_model(self, stored: ModelRecord, checkpoint: Path) -> None:
        now, folder = self.record, self.engine.pretrained.folder
        if is_exported(checkpoint, folder):  # then its weights are the checkpoint's
            stored = dataclasses.replace(stored, weight_digests=stored.weight_digests + now.weight_digests)
        if differences := list(stored.differences(now, self.engine.pretrained.config)):
            raise CheckpointError(
                f"{checkpoint} is of another model than {folder}: {'; '.join(differences[:6])}. To resume, give the "
                f"model and the tokenizer that the run began with, from {stored.folder}. To start from {folder}, use a "
                "new training.output_dir, and no training.resume_from_checkpoint"
            )
        self.record = stored.continued_as(now)


def _untrained_share(record: ModelRecord, weights: StoredWeights | None) -> dict[str, ShardedTensor]:
    """This rank's share of the untrained tensors, on the host. They are bytes, since a save refuses infinities."""
    world, share = collectives.world(), {}
    for key in record.untrained[world.rank :: world.size]:
        shape, dtype = record.stored[key]
        data = torch.empty(math.prod(shape) * dtype.itemsize, dtype=torch.uint8, device="cpu")
        if weights is not None:
            data.copy_(weights.files.read(key).flatten().view(torch.uint8))
            weights.files.release()
        share[key] = ShardedTensor.from_rank_offsets(UNTRAINED + key, data)
    return share


def _report_unread(record: ModelRecord, weights: StoredWeights | None) -> None:
    kept = set(record.untrained)
    left_out = [key for key in weights.layout.unread if key not in kept] if weights else []
    for keys, fate in ((record.untrained, "an export has them unchanged"), (left_out, "an export leaves them out")):
        if keys:
            print_rank_0(f"{len(keys)} tensors of the folder, such as {keys[0]}, are not trained; {fate}")


def _tensors(engine: Fsdp2Engine, with_frozen: bool = True) -> dict[str, Any]:
    model, moments = engine.parallel.model, {}
    for name, param in model.named_parameters():
        for moment in _MOMENTS if param.requires_grad else ():
            if moment not in (state := engine.optimizer.state[param]):
                state[moment] = torch.zeros_like(param)
            moments[f"optimizer.state.{moment}.{stored_name(name)}"] = state[moment]
    weights = {stored_name(name): tensor for name, tensor in distinct_tensors(model).items()}
    weights = {key: tensor for key, tensor in weights.items() if with_frozen or is_factor(key)}
    return {
        part: {key: _record(key, tensor) for key, tensor in tensors.items()}
        for part, tensors in {"model": weights, "optimizer": moments}.items()
    }
