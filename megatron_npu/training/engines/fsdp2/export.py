"""From a checkpoint to a Hugging Face folder or a peft adapter, in one process and one tensor at a time."""

import collections
import contextlib
import functools
import itertools
import json
import math
import re
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import directory, ranks
from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles, find_weight_paths
from megatron_npu.core.fsdp2.lora_loading import merge_into_, mergeable_sites
from megatron_npu.core.fsdp2.lora_targets import is_stack
from megatron_npu.core.fsdp2.stored_layout import Conversion, StoredLayout
from megatron_npu.core.fsdp2.stored_weights import StoredWeights
from megatron_npu.core.fsdp2.structure import is_kept_in_fp32, parameter_names
from megatron_npu.core.lora.loading import Adapters
from megatron_npu.core.parameters.adapter import is_factor
from megatron_npu.errors import CheckpointError
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.engines.fsdp2.adapter_files import adapters_in, named_for_peft, peft_modules
from megatron_npu.training.engines.fsdp2.model import Pretrained, config_like
from megatron_npu.training.engines.fsdp2.model_record import MTP_COUNTS, ModelRecord
from megatron_npu.training.engines.fsdp2.state import EXPORT_MARK, FORMAT, UNTRAINED, distinct_tensors, identity
from megatron_npu.training.flags.fsdp2 import ModelSettings
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.families.family import Config
from megatron_npu.training.hugging_face.lora.peft_folder import write_peft_folder
from megatron_npu.training.hugging_face.lora.record import LoraRecord
from megatron_npu.training.hugging_face.stored import read_whole
from megatron_npu.training.hugging_face.tensors import check_shapes
from megatron_npu.training.hugging_face.writing import write_folder
from megatron_npu.training.utils import print_rank_0

Read = Callable[[str], Tensor]


def _layout(model: Any, record: ModelRecord) -> StoredLayout:
    return StoredLayout(model, {key: shape for key, (shape, _) in record.stored.items()}, record.folder)


class _Weights:
    """The trained tensors, under the names and in the layout of the folder that they came from."""

    def __init__(self, model: Any, record: ModelRecord) -> None:
        self._model, self._record, self._layout = model, record, _layout(model, record)
        self._parameters = {name: names for names in parameter_names(model).values() for name in names}
        sizes = collections.Counter[torch.dtype]()
        for name in self._parameters.keys() & self._layout.sources.keys():
            shape, dtype = record.stored[self._layout.keys(name)[0]]
            sizes[dtype] += math.prod(shape) * len(self._layout.keys(name))
        self._is_from_fp32 = max(sizes, key=sizes.__getitem__, default=None) in (None, torch.float32)

    def dtype(self, name: str) -> torch.dtype:
        """A parameter stays in fp32 if transformers keeps it so, or if a folder in a narrower type did."""
        keys = self._layout.keys(name) if name in self._layout.sources and not self._is_from_fp32 else []
        is_wide = any(self._record.stored[key][1] == torch.float32 for key in keys)
        return torch.float32 if is_wide or is_kept_in_fp32(self._model, name) else self._record.dtype

    def tensors(self, read_trained: Read) -> Iterator[tuple[str, Tensor]]:
        from transformers.core_model_loading import revert_weight_conversion

        def read(name: str) -> Tensor:
            tensor = read_trained(self._parameters.get(name, [name])[0])
            return tensor.to(self.dtype(name)) if name in self._parameters and tensor.is_floating_point() else tensor

        saved, sources = distinct_tensors(self._model), self._layout.sources
        for name, source in sources.items():
            if not isinstance(source, Conversion):
                whole = read(name)
                yield from ((piece.key, whole[piece.region].reshape(piece.shape)) for piece in source)
            elif name == source.names[0]:
                yield from source.undo(read).items()
        # What no folder had is saved as transformers would. Of a tied weight, that is the name that the others follow.
        followers = getattr(self._model, "all_tied_weights_keys", None) or {}
        aliases = (self._parameters.get(name, [name]) for name in saved)
        new = [min(names, key=followers.__contains__) for names in aliases if sources.keys().isdisjoint(names)]
        for _, names in itertools.groupby(new, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
            yield from revert_weight_conversion(self._model, {name: read(name) for name in names}).items()


def exported_dtypes(model: Any, record: ModelRecord) -> dict[str, torch.dtype]:
    """By name, the dtype that each parameter has in an export."""
    weights = _Weights(model, record)
    return {name: weights.dtype(name) for names in parameter_names(model).values() for name in names}


def _without_mtp(config: Config) -> Config:
    return {
        key: _without_mtp(value) if isinstance(value, dict) else 0 if value and MTP_COUNTS.fullmatch(key) else value
        for key, value in config.items()
    }


def _text_part(whole: Config, built: Any) -> Config:
    """The language model's config as `whole` spells it, with what it inherits from there."""
    part = (whole.get("text_config") or {}) | {"model_type": built.model_type}
    configs = config_like(built, json.dumps(part).encode()), built
    alone, inherited = (json.loads(each.to_json_string(use_diff=False)) for each in configs)
    return part | {key: value for key, value in inherited.items() if value != alone.get(key) and key[0] != "_"}


def _config(pretrained: Pretrained, model: Any, record: ModelRecord, names: list[str]) -> Config:
    """The folder's own text, which every version of transformers reads as before, made true of what is exported."""
    config = json.loads(record.files[assets.CONFIG])
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    is_part = type(model.config) is not type(pretrained.config)  # the language model of a multimodal one
    if is_part and not record.untrained:
        config = _text_part(config, model.config)
    if not (is_part and record.untrained):
        config["architectures"] = [type(model).__name__]
    if not any(re.search(rf"mtp|nextn|eh_proj|layers\.{layers}\.", name) for name in names):
        config = _without_mtp(config)
    return assets.with_dtype(config if config.get("dtype") else config | {"torch_dtype": "float32"}, record.dtype)


@contextlib.contextmanager
def _recorded_model(record: ModelRecord, trust_remote_code: bool) -> Iterator[Pretrained]:
    with tempfile.TemporaryDirectory() as scratch:
        assets.write_assets(record.files, Path(scratch))
        yield Pretrained(ModelSettings(scratch, trust_remote_code=trust_remote_code))


def _reading_base(folder: Path, model: Any) -> Read:
    weights, tensors, names = StoredWeights(folder, model), distinct_tensors(model), parameter_names(model)
    aliases = {own[0]: own for own in names.values()}

    def read(name: str) -> Tensor:
        whole = torch.empty_like(tensors[name], device="cpu")
        if not weights.fill(aliases.get(name, [name]), whole):
            raise CheckpointError(f"{folder}, the base of the adapters, lacks {name}; copy it again")
        return whole

    return read


def _merging(read_frozen: Read, adapters: Adapters, model: Any, dtype: torch.dtype) -> Read:
    """The adapters are added to the weights as the run computed with them, in `dtype`."""
    sites = {name if is_stack(site) else f"{name}.weight": site for name, site in mergeable_sites(model).items()}

    def read(name: str) -> Tensor:
        if name not in sites or sites[name].name not in adapters:
            return read_frozen(name)
        return merge_into_(read_frozen(name).to(dtype), sites[name], adapters[sites[name].name]())

    return read


def write_export(
    checkpoint: Path, folder: Path, record: ModelRecord, trust_remote_code: bool, lora_base: str | None = None
) -> None:
    """`folder` must be new or empty, and appears only when it is complete. Adapters are merged."""
    from megatron_npu.core.dist_checkpointing.storage import Reader  # slow to import

    with ranks.reporting(f"export {checkpoint} to {folder}"), _recorded_model(record, trust_remote_code) as pretrained:
        model, reader = pretrained.on_meta(), Reader(opened := directory.Directory.open(checkpoint))
        tensors, weights, lora = distinct_tensors(model), _Weights(model, record), LoraRecord.of(opened.read_common())
        base = Path(record.folder)
        read: Read = functools.partial(read_whole, reader, folder=checkpoint)
        if lora and lora.base and not lora.holds_base:
            base = Path(lora.base.found(lora_base or record.folder, checkpoint).path)
            read = _reading_base(base, model)
        else:
            keys = (key for key in reader.tensors if not key.startswith(("optimizer.", UNTRAINED)))
            check_shapes(
                {key: reader.tensors[key].shape for key in keys if not (lora and is_factor(key))},
                {name: tuple(tensor.shape) for name, tensor in tensors.items()},
                f"{checkpoint} is not of the model in {record.folder}",
                "Give the folder that the run began from as --hf-cfg-dir.",
            )
        if lora:
            read = _merging(read, adapters_in(checkpoint, lora), model, record.dtype)
        original = functools.cache(lambda: WeightFiles(base))

        def read_untrained(key: str) -> Tensor:
            if UNTRAINED + key not in reader.tensors:  # in a checkpoint without a record, or of adapters alone
                return original().read(key)
            return read(UNTRAINED + key).view(record.stored[key][1])

        contents = {name: (tuple(each.shape), each.dtype) for name, each in weights.tensors(tensors.__getitem__)}
        untrained = {key: record.stored[key] for key in record.untrained if key not in contents}
        values = itertools.chain((tensor for _, tensor in weights.tensors(read)), map(read_untrained, untrained))
        config = _config(pretrained, model, record, [*contents, *untrained])
        write_folder(folder, contents | untrained, values, record.files, config, {EXPORT_MARK: identity(checkpoint)})


def write_adapters(
    checkpoint: Path, folder: Path, record: ModelRecord, trust_remote_code: bool, lora_base: str | None = None
) -> None:
    """As `write_export`, but only the adapters, for peft. The base is read only if `lora_base` names it."""
    with ranks.reporting(f"export {checkpoint} to {folder}"), _recorded_model(record, trust_remote_code) as pretrained:
        if (lora := LoraRecord.of(directory.Directory.open(checkpoint).read_common())) is None:
            raise CheckpointError(f"{checkpoint} holds no adapters; export a model without LoRA with --to hf")
        base = lora.base.found(lora_base, checkpoint) if lora.base and lora_base else lora.base
        if base is None:
            warnings.warn("the adapter names no base, since no Hugging Face folder is known to hold it", stacklevel=2)
        sites, layout = mergeable_sites(model := pretrained.on_meta()), _layout(model, record)
        linears = [module for site in sites.values() for module, _ in peft_modules(site, layout)]
        adapters = named_for_peft(adapters_in(checkpoint, lora), sites, layout)
        write_peft_folder(folder, adapters, linears, base.path if base else None, record.files)


def convert(
    checkpoint: Path,
    folder: Path,
    model_folder: str | None,
    trust_remote_code: bool,
    lora_base: str | None = None,
    to_peft: bool = False,
) -> None:
    """Export a checkpoint with no run around it. One without a record needs the folder that its run began from."""
    with ranks.reporting(f"read {checkpoint}"):
        common = directory.Directory.open(checkpoint).read_common()
        if common["fsdp2_format"] != FORMAT:
            raise CheckpointError(f"{checkpoint} is from a later release of megatron-npu; upgrade to convert it")
        record = ModelRecord.from_state(common["model_record"]) if "model_record" in common else None
        if model_folder is not None:
            keys = ModelSettings(model_folder, trust_remote_code=trust_remote_code, allow_missing_weights=True)
            pretrained = Pretrained(keys)
            keys.train_from_scratch = not find_weight_paths(pretrained.folder)
            given = ModelRecord.of(pretrained, pretrained.tokenizer(is_needed=False), torch.float32)
            if record and (difference := next(record.differences(given, pretrained.config), None)):
                raise CheckpointError(
                    f"{checkpoint} is not of the model in {model_folder}: {difference}. Drop --hf-cfg-dir"
                )
            record = record or given
    if record is None:
        raise CheckpointError(
            f"{checkpoint} holds no config or tokenizer, as an earlier release wrote it. Add --hf-cfg-dir FOLDER, with "
            "the Hugging Face folder that the run began from."
        )
    (write_adapters if to_peft else write_export)(checkpoint, folder, record, trust_remote_code, lora_base)


def export(checkpoint: Path, folder: Path, record: ModelRecord, trust_remote_code: bool) -> None:
    """As `write_export`, but what was in `folder` is set aside."""
    with ranks.reporting(f"export {checkpoint} to {folder}"):
        new = folder.with_name(f".{folder.name}.new")
        shutil.rmtree(new, ignore_errors=True)
        write_export(checkpoint, new, record, trust_remote_code)
        if folder.exists():
            print_rank_0(f"kept the earlier export as {folders.set_aside(folder)}; delete it when it is not needed")
        new.rename(folder)
