"""Finds the checkpoint that a run starts from."""

import dataclasses
from pathlib import Path
from typing import Any

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.errors import CheckpointError, named
from megatron_npu.training.checkpointing import folders, remnants
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.utils import print_rank_0


@dataclasses.dataclass(frozen=True)
class Origin:
    folder: Path
    common: dict[str, Any]
    is_resumed: bool  # it is this run's own checkpoint in --save, so --finetune and --no-load-* no longer apply
    is_in_save: bool = False


def find_origin(flags: CheckpointFlags) -> Origin | None:
    """The checkpoint in `--save` if there is one, else that in `--load`. All ranks must call it."""
    with ranks.together("read the checkpoint"):
        origin = _from_save(flags) or _from_load(flags)
    names = ranks.gather_on_all(origin and (origin.folder.name, origin.common.get("progress")))
    if strays := [rank for rank, name in enumerate(names) if name != names[0]]:
        first, other = (name[0] if name else "no checkpoint" for name in (names[0], names[strays[0]]))
        raise CheckpointError(
            f"rank 0 finds {first} to load, and rank {strays[0]} {other}; give every node the same folder, whole"
        )
    return origin


def _from_save(flags: CheckpointFlags) -> Origin | None:
    if flags.save is None or (folder := folders.latest_checkpoint(flags.save)) is None:
        return None
    if flags.ckpt_step is not None and folders.iteration_of(folder) != flags.ckpt_step:
        if _stored_ckpt_step(folder) == flags.ckpt_step:
            print_rank_0(
                f"{folder} already continues from {named('--ckpt-step')} {flags.ckpt_step}, so the run does not go "
                f"back again; to go back anyway, write {flags.ckpt_step} into {Path(flags.save) / folders.TRACKER}"
            )
        else:
            folder = _chosen(flags.save, flags.ckpt_step)
    common = dist_checkpointing.load_common_state_dict(folder)
    if flags.load and Path(flags.load).resolve() not in (Path(flags.save).resolve(), folder.resolve()):
        print_rank_0(
            f"{named('--load')} {flags.load} is not used, since {named('--save')} holds {folder}; to start from it, "
            f"change {named('--save')}"
        )
    return Origin(folder, common, is_resumed="progress" in common, is_in_save=True)


def _stored_ckpt_step(folder: Path) -> int | None:
    try:
        return dist_checkpointing.load_common_state_dict(folder).get("ckpt_step")
    except CheckpointError:  # damage to the latest checkpoint is a reason to choose another
        return None


def _from_load(flags: CheckpointFlags) -> Origin | None:
    if flags.ckpt_step is None:
        folder = folders.latest_checkpoint(flags.load)
    elif root := flags.load or flags.save:
        folder = _chosen(root, flags.ckpt_step)
    else:
        raise CheckpointError(
            f"{named('--ckpt-step')} needs a folder to choose from; give {named('--load')} or {named('--save')}"
        )
    if folder is None and flags.load and not ((load := Path(flags.load)) / "config.json").is_file():
        remnants.require_no_weights(load, is_also_save=load.resolve() == (flags.save and Path(flags.save).resolve()))
    return None if folder is None else Origin(folder, dist_checkpointing.load_common_state_dict(folder), False)


def _chosen(root: str, step: int) -> Path:
    if not (folder := folders.checkpoint_folder(root, step)).is_dir():
        raise CheckpointError(
            f"{named('--ckpt-step')} is {step}, but {folders.describe_choice(root)}; choose one that is there"
        )
    return folder
