"""Reads a model's weights, without an optimizer or a run's progress, into the chunks of this rank."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.training import hugging_face
from megatron_npu.training.checkpointing.checkpointer import read_strictly
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.checkpointing.stored_flags import check_architecture
from megatron_npu.training.engines.megatron.layer_numbers import renumber_as_stored
from megatron_npu.training.engines.megatron.lora_state import LoraState, Models
from megatron_npu.training.flags.routing import routing_in_effect
from megatron_npu.training.utils import print_rank_0


def sharded_models(chunks: Sequence[Any]) -> Models:
    return {f"model{index}": chunk.sharded_state_dict() for index, chunk in enumerate(chunks)}


def models_to_load(chunks: Sequence[Any], args: argparse.Namespace, origin: Origin, is_same_run: bool) -> Models:
    """Under the checkpoint's names. It refuses a checkpoint of another model."""
    stored, is_ours = origin.common.get("args"), "hugging_face_files" in origin.common
    if not is_ours and isinstance(stored, argparse.Namespace):  # ours hold the routing that was in effect
        stored = argparse.Namespace(**vars(stored) | routing_in_effect(stored))
    for change in check_architecture(stored, args, f"the checkpoint {origin.folder}", is_same_run, is_ours):
        print_rank_0(f"warning: {change}")
    models = sharded_models(chunks)
    if args.noop_layers or getattr(stored, "noop_layers", None):
        renumber_as_stored(models, origin.folder)
    return models


def load_model(chunks: Sequence[Any], args: argparse.Namespace, folder: Path) -> None:
    """From a Hugging Face folder or one checkpoint, with its adapters or those of --lora-load. It is collective."""
    lora = LoraState(chunks, args)
    with ranks.together(f"read {folder}"):
        is_hugging_face = hugging_face.is_hugging_face_folder(folder)
        common = {} if is_hugging_face else dist_checkpointing.load_common_state_dict(folder)
    if is_hugging_face:
        hugging_face.load_weights(chunks, folder, args)
        lora.start_from(None)
        return
    origin = Origin(folder, common, is_resumed=False)
    request, _ = lora.request(origin, models_to_load(chunks, args, origin, is_same_run=False), is_same_run=False)
    loaded = read_strictly(request, folder)
    for index, chunk in enumerate(chunks):
        chunk.load_state_dict(loaded[f"model{index}"], strict=lora.loads_all)
    lora.finish_loading()
