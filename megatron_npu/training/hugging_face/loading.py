"""From a Hugging Face folder into a model on any layout, or into a checkpoint."""

import argparse
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core.dist_checkpointing import directory, nesting, pickles, ranks
from megatron_npu.core.dist_checkpointing.boxes import boxes_of
from megatron_npu.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor, ShardedTensorFactory
from megatron_npu.core.dist_checkpointing.weight_files import DTYPE_OF_CODE, WeightFiles, broken_tie
from megatron_npu.core.lora import base_entries, lora_config_of
from megatron_npu.errors import CheckpointError, raise_config_problems
from megatron_npu.training.flags.model import architecture_of
from megatron_npu.training.hugging_face.assets import read_assets
from megatron_npu.training.hugging_face.config import ModelConfig
from megatron_npu.training.hugging_face.families.rules import EMBEDDING, OUTPUT
from megatron_npu.training.hugging_face.tensors import (
    Shape,
    check_shapes,
    links_of,
    mtp_copies,
    mtp_layers_in,
    renamed,
    spelling_of,
)

RECOMPUTED = ".rotary_emb.inv_freq"  # older versions of transformers saved it
_OTHER_TENSORS = (
    "If the download is incomplete, repeat it. If transformers loads the folder, save the model again with its "
    "save_pretrained, or train it with `megatron-npu fsdp2`."
)


class FolderWeights:
    """A folder whose tensors are those of its config, read under our names."""

    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder, model = folder, ModelConfig.of_folder(folder)
        raise_config_problems(model.contradictions(args, set()))
        self.files = files = WeightFiles(folder)
        family = spelling_of(model.architecture, model.family, files.shapes)
        stored_depths = mtp_layers_in(model.architecture, family, files.shapes)
        self.mtp_layers = min(stored_depths, getattr(args, "mtp_num_layers", None) or 0)  # those that are read
        links = functools.partial(links_of, model.architecture, family, architecture_of(args).slots)
        self.links = links(self.mtp_layers)
        self.shapes = {key: link.shape for key, link in self.links.items()}
        expected = {name: shape for link in links(stored_depths).values() for name, shape in link.their_shapes.items()}
        copies = mtp_copies(model.architecture, family, stored_depths).items()
        expected |= {copy: expected[original] for copy, original in copies if copy in files.shapes}
        copies = mtp_copies(model.architecture, family, self.mtp_layers).items()
        self._mtp_copies = {copy: original for copy, original in copies if copy in files.shapes}
        self._embedding, self._output = (renamed(name, family.renames) for name in (EMBEDDING, OUTPUT))
        self._has_tied_copy = self._output in files.shapes and self._output not in expected
        if self._has_tied_copy:
            expected[self._output] = expected[self._embedding]
        found = {name: shape for name, shape in files.shapes.items() if not name.endswith(RECOMPUTED)}
        # For a model without shared experts, transformers saves some with no elements.
        found = {name: shape for name, shape in found.items() if all(shape) or name in expected}
        if dropped := {name for name in found if name.startswith(family.dropped) and name not in expected}:
            beginnings = " and ".join(f"{each}*" for each in family.dropped if any(x.startswith(each) for x in dropped))
            warnings.warn(f"{beginnings} in {folder} are not read, and an export will lack them", stacklevel=2)
            found = {name: found[name] for name in found if name not in dropped}
        failure = f"The weights in {folder} are not those of its config.json"
        check_shapes(found, expected, failure, _OTHER_TENSORS)
        files.require_trainable(expected)

    def dtype(self, key: str) -> torch.dtype:
        dtypes = (DTYPE_OF_CODE[self.files.codes[name]] for name in self.links[key].their_shapes)
        return functools.reduce(torch.promote_types, dtypes)

    def read_into(self, key: str, box: Tensor, offset: Sequence[int]) -> Tensor:
        for name, region, view in self.links[key].overlaps(box, offset):
            read = functools.partial(self._read_region, region=region, dtype=box.dtype)
            view.copy_(values := read(name))
            if name == self._embedding and self._has_tied_copy and not torch.equal(values, read(self._output)):
                raise broken_tie(self.folder, self._output, self._embedding)
            for copy in [copy for copy, original in self._mtp_copies.items() if original == name]:
                if not torch.equal(values, read(copy)):
                    warnings.warn(f"{copy} in {self.folder} differs from {name}, which MTP uses here", stacklevel=2)
        self.files.release()
        return box

    def _read_region(self, name: str, region: tuple[slice, ...], dtype: torch.dtype) -> Tensor:
        """Files give only slices without a step."""
        values = self.files.read(name, tuple(slice(each.start, each.stop) for each in region), dtype)
        return values[tuple(slice(None, None, each.step) for each in region)]

    def read(self, key: str, dtype: torch.dtype) -> Tensor:
        return self.read_into(key, torch.empty(self.shapes[key], dtype=dtype), (0,) * len(self.shapes[key]))

    def fill(self, leaf: Any) -> Any:
        """Load one leaf of a sharded state dict in place."""
        if isinstance(leaf, ShardedTensorFactory):
            return leaf.data.detach().copy_(leaf.merge_fn(nesting.map_leaves(self.fill, leaf.build())))
        if isinstance(leaf, ShardedTensor):
            for box in boxes_of(leaf):
                self.read_into(leaf.key, box.data, box.offset)
            return leaf.data
        return leaf.unwrap() if isinstance(leaf, LocalNonpersistentObject) else leaf


def shards_of(tree: Any) -> Iterator[ShardedTensor]:
    for leaf in nesting.leaves(tree):
        if isinstance(leaf, ShardedTensorFactory):
            yield from shards_of(leaf.build())
        elif isinstance(leaf, ShardedTensor):
            yield leaf


def check_built(shards: Iterable[ShardedTensor], expected: Mapping[str, Shape], folder: str | Path) -> None:
    """The ranks together must hold just the `expected` tensors. All ranks must call it."""
    own = {shard.key: tuple(shard.global_shape) for shard in shards}
    check_shapes(
        {key: shape for shapes in ranks.gather_on_all(own) for key, shape in shapes.items()},
        expected,
        f"The model that was built is not the one in {folder}",
        "Build the standard GPT model, or name the weights that differ in the `ignore` of library.load_weights.",
    )


@torch.no_grad()
def load_weights(
    model_chunks: Sequence[Any], folder: str | Path, args: argparse.Namespace, ignore: tuple[str, ...] = ()
) -> None:
    """Fill this rank's chunks in place. All ranks must call it, and a failure on one is the same error on all.

    Weights whose global names begin with one of `ignore` stay as they are, and the model need not have them.
    """
    action = f"load the Hugging Face model {folder}"
    with ranks.together(action):
        source = FolderWeights(Path(folder), args)
        states = [base_entries(chunk.sharded_state_dict()) for chunk in model_chunks]
        if (depths := getattr(args, "mtp_num_layers", None) or 0) > source.mtp_layers:
            if not getattr(args, "perform_initialization", True):
                raise CheckpointError(f"{folder} lacks MTP layers, which would stay zero. Drop --no-initialization.")
            if lora_config_of(model_chunks):
                raise CheckpointError(
                    f"{folder} lacks MTP layers, which LoRA would leave random. Drop --mtp-num-layers."
                )
            warnings.warn(
                f"{folder} has {source.mtp_layers} MTP layers of {depths}; the rest start fresh", stacklevel=2
            )
            ignore += tuple(f"mtp.layers.{depth}." for depth in range(source.mtp_layers, depths))
        entries = [leaf for leaf in nesting.leaves(states) if not getattr(leaf, "key", "").startswith(ignore)]
        shards = list(shards_of(entries))
    check_built(shards, {key: shape for key, shape in source.shapes.items() if not key.startswith(ignore)}, folder)
    with ranks.together(action):
        nesting.map_leaves(source.fill, entries)


def write_checkpoint(folder: Path, args: argparse.Namespace, checkpoint_folder: Path) -> None:
    """Write the weights as a checkpoint, in one process. `dist_checkpointing.save` would need all of them at once."""
    from megatron_npu.core.dist_checkpointing import storage  # slow to import

    with ranks.reporting(f"convert {folder} to {checkpoint_folder}"):
        source = FolderWeights(folder, args)
        common = pickles.dumps({"args": args, "hugging_face_files": read_assets(folder)}, "the flags")
        tensors = {
            key: storage.StoredTensor(link.shape, source.dtype(key), [((0,) * len(link.shape), link.shape)])
            for key, link in source.links.items()
        }
        entries = (((key, origin), source.read(key, dtype)) for key, (_, dtype, [(origin, _)]) in tensors.items())
        directory.check_is_free(checkpoint_folder)
        directory.begin(checkpoint_folder)
        payload = checkpoint_folder / directory.payload_name(0)
        try:
            index = storage.build_index(tensors, [storage.write_payload(payload, entries)])
        except BaseException:
            payload.unlink(missing_ok=True)
            raise
        directory.publish(checkpoint_folder, {directory.COMMON: common, directory.INDEX: index})
