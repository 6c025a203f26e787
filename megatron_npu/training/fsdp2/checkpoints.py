"""Puts a `Run` into a checkpoint under transformers' names, and takes it out again on any layout."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from megatron_npu.core import collectives, device, dist_checkpointing
from megatron_npu.core.dist_checkpointing import ShardedTensor, directory, ranks
from megatron_npu.core.dist_checkpointing.validation import StrictHandling
from megatron_npu.core.fsdp2.config import dtype_named
from megatron_npu.core.fsdp2.stored_weights import StoredWeights
from megatron_npu.core.fsdp2.tensors import local, local_region
from megatron_npu.errors import CheckpointError
from megatron_npu.training.checkpoint_flags import CheckpointFlags
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.claim import Claim
from megatron_npu.training.checkpointing.origin import Origin, find_origin
from megatron_npu.training.checkpointing.random_state import restore_random_state, sharded_random_state
from megatron_npu.training.checkpointing.writer import CheckpointWriter
from megatron_npu.training.fsdp2.model_record import ModelRecord
from megatron_npu.training.fsdp2.run import Progress, Run
from megatron_npu.training.fsdp2.settings import TrainingSettings, in_key_terms
from megatron_npu.training.utils import print_rank_0

FORMAT = 1
UNTRAINED = "untrained."  # before the names of the tensors that are only kept for the export
EXPORT_MARK = "exported_from.txt"
_MOMENTS = ("exp_avg", "exp_avg_sq")


def _say(message: str) -> None:
    print_rank_0(in_key_terms(message))


def _replica(tensor: Tensor) -> tuple[int, ...]:
    """All zeros on one of the ranks that hold the same part. Each copy of a mesh holds the whole tensor."""
    if not isinstance(tensor, DTensor):
        return (collectives.world().rank,)
    places = zip(tensor.device_mesh.get_coordinate() or (), tensor.placements, strict=True)
    return int(tensor.device_mesh.mesh.min()), *(index for index, placement in places if placement.is_replicate())


def _record(key: str, tensor: Tensor) -> ShardedTensor:
    own, offset = local(tensor.detach()), tuple(span.start for span in local_region(tensor))
    return ShardedTensor(key, own, own.dtype, tuple(own.shape), tuple(tensor.shape), offset, None, _replica(tensor))


def distinct_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """The state dict, with a tied weight under its first name only."""
    repeated = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return {name: tensor for name, tensor in model.state_dict().items() if name not in repeated}


def identity(checkpoint: Path) -> str:
    """A run that goes back saves other weights under the same name."""
    return f"{checkpoint.name}, saved at {(checkpoint / directory.MARKER).stat().st_mtime_ns}\n"


def is_exported(checkpoint: Path, folder: Path) -> bool:
    return (folder / EXPORT_MARK).is_file() and (folder / EXPORT_MARK).read_bytes() == identity(checkpoint).encode()


def _flags(keys: TrainingSettings) -> CheckpointFlags:
    save, load, step = Path(keys.output_dir) / "checkpoints", keys.resume_from_checkpoint, None
    if load and (Path(load) / "checkpoints").is_dir():
        load = str(Path(load) / "checkpoints")
    if load and Path(load).resolve().parent == save.resolve() and Path(load).is_dir():
        step = folders.iteration_of(Path(load).resolve())
    return CheckpointFlags(save=str(save), load=load, ckpt_step=step, keep_last_n_checkpoints=keys.save_total_limit)


class Checkpoints:
    """Every rank must make the same calls. It is made before the run, so that a bad path shows at once."""

    record: ModelRecord  # from `resume` on

    def __init__(self, keys: TrainingSettings, claim: Claim | None = None) -> None:
        self.flags = _flags(keys)
        self.writer, self.origin = CheckpointWriter(self.flags, say=_say, claim=claim), find_origin(self.flags, _say)
        self.latest = self.origin.folder if self.origin else None
        if self.origin is None and keys.resume_from_checkpoint:
            raise CheckpointError(
                f"training.resume_from_checkpoint is {keys.resume_from_checkpoint}, which holds no checkpoint; fix the "
                "path, or remove the key: a run resumes from its own training.output_dir without it"
            )
        if self.origin is not None and self.origin.common.get("fsdp2_format") != FORMAT:
            raise CheckpointError(
                f"{self.latest} is no checkpoint that this release of `megatron-npu fsdp2` can resume; use another "
                "training.output_dir, and give a Hugging Face export of it as model.model_name_or_path"
            )

    def save(self, run: Run) -> None:
        progress = run.progress
        state = {
            **_tensors(run),
            "untrained": self._untrained,
            "fsdp2_format": FORMAT,
            "model_record": self.record.state(),
            "progress": dataclasses.asdict(progress),
            "data_position": run.samples.position(progress.consumed_train_samples),
            "rng_state": sharded_random_state(),
            "layout": _layout(run),
        }
        self.writer.save(state, progress.iteration)
        self.latest = folders.checkpoint_folder(self.writer.root, progress.iteration)

    def resume(self, run: Run) -> None:
        position, stored = None, self.origin and self.origin.common.get("model_record")
        with ranks.together(f"read {run.pretrained.folder}"):
            dtype = dtype_named(run.settings.parallel.param_dtype) or torch.float32
            self.record = ModelRecord.of(run.pretrained, run.tokenizer, dtype)
            if stored:
                self._require_same_model(ModelRecord.from_state(stored), run)
            self._untrained = _untrained_share(self.record, None if stored else run.pretrained.weights)
        _report_unread(self.record, run.pretrained.weights)
        if self.origin is not None:
            _load(run, self.origin, self._untrained if stored else {})
            position = self.origin.common["data_position"]
            print_rank_0(
                f"resumed from {self.origin.folder}, at iteration {run.progress.iteration} of {run.total_steps}"
            )
        consumed, steps = run.progress.consumed_train_samples, run.total_steps - run.progress.iteration
        if steps > 0 and (changes := run.samples.resume(position, consumed, consumed + steps * run.global_batch)):
            _say("the data or its length has changed:" + "".join(f"\n  {line}" for line in changes))
        self.writer.continue_from(self.origin)

    def _require_same_model(self, stored: ModelRecord, run: Run) -> None:
        assert self.latest is not None
        now, folder = self.record, run.pretrained.folder
        if is_exported(self.latest, folder):  # then its weights are the checkpoint's
            stored = dataclasses.replace(stored, weight_digests=stored.weight_digests + now.weight_digests)
        if differences := list(stored.differences(now, run.pretrained.config)):
            raise CheckpointError(
                f"{self.latest} is of another model than {folder}: {'; '.join(differences[:6])}. To resume, give the "
                f"model and the tokenizer that the run began with, from {stored.folder}. To start from {folder}, use a "
                "new training.output_dir, and no training.resume_from_checkpoint"
            )
        self.record = stored.continued_as(now)


def _untrained_share(record: ModelRecord, weights: StoredWeights | None) -> dict[str, ShardedTensor]:
    """This rank's turn of them, on the host, and as bytes, since masks and limits need not be finite."""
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


def _layout(run: Run) -> list[Any]:
    return [
        device.device_type(),
        collectives.world().size,
        run.settings.parallel.tp_size,
        run.settings.parallel.cp_size,
    ]


def _tensors(run: Run) -> dict[str, Any]:
    model, moments = run.engine.model, {}
    for name, param in model.named_parameters():
        for moment in _MOMENTS if param.requires_grad else ():
            if moment not in (state := run.optimizer.state[param]):
                state[moment] = torch.zeros_like(param)
            moments[f"optimizer.state.{moment}.{name}"] = state[moment]
    return {
        part: {key: _record(key, tensor) for key, tensor in tensors.items()}
        for part, tensors in {"model": distinct_tensors(model), "optimizer": moments}.items()
    }


def _load(run: Run, origin: Origin, untrained: dict[str, ShardedTensor]) -> None:
    request, takes_streams = _tensors(run) | {"untrained": untrained}, origin.common["layout"] == _layout(run)
    if takes_streams:
        request["rng_state"] = sharded_random_state()
    state, unused, lacking = dist_checkpointing.load(request, origin.folder, strict=StrictHandling.RETURN_ALL)
    with ranks.together(f"load {origin.folder}"):
        StrictHandling.RAISE_ALL.report(
            origin.folder, {key for key in unused if not key.startswith(("rng_state", UNTRAINED))}, lacking
        )
    run.continue_from(Progress(**origin.common["progress"]))
    if takes_streams:
        restore_random_state(state["rng_state"])
    else:
        run.seed_dropout()
        print_rank_0("the layout has changed, so dropout draws from new random streams")
