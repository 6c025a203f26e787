"""A folder of checkpoints and its tracker file. Nothing here is collective, and all of it may be killed at any time."""

import itertools
import os
import re
import shutil
from pathlib import Path

from megatron_npu.core.dist_checkpointing import directory
from megatron_npu.errors import CheckpointError
from megatron_npu.training.checkpointing import remnants

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
SET_ASIDE = "set_aside"
_DELETING = ".deleting"

PathLike = str | os.PathLike[str]


def checkpoint_folder(root: PathLike, iteration_or_release: int | str) -> Path:
    return Path(root) / (RELEASE if iteration_or_release == RELEASE else f"iter_{int(iteration_or_release):07d}")


def export_folder(root: PathLike, iteration: int) -> Path:
    return Path(root) / f"mg2hf_iteration{iteration}"


def iteration_of(folder: Path) -> int | None:
    return int(match[1]) if (match := re.fullmatch(r"iter_([0-9]+)", folder.name)) else None


def _numbered(root: PathLike) -> dict[int, Path]:
    found = ((iteration_of(folder), folder) for folder in Path(root).glob("iter_*"))
    return dict(sorted((iteration, folder) for iteration, folder in found if iteration is not None))


def own_checkpoints(root: PathLike) -> dict[int, Path]:
    """The complete checkpoints that this project wrote, oldest first."""
    return {iteration: folder for iteration, folder in _numbered(root).items() if directory.is_ours(folder)}


def latest_checkpoint(root: PathLike | None) -> Path | None:
    """The checkpoint that the tracker names. Without a tracker, our newest, or `root` if that is itself a checkpoint.

    Returns None if there is no checkpoint. An incomplete checkpoint is an error.
    """
    if root is None:
        return None
    tracker = Path(root) / TRACKER
    if not tracker.is_file():
        return _latest_untracked(Path(root))
    text = tracker.read_text(encoding="utf-8-sig", errors="replace").strip()
    if not re.fullmatch(f"[0-9]{{1,18}}|{RELEASE}", text):
        raise CheckpointError(f"{tracker} holds {text[:40]!r}; write the number of the iteration to load into it")
    if not (folder := checkpoint_folder(root, text)).is_dir():
        raise CheckpointError(
            f"{tracker} names {folder}, which is not there; restore it, or write another iteration into that file "
            f"({describe_choice(root)})"
        )
    return folder


def _latest_untracked(root: Path) -> Path | None:
    if all((root / name).is_file() for name in (directory.MARKER, directory.INDEX)) or directory.holds_rank_files(root):
        return root
    remnants.require_no_part_of_checkpoint(root)
    saves = [folder for folder in (root / RELEASE, *_numbered(root).values()) if folder.is_dir() or folder.is_symlink()]
    if (newest := next((folder for folder in saves[::-1] if not directory.is_unfinished(folder)), None)) is None:
        return None
    if not directory.is_ours(newest):  # only the tracker shows that one of Megatron's is complete
        raise CheckpointError(
            f"{root} holds {newest.name}, which may be damaged or incomplete, and no {TRACKER}. Restore that file, or "
            f"write the iteration to load into it ({describe_choice(root)}); to start afresh, use another folder"
        )
    return newest


def describe_choice(root: PathLike) -> str:
    iterations = [str(number) for number, folder in _numbered(root).items() if not directory.is_unfinished(folder)]
    return f"{root} holds {'iterations ' + ', '.join(iterations[-20:]) if iterations else 'no iteration'}"


def write_tracker(root: PathLike, iteration_or_release: int | str) -> None:
    with open(draft := Path(root) / f"{TRACKER}.tmp", "w") as file:
        file.write(str(iteration_or_release))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(Path(root) / TRACKER)
    directory.sync_folder(Path(root))


def set_aside(folder: Path) -> Path:
    """Move a folder to where nothing loads, replaces or deletes it."""
    (target := folder.parent / SET_ASIDE).mkdir(exist_ok=True)
    names = itertools.chain([folder.name], (f"{folder.name}.{copy}" for copy in itertools.count(2)))
    return folder.rename(next(target / name for name in names if not (target / name).exists()))


def make_room(root: PathLike, base: int | None, iteration: int) -> list[Path]:
    """Before saving `iteration`, set aside the checkpoints newer than `base`, and all that the save would replace.

    `base` is the iteration that the run last loaded or saved in `root`, if any. Returns the new paths.
    """
    later = [number for number in own_checkpoints(root) if base is not None and number > base]
    if later and base is not None:
        write_tracker(root, base)  # first, so that it never names a folder that has gone
    target = checkpoint_folder(root, iteration)
    in_the_way = [checkpoint_folder(root, number) for number in later]
    if target.exists() and not directory.is_unfinished(target):
        in_the_way.append(target)
    in_the_way += [export_folder(root, number) for number in (*later, iteration)]
    return [set_aside(folder) for folder in dict.fromkeys(in_the_way) if folder.exists()]


def prune(root: PathLike, newest: int, keep: int | None) -> list[Path]:
    """Once `newest` is complete and tracked, delete interrupted saves, and all but `keep` of our checkpoints.

    Returns the checkpoints that were deleted.
    """
    ours = [folder for iteration, folder in own_checkpoints(root).items() if iteration <= newest]
    old = ours[:-keep] if keep else []
    for leftover in Path(root).glob(f".iter_*{_DELETING}"):
        shutil.rmtree(leftover)
    for folder in (*old, *filter(directory.is_unfinished, _numbered(root).values())):
        if folder.is_symlink():
            folder.unlink()
        else:  # renamed first, so that a half-deleted folder is never taken for a checkpoint
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}{_DELETING}")))
    return old
