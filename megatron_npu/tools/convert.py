"""`megatron-npu convert`: a checkpoint to a Hugging Face folder, or back, in one process."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from megatron_npu.core.dist_checkpointing import directory, ranks
from megatron_npu.errors import CheckpointError, ConfigError, naming_options
from megatron_npu.options import REQUIRED, option, parse_options
from megatron_npu.training import hugging_face
from megatron_npu.training.arguments import parse_args
from megatron_npu.training.checkpointing import folders
from megatron_npu.training.checkpointing.claim import claiming
from megatron_npu.training.hugging_face.loading import write_checkpoint

_FLAG_OF_KEY = {"model.model_name_or_path": "--hf-cfg-dir", "model.trust_remote_code": "--trust-remote-code"}


@dataclasses.dataclass
class ConvertFlags:
    load_dir: str = option(
        REQUIRED, "A Hugging Face folder, a run's --save or output_dir, or one iter_ folder.", path=True
    )
    save_dir: str = option(REQUIRED, "The folder to create.", path=True)
    to: Literal["hf", "megatron", "peft"] = option(
        REQUIRED, "The format to write. hf merges adapters, and peft has only those."
    )
    ema: bool = option(False, "Export the moving average of the weights.")
    hf_cfg_dir: str | None = option(
        None, "The model's folder, for an fsdp2 checkpoint that holds no config.", path=True
    )
    trust_remote_code: bool = option(False, "Let the model of an fsdp2 checkpoint run the Python code that it carries.")
    lora_base: str | None = option(None, "Where the base of a checkpoint of adapters is, if it has moved.", path=True)


def flags_of_folder(folder: str) -> argparse.Namespace:
    """The flags of `pretrain`, as a Hugging Face folder fills them."""
    args = parse_args(argv=[])
    args.load = folder
    hugging_face.apply_model_flags(args, set())
    return args


def find_checkpoint(folder: str) -> Path:
    with ranks.reporting(f"read {folder}"):
        found = folders.latest_checkpoint(folder) or folders.latest_checkpoint(Path(folder) / "checkpoints")
        if found is None:
            raise CheckpointError(f"{folder} holds no checkpoint; give a run's --save folder, or an iter_ folder in it")
    return found


def _is_from_fsdp2(checkpoint: Path) -> bool:
    with ranks.reporting(f"read {checkpoint}"):
        return directory.is_ours(checkpoint) and "fsdp2_format" in directory.Directory.open(checkpoint).read_common()


def _from_fsdp2(checkpoint: Path, flags: ConvertFlags) -> None:
    from megatron_npu.training.engines.fsdp2 import export  # slow to import

    if flags.ema:
        raise ConfigError(f"{checkpoint} is from fsdp2, which keeps no moving average of the weights; drop --ema")
    with naming_options(_FLAG_OF_KEY):
        folder, to_peft = Path(flags.save_dir).resolve(), flags.to == "peft"
        export.convert(checkpoint, folder, flags.hf_cfg_dir, flags.trust_remote_code, flags.lora_base, to_peft)


def _to_megatron(source: str, root: str) -> None:
    if not hugging_face.is_hugging_face_folder(source):
        raise ConfigError(
            f"--load-dir {source} has no config.json; --to megatron takes a Hugging Face folder, which --to hf makes "
            "from a checkpoint"
        )
    if folders.latest_checkpoint(root) or hugging_face.is_hugging_face_folder(root):
        raise CheckpointError(f"--save-dir {root} already holds a model; give another folder, or delete this one first")
    args = flags_of_folder(source)
    with claiming(root, "--save-dir"):
        write_checkpoint(Path(source), args, folders.checkpoint_folder(root, folders.RELEASE))
        with ranks.reporting(f"write to {root}"):
            folders.write_tracker(root, folders.RELEASE)


def main(argv: Sequence[str] | None = None) -> None:
    flags = parse_options(ConvertFlags, "convert", "Turn a checkpoint into a Hugging Face folder, or back.", argv)
    source = find_checkpoint(flags.load_dir) if flags.to != "megatron" else Path(flags.load_dir)
    if flags.to != "megatron" and _is_from_fsdp2(source):
        _from_fsdp2(source, flags)
    elif flags.hf_cfg_dir or flags.trust_remote_code:
        raise ConfigError("--hf-cfg-dir and --trust-remote-code are for exporting a checkpoint of fsdp2; drop them")
    elif flags.to != "megatron":
        export = hugging_face.export if flags.to == "hf" else hugging_face.export_adapters
        export(source, flags.save_dir, flags.ema, flags.lora_base)
    elif flags.ema:
        raise ConfigError("--ema is for --to hf, since a Hugging Face folder has one set of weights; drop it")
    elif flags.lora_base:
        raise ConfigError("--lora-base is for exporting a checkpoint of adapters; drop it")
    else:
        _to_megatron(flags.load_dir, flags.save_dir)
    print(f"converted {source} to {flags.save_dir}")
