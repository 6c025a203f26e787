"""Hugging Face models, in both directions. docs/hugging-face.md describes what is supported."""

from megatron_npu.training.hugging_face.assets import assets_for, is_hugging_face_folder, read_assets
from megatron_npu.training.hugging_face.config import apply_model_flags, check_exportable
from megatron_npu.training.hugging_face.exporting import export, export_adapters
from megatron_npu.training.hugging_face.loading import load_weights

__all__ = [
    "apply_model_flags",
    "assets_for",
    "check_exportable",
    "export",
    "export_adapters",
    "is_hugging_face_folder",
    "load_weights",
    "read_assets",
]
