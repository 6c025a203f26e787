"""Saving and loading sharded state dicts. docs/checkpoint-format.md describes the files and the guarantees.

torch.distributed.checkpoint takes a second to import, so the modules that need it are imported on first use.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.dist_checkpointing.directory import MARKER
from megatron_npu.core.dist_checkpointing.mapping import ShardedStateDict, ShardedTensor, StateDict
from megatron_npu.core.dist_checkpointing.strategies.async_utils import AsyncRequest
from megatron_npu.core.dist_checkpointing.strategies.torch import (
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
    check_backend,
)
from megatron_npu.core.dist_checkpointing.validation import StrictHandling, parse_strict_flag

PathLike = str | os.PathLike[str]


def save(
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: PathLike,
    sharded_strategy: TorchDistSaveShardedStrategy | tuple[str, int] | None = None,
    common_strategy: tuple[str, int] | None = None,
    validate_access_integrity: bool = True,
    async_sharded_save: bool = False,
    preprocess_common_before_consistancy_check: Callable[[StateDict], StateDict] | None = None,
    *,
    require_finite: bool = False,
) -> AsyncRequest | None:
    """Write the sharded leaves of every rank, and the other leaves of rank 0. All ranks must call it.

    `validate_access_integrity` refuses shards that leave a hole or overlap. With `async_sharded_save` the state is
    copied to the host, and the checkpoint is written by the returned request, which all ranks must then schedule.
    With `require_finite`, a NaN or an infinity in a sharded tensor fails the save. The other leaves are not compared
    between ranks, so nothing needs `preprocess_common_before_consistancy_check`.
    """
    from megatron_npu.core.dist_checkpointing.saving import Save

    check_backend(common_strategy, "torch")
    if not isinstance(sharded_strategy, TorchDistSaveShardedStrategy):
        check_backend(sharded_strategy, "torch_dist")
        sharded_strategy = TorchDistSaveShardedStrategy()
    job = Save(
        sharded_state_dict,
        Path(checkpoint_dir),
        sharded_strategy,
        validate_access_integrity,
        async_sharded_save,
        require_finite,
    )
    if async_sharded_save:
        return AsyncRequest(job.write, (), [job.publish])
    job.write()
    job.publish()
    return None


def load(
    sharded_state_dict: ShardedStateDict,
    checkpoint_dir: PathLike,
    sharded_strategy: TorchDistLoadShardedStrategy | tuple[str, int] | None = None,
    common_strategy: tuple[str, int] | None = None,
    validate_access_integrity: bool = True,
    strict: str | StrictHandling = StrictHandling.ASSUME_OK_UNEXPECTED,
) -> Any:
    """Fill the request's tensors in place, and return its structure with plain values, merged with the common state.

    All ranks must call it. They may ask for any parts of any tensors, and each checks that its own parts are stored
    exactly once, whatever `validate_access_integrity` says. By default a key that is not stored is an error; see
    StrictHandling, whose `RETURN_*` modes return a tuple.
    """
    from megatron_npu.core.dist_checkpointing import loading

    check_backend(common_strategy, "torch")
    if not isinstance(sharded_strategy, TorchDistLoadShardedStrategy):
        check_backend(sharded_strategy, "torch_dist")
        sharded_strategy = TorchDistLoadShardedStrategy()
    strict = parse_strict_flag(strict)
    loaded, missing, unexpected = loading.load(sharded_state_dict, Path(checkpoint_dir), sharded_strategy, strict)
    return (loaded, missing, unexpected) if strict.returns_keys else loaded


def load_common_state_dict(checkpoint_dir: PathLike) -> StateDict:
    """The leaves that were not sharded. Not collective."""
    from megatron_npu.core.dist_checkpointing.loading import open_directory

    with ranks.reporting(f"read the checkpoint {checkpoint_dir}"):
        return open_directory(Path(checkpoint_dir)).read_common()


def load_tensors_metadata(
    checkpoint_dir: PathLike, sharded_strategy: TorchDistLoadShardedStrategy | None = None
) -> dict[str, ShardedTensor]:
    """A ShardedTensor without data for each stored tensor. `load` takes the result as a request. Not collective."""
    from megatron_npu.core.dist_checkpointing.loading import open_directory, open_reader

    with ranks.reporting(f"read the checkpoint {checkpoint_dir}"):
        return {
            key: ShardedTensor(key, None, dtype, shape, shape, (0,) * len(shape), (1,) * len(shape))
            for key, (shape, dtype, _) in open_reader(open_directory(Path(checkpoint_dir))).tensors.items()
        }


def load_plain_tensors(checkpoint_dir: PathLike) -> StateDict:
    """Every whole tensor by stored key, on the host, with the common state. All ranks must call it."""
    with ranks.together(f"read the checkpoint {checkpoint_dir}"):
        request = load_tensors_metadata(checkpoint_dir)
    return load(request, checkpoint_dir)


def check_is_distributed_checkpoint(checkpoint_dir: PathLike) -> bool:
    """Whether a save to this folder has finished. Damage since then shows only on loading."""
    return (Path(checkpoint_dir) / MARKER).is_file()


def get_default_save_sharded_strategy(backend: str = "torch_dist", version: int = 1) -> TorchDistSaveShardedStrategy:
    return TorchDistSaveShardedStrategy(backend, version)


def get_default_load_sharded_strategy(checkpoint_dir: PathLike) -> TorchDistLoadShardedStrategy:
    """One strategy reads every checkpoint that we know, and `load` refuses the others on all ranks at once."""
    return TorchDistLoadShardedStrategy()
