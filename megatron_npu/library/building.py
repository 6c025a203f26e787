"""Process groups, a model from a Hugging Face folder, and its optimizer."""

import argparse
import contextlib
import dataclasses
import functools
import math
import warnings
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch

from megatron_npu.core import device, parallel_state
from megatron_npu.core.distributed import DistributedDataParallelConfig
from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.lora import LoraConfig
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.optimizer import MegatronOptimizer, OptimizerConfig
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.runtime.job import join_job
from megatron_npu.core.runtime.rng import get_cuda_rng_tracker, model_parallel_cuda_manual_seed
from megatron_npu.core.runtime.stage_placement import VShapedPlacement
from megatron_npu.core.transformer.transformer_config import MLATransformerConfig
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.library.chunks import Model, trainable_chunks
from megatron_npu.library.description import Folder, describe, options_of_folder
from megatron_npu.library.loading import load_weights
from megatron_npu.options import misspelt
from megatron_npu.training.engines.megatron.model_setup import build_chunks, optimizer_for
from megatron_npu.training.flags.memory import note_idle_memory_flags
from megatron_npu.training.flags.model import MODEL_OPTIONS, check_model
from megatron_npu.training.flags.pairing import pairing_notices
from megatron_npu.training.flags.routing import derive_moe_flags
from megatron_npu.training.gpt import build_gpt
from megatron_npu.training.hugging_face.config import ModelConfig

_SEED = 1234
_FIELDS = {field.name for config in (MLATransformerConfig, FeatureConfig) for field in dataclasses.fields(config)}
_OPTIONS = {name: field for name, field in MODEL_OPTIONS.items() if name in _FIELDS}
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_KERNELS = ("use_flash_attn", "use_fused_rmsnorm", "use_fused_swiglu", "use_fused_rotary_pos_emb")
_DEFAULTS = dict.fromkeys(_KERNELS, True) | {
    "calculate_per_token_loss": True,
    # These would change the model in ways that the caller's loss does not ask for.
    "mtp_num_layers": None,
    "moe_router_bias_update_rate": 0.0,
}
_MOE_DEFAULTS = {"moe_grouped_gemm": True, "moe_token_dispatcher_type": "alltoall", "moe_permute_fusion": True}


def initialize(timeout_minutes: float = 30, **layout: Any) -> None:
    """Join the job that torchrun describes, or be a job of one rank, and create the process groups of a layout.

    `layout` takes the arguments of `parallel_state.initialize_model_parallel`.
    """
    join_job(timedelta(minutes=timeout_minutes))
    layout.setdefault("distributed_timeout_minutes", timeout_minutes)
    parallel_state.initialize_model_parallel(**layout)


def _present_layout() -> dict[str, Any]:
    topology, placement = parallel_state.get_topology(), parallel_state.get_stage_placement()
    return {
        "tensor_model_parallel_size": topology.tp,
        "pipeline_model_parallel_size": topology.pp,
        "virtual_pipeline_model_parallel_size": parallel_state.get_virtual_pipeline_model_parallel_world_size(),
        "context_parallel_size": topology.cp,
        "expert_model_parallel_size": topology.ep,
        "expert_tensor_parallel_size": parallel_state.get_group("etp").size,
        "schedules_method": "dualpipev" if isinstance(placement, VShapedPlacement) else None,
    }


def _unknown_options(given: Mapping[str, Any], known: Mapping[str, Any], configs: str) -> Iterator[str]:
    for name in given.keys() - known.keys():
        fix = f"did you mean {meant}?" if (meant := misspelt(name, known)) else f"use the options of {configs}"
        yield f"there is no option {name}; {fix}"


def _model_options(folder: Folder, dtype: torch.dtype | None, given: Mapping[str, Any]) -> argparse.Namespace:
    layout = _present_layout()
    raise_config_problems(
        [
            *_unknown_options(given, _OPTIONS | layout, "TransformerConfig and FeatureConfig that have a flag"),
            *(f"{name} follows the process groups; set the layout in initialize" for name in given if name in layout),
            *(f"{name} follows the argument dtype; set that instead" for name in given if name in ("bf16", "fp16")),
        ]
    )
    options = options_of_folder(folder, _DEFAULTS | layout | dict(given))
    config = ModelConfig.of_folder(folder).config  # type: ignore[arg-type]
    dtype = dtype or _DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")), torch.float32)
    if dtype not in _DTYPES.values():
        raise ConfigError(f"dtype is {dtype!r}; use torch.bfloat16, torch.float16 or torch.float32")
    defaults: dict[str, Any] = {"sequence_parallel": layout["tensor_model_parallel_size"] > 1}
    defaults |= {"indexer_loss_coeff": 0.0} if options.enable_dsa_indexer else {}
    vars(options).update(defaults | (_MOE_DEFAULTS if options.num_moe_experts else {}) | dict(given))
    vars(options).update(params_dtype=dtype, bf16=dtype == torch.bfloat16, fp16=dtype == torch.float16)
    # Micro-batches may differ in length, and their number is not known yet.
    vars(options).update(pad_to_seq_lengths=False, num_microbatches=math.inf, router_gating_in_fp32=False)
    options.notices += derive_moe_flags(options)
    check_model(options)
    options.notices += pairing_notices(options)
    note_idle_memory_flags(options)
    return options


@contextlib.contextmanager
def _seeded_alike() -> Iterator[None]:
    """Replicas must draw the same weights, also in a user's plain torch layers, whatever seed torch has on each."""
    tracker = get_cuda_rng_tracker()
    if not tracker.is_initialized():
        with device.generator_at(device.default_generator().get_state()):
            model_parallel_cuda_manual_seed(_SEED)
    seed = tracker.base_seed
    with device.generator_at(device.seeded_state(seed, "cpu"), "cpu"), device.generator_at(device.seeded_state(seed)):
        yield


@torch.inference_mode(False)
def build_model(
    folder: Folder,
    *,
    dtype: torch.dtype | None = None,
    load: bool = True,
    trainable: bool = True,
    lora: LoraConfig | None = None,
    ddp_config: DistributedDataParallelConfig | None = None,
    model_class: type[GPTModel] = GPTModel,
    layer_spec: Any = None,
    **options: Any,
) -> list[Any]:
    """This rank's chunks of the model in a Hugging Face folder, on the present layout. All ranks must call it.

    `options` are those of TransformerConfig and FeatureConfig. Without `load`, the weights are random.
    """
    if torch.distributed.is_initialized() and not parallel_state.model_parallel_is_initialized():
        raise ConfigError("there are no process groups for the model yet; call library.initialize first")
    with fail_together("read the model's config"):
        values = _model_options(folder, dtype, options)
    for notice in values.notices:
        warnings.warn(notice, stacklevel=3)  # past the decorator
    values.perform_initialization &= not load or bool(values.mtp_num_layers)
    values.gradient_accumulation_fusion &= trainable
    provider = functools.partial(build_gpt, values, layer_spec=layer_spec, model_class=model_class)
    ddp_config = ddp_config or DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
    with _seeded_alike():
        chunks = build_chunks(provider, lora, ddp_config if trainable else None, values.bf16 or values.fp16)
    for chunk in () if trainable else chunks:
        chunk.requires_grad_(False).eval()
    if load:
        load_weights(chunks, folder)
    else:
        describe(chunks, folder)
    return chunks


@torch.inference_mode(False)
def build_optimizer(model: Model, lr: float, **options: Any) -> MegatronOptimizer:
    """`options` are those of OptimizerConfig. The precision and the sharding follow the model."""
    chunks = trainable_chunks(model)
    fields = {field.name: field for field in dataclasses.fields(OptimizerConfig)}
    raise_config_problems(_unknown_options(options, fields, "OptimizerConfig"))
    of_model = {name: getattr(chunks[0].config, name) for name in ("bf16", "fp16", "params_dtype")}
    of_model["use_distributed_optimizer"] = chunks[0].ddp_config.use_distributed_optimizer
    return optimizer_for(chunks, OptimizerConfig(lr=lr, **of_model | options))
