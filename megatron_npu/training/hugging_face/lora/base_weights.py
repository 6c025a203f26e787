"""The frozen weights that a checkpoint of adapters has left out, as its run held them."""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from megatron_npu.core.parameters.adapter import is_factor
from megatron_npu.training.flags.model import architecture_of
from megatron_npu.training.hugging_face.assets import is_hugging_face_folder
from megatron_npu.training.hugging_face.loading import FolderWeights
from megatron_npu.training.hugging_face.lora.record import is_weight
from megatron_npu.training.hugging_face.lora.sources import layer_numbers, renumbered

_VOCABULARIES = ("embedding.word_embeddings.weight", "output_layer.weight")


class BaseWeights:
    """Lets one process read the base a tensor at a time, under the keys of the run with these `args`."""

    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        from megatron_npu.core.dist_checkpointing.loading import WholeTensors  # slow to import

        self._source = FolderWeights(folder, args) if is_hugging_face_folder(folder) else WholeTensors(folder)
        keys = {key: key for key in self._source.shapes if is_weight(key) and not is_factor(key)}
        self._keys = renumbered(keys, layer_numbers(keys), architecture_of(args).slots)
        self.shapes = {key: self._source.shapes[stored] for key, stored in self._keys.items()}
        for key in self.shapes.keys() & _VOCABULARIES:  # a run may pad its vocabulary otherwise
            self.shapes[key] = args.padded_vocab_size, *self.shapes[key][1:]
        self.dtypes = {key: torch.float32 if key.endswith(".expert_bias") else args.params_dtype for key in self.shapes}

    def read(self, key: str) -> Tensor:
        whole, rows = self._source.read(self._keys[key], self.dtypes[key]), self.shapes[key][0]
        if len(whole) >= rows:
            return whole[:rows]
        return torch.cat([whole, whole.new_zeros(rows - len(whole), *whole.shape[1:])])
