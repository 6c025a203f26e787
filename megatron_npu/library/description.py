"""Ties a model to the Hugging Face folder that describes it, and checks that the two compute the same function."""

import argparse
import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.core.transformer.multi_latent_attention import MLASelfAttention, latent_rotary_embedding
from megatron_npu.core.transformer.rotary_embedding import RotaryEmbedding
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.library.chunks import Model, gpt_models
from megatron_npu.training import hugging_face
from megatron_npu.training.flags.model import MODEL_DEFAULTS, architecture_of, core_transformer_config_from_args
from megatron_npu.training.flags.rope import with_one_rope_spelling
from megatron_npu.training.hugging_face.assets import CONFIG
from megatron_npu.training.hugging_face.config import ModelConfig

Folder = str | os.PathLike[str]
_ATTRIBUTE = "hugging_face_description"
# A config has several ways to say the same with these, so their effects are compared instead.
_COMPARED_BY_EFFECT: tuple[str, ...] = ("softmax_scale", "rope_", "rotary_base", "rotary_percent", "rotary_scaling_")
_COMPARED_BY_EFFECT += ("rotary_seq_len_", "max_position_embeddings", "mscale", "beta_")


@dataclasses.dataclass(frozen=True)
class Description:
    options: argparse.Namespace  # those of the model, by name
    files: Mapping[str, bytes]  # the folder's config, tokenizer and the like

    @property
    def config(self) -> ModelConfig:
        return ModelConfig.parse(self.files[CONFIG], os.path.join(self.options.load, CONFIG))

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.options)


def options_of_folder(folder: Folder, given: Mapping[str, Any]) -> argparse.Namespace:
    """The model's options as config.json sets them. The `given` ones must not contradict it."""
    if not (isinstance(folder, str | os.PathLike) and hugging_face.is_hugging_face_folder(os.fspath(folder))):
        raise ConfigError(
            f"{folder!r:.200} is not a folder with a {CONFIG}. Download a model of the Hub first, or make a folder "
            "from a checkpoint with `megatron-npu convert --to hf`"
        )
    values = MODEL_DEFAULTS | {"params_dtype": torch.float32, "notices": []} | dict(given)
    values |= {"tokenizer_model": None, "tokenizer_name_or_path": None}  # read if the folder has a tokenizer
    options = argparse.Namespace(**values, load=os.fspath(folder))
    hugging_face.apply_model_flags(options, set(given))
    return options


def _settings(config: Any) -> dict[str, Any]:
    settings = Architecture.of(config).settings()
    return {name: value for name, value in settings.items() if not name.startswith(_COMPARED_BY_EFFECT)}


def _rotary_embedding(config: Any, options: argparse.Namespace) -> RotaryEmbedding:
    scaling, interpolation = config.rope_scaling, config.rotary_seq_len_interpolation_factor
    if config.multi_latent_attention:
        return latent_rotary_embedding(config, scaling, interpolation)
    share, base = with_one_rope_spelling(options).rotary_percent, options.rotary_base
    return RotaryEmbedding(
        config.kv_channels, share, seq_len_interpolation_factor=interpolation, rotary_base=base, scaling=scaling
    )


def _rotates_alike(own: Any, wanted: RotaryEmbedding) -> bool:
    if not hasattr(own, "angles"):
        return False
    first, second = (rope.angles(1, 1, torch.device("cpu")) for rope in (own, wanted))
    is_close = first.shape == second.shape and torch.allclose(first, second, rtol=1e-5, atol=0)
    return is_close and math.isclose(own.magnitude, wanted.magnitude)


def _differences(chunk: GPTModel, options: argparse.Namespace) -> Iterator[tuple[str, Any, Any]]:
    """The name of a setting, the chunk's value and the folder's."""
    config: Any = core_transformer_config_from_args(options)
    own, wanted = _settings(chunk.config), _settings(config)
    own |= {
        "vocab_size": chunk.vocab_size,
        "share_embeddings_and_output_weights": chunk.share_embeddings_and_output_weights,
    }
    wanted |= {"vocab_size": options.padded_vocab_size}
    wanted |= {"share_embeddings_and_output_weights": not options.untie_embeddings_and_output_weights}
    yield from ((name, own.get(name), value) for name, value in wanted.items() if own.get(name) != value)

    if not _rotates_alike(rope := getattr(chunk, "rotary_pos_emb", None), needed := _rotary_embedding(config, options)):
        names = "width", "base", "interpolation", "scaling"
        first, second = (each and {name: getattr(each, name, None) for name in names} for each in (rope, needed))
        yield "RoPE", first, second
    width = config.qk_head_dim + config.qk_pos_emb_head_dim if config.multi_latent_attention else config.kv_channels
    scale = config.softmax_scale or (config.query_pre_attn_scalar or width) ** -0.5
    for module in chunk.modules():
        if isinstance(module, DotProductAttention | MLASelfAttention) and not math.isclose(module.softmax_scale, scale):
            yield "softmax_scale", module.softmax_scale, scale


def describe(model: Model, folder: Folder | None = None) -> Description:
    """From `folder`, which the model then remembers, or else from the last one. All ranks must call it."""
    chunks = gpt_models(model)
    if folder is None:
        if _ATTRIBUTE not in vars(chunks[0]):
            raise ConfigError(
                "this model has not been built or loaded from a Hugging Face folder, so its tensors have no names "
                f"there; give config_folder, a folder with the model's {CONFIG}"
            )
        return vars(chunks[0])[_ATTRIBUTE]
    with fail_together("compare the model with its config"):
        config = chunks[0].config
        options = options_of_folder(
            folder, {"noop_layers": config.features.noop_layers, "mtp_num_layers": config.mtp_num_layers}
        )
        options.perform_initialization = config.perform_initialization
        raise_config_problems(
            f"the model's {name} is {own}, but {os.path.join(folder, CONFIG)} needs {wanted}; change it, or use "
            "build_model"
            for chunk in chunks
            for name, own, wanted in _differences(chunk, options)
        )
        description = Description(options, hugging_face.read_assets(os.fspath(folder)))
    vars(chunks[0])[_ATTRIBUTE] = description
    return description
