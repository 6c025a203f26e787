"""From one of our checkpoints to a Hugging Face folder, or to a peft adapter."""

import contextlib
import dataclasses
import warnings
from collections.abc import Sequence
from pathlib import Path

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.models.architecture import Architecture
from megatron_npu.errors import CheckpointError, UserError
from megatron_npu.training.flags.model import architecture_of
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.hugging_face.config import ModelConfig, config_for
from megatron_npu.training.hugging_face.families.family import Config, Family
from megatron_npu.training.hugging_face.lora.peft_folder import write_peft_folder
from megatron_npu.training.hugging_face.lora.peft_names import linear_modules, taken_apart
from megatron_npu.training.hugging_face.stored import StoredModel
from megatron_npu.training.hugging_face.tensors import Link, check_shapes, links_of, mtp_copies
from megatron_npu.training.hugging_face.writing import write_folder


def export(
    checkpoint_folder: str | Path, out_folder: str | Path, ema: bool = False, lora_base: str | None = None
) -> None:
    """Needs one process and uses no collective. `out_folder` appears only when it is complete. Adapters are merged."""
    with ranks.reporting(f"export {checkpoint_folder} to {out_folder}"):
        stored = StoredModel(Path(checkpoint_folder), ema, lora_base)
        architecture, (model, config) = architecture_of(stored.args), _config_of(stored)
        assets.warn_of_tokenizer(stored.args, stored.files)
        weights, depths = stored.weights, exported_depths(model, architecture.mtp_num_layers)
        if later := tuple(f"mtp.layers.{depth}." for depth in range(depths, architecture.mtp_num_layers)):
            has = f"{depths} MTP layer, so the others" if depths else "no MTP layers, so they"
            warnings.warn(f"{model.family.model_type} has {has} are left out", stacklevel=2)
            weights = {key: tensor for key, tensor in weights.items() if not key.startswith(later)}
        written = exported_links(model.architecture, model.family, architecture.slots, depths)
        check_shapes(
            {key: tensor.shape for key, tensor in weights.items()},
            {key: link.shape for key, link in written},
            f"{checkpoint_folder} cannot be exported as {model.family.model_type}",
            "Only the standard GPT model can be exported.",
        )
        contents = {
            name: (shape, weights[key].dtype) for key, link in written for name, shape in link.their_shapes.items()
        }
        values = (part for key, link in written for part in link.take_apart(stored.read(key)))
        write_folder(Path(out_folder).resolve(), contents, values, stored.files, config)


def export_adapters(
    checkpoint_folder: str | Path, out_folder: str | Path, ema: bool = False, lora_base: str | None = None
) -> None:
    """As `export`, but only the adapters, for peft. The base is read only if `lora_base` names it."""
    with ranks.reporting(f"export {checkpoint_folder} to {out_folder}"):
        stored = StoredModel(Path(checkpoint_folder), ema)
        if stored.lora is None:
            raise CheckpointError(f"{checkpoint_folder} holds no adapters; export a model without LoRA with --to hf")
        model, base = config_for(stored.args, _carried_config(stored)), stored.lora.base
        family = dataclasses.replace(model.family, **model.family.peft_spelling)
        links = links_of(model.architecture, family, architecture_of(stored.args).slots)
        adapters = {f"{module}.weight": read for module, read in stored.adapters.items()}
        if left_out := [key for key in adapters if key not in links]:
            if len(left_out) == len(adapters) or not all(key.startswith("mtp.") for key in left_out):
                raise CheckpointError(f"{model.family.model_type} has no layer for the adapter of {left_out[-1]}")
            warnings.warn("transformers builds no MTP layers, so their adapters are left out", stacklevel=2)
        base = base.found(lora_base, stored.folder) if base and lora_base else base
        name = base.path if base and assets.is_hugging_face_folder(base.path) else None
        if name is None:
            warnings.warn("the adapter names no base, since no Hugging Face folder is known to hold it", stacklevel=2)
        assets.warn_of_tokenizer(stored.args, stored.files)
        parts = (part for key, link in links.items() if key in adapters for part in taken_apart(adapters[key](), link))
        linears = [module for key, link in links.items() for module in linear_modules(key, link)]
        write_peft_folder(Path(out_folder).resolve(), dict(parts), linears, name, stored.files)


def exported_links(
    architecture: Architecture, family: Family, slots: Sequence[int], depths: int
) -> list[tuple[str, Link]]:
    """Each key of ours with its link, in the order of writing. A key comes again if their MTP layers repeat it."""
    links = links_of(architecture, family, slots, depths)
    keys = {name: key for key, link in links.items() for name in link.parts}
    copies = mtp_copies(architecture, family, depths).items()
    return [*links.items(), *((keys[name], Link.whole(copy, links[keys[name]].shape)) for copy, name in copies)]


def exported_depths(model: ModelConfig, depths: int) -> int:
    return min(depths, mtp.most or depths) if (mtp := model.family.mtp) else 0


def _carried_config(stored: StoredModel) -> ModelConfig | None:
    text = stored.files.get(assets.CONFIG)
    return ModelConfig.parse(text, f"the config.json in {stored.folder}") if text else None


def _config_of(stored: StoredModel) -> tuple[ModelConfig, Config]:
    carried = _carried_config(stored)
    model = config_for(stored.args, carried)
    config = model.config if carried and model.family is carried.family else model.config | _run_facts(stored)
    if stored.is_from_run:
        config = assets.with_dtype(config, stored.dtype)
    # Only a plain conversion keeps a config that came declaring MTP layers without their weights.
    depths = exported_depths(model, architecture_of(stored.args).mtp_num_layers)
    key = model.family.mtp.key if model.family.mtp else None
    if key and (depths or not carried or (stored.is_from_run and config.get(key))):
        config = config | {key: depths}
    return model, config


def _run_facts(stored: StoredModel) -> Config:
    """What a new config says besides the architecture. Without a token's id, transformers would assume its own."""
    facts = assets.with_dtype({"torch_dtype": "float32", "bos_token_id": None, "eos_token_id": None}, stored.dtype)
    with contextlib.suppress(UserError):  # the weights are worth having even if the tokenizer has gone
        facts["eos_token_id"] = assets.carried_tokenizer(stored.args, stored.files).eod
    return facts
