"""Finds the Hugging Face model and its tokenizer, and puts the model under the engine."""

import contextlib
import copy
import dataclasses
import functools
import os
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing import directory
from megatron_npu.core.dist_checkpointing.weight_files import broken_tie, is_dequantised_on_reading
from megatron_npu.core.fsdp2 import (
    EPPlanConfig,
    FSDPPlanConfig,
    ParallelEngine,
    ParallelEngineConfig,
    QuantizeConfig,
    TPPlanConfig,
)
from megatron_npu.core.fsdp2.quantization import quantization_problems
from megatron_npu.core.fsdp2.stored_weights import StoredWeights
from megatron_npu.core.fsdp2.structure import parameter_names
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import CheckpointError, ConfigError, named, raise_config_problems
from megatron_npu.installation import check_torch_npu_for_transformers, require_version
from megatron_npu.limits import check_config_file
from megatron_npu.training.checkpointing.folders import TRACKER
from megatron_npu.training.flags.fsdp2 import ModelSettings, Settings
from megatron_npu.training.hugging_face.assets import CONFIG, has_tokenizer
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())


def config_like(config: Any, text: bytes) -> Any:
    """Parse `text` as a config of the same class. It goes through a file, as only that way reads infinite values."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG).write_bytes(text)
        return type(config).from_pretrained(folder)


class Pretrained:
    """The folder that the keys name. Nothing is downloaded."""

    least_rank = 0  # of LoRA's adapters, to hold those that the run will load

    def __init__(self, keys: ModelSettings) -> None:
        check_torch_npu_for_transformers()
        try:
            import transformers
            from huggingface_hub import try_to_load_from_cache
        except ImportError as error:
            raise ConfigError(f"fsdp2 needs transformers ({error}); run: pip install 'megatron-npu[hf]'") from None
        require_version(transformers, "fsdp2")
        self.keys, self._models, name = keys, transformers.AutoModelForCausalLM, keys.model_name_or_path
        try:
            found = os.path.join(name, CONFIG) if os.path.exists(name) else try_to_load_from_cache(name, CONFIG)
        except ValueError:  # not the name of a repository
            found = None
        if not isinstance(found, str) or not os.path.isfile(found):
            key = named("model.model_name_or_path")
            if any(Path(name, place).exists() for place in (TRACKER, f"checkpoints/{TRACKER}", directory.MARKER)):
                raise ConfigError(
                    f"{key} is {name}, which holds a checkpoint. Run `megatron-npu convert "
                    f"--load-dir {shlex.quote(name)} --save-dir NEW --to hf`, and use NEW"
                )
            raise ConfigError(
                f"{key} is {name}, which is neither a folder with a {CONFIG} nor in the Hugging "
                f"Face cache; fix the path, or run: hf download {name}"
            )
        self.folder = Path(found).parent
        check_config_file(found)
        try:
            self.config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=keys.trust_remote_code)
        except Exception as error:  # a config's checks raise errors of many kinds
            needs_trust = "trust_remote_code" in str(error)
            hint = f"set {named('model.trust_remote_code')}" if needs_trust else "correct the file"
            raise ConfigError(f"transformers cannot read {found}: {_one_line(error)}; {hint}") from None
        # The model is built without it, since FP8 and MXFP4 are dequantised as they are read.
        quantization = vars(self.config).pop("quantization_config", None)
        if quantization and not is_dequantised_on_reading(quantization):
            raise ConfigError(f"{found} describes quantised weights, which cannot be trained; use a bf16 copy")

    def tokenizer(self, is_needed: bool) -> HuggingFaceTokenizer | None:
        if not (is_needed or self.keys.tokenizer_name_or_path or has_tokenizer(self.folder)):
            return None
        return HuggingFaceTokenizer(self.keys.tokenizer_name_or_path or str(self.folder), self.keys.trust_remote_code)

    def on_meta(self) -> Any:
        try:
            with torch.device("meta"):
                return self._models.from_config(
                    copy.deepcopy(self.config), dtype=torch.float32, trust_remote_code=self.keys.trust_remote_code
                )
        except Exception as error:  # a model's constructor raises errors of many kinds
            raise ConfigError(
                f"{self.folder}, a {self.config.model_type}, is no causal language model that transformers can build: "
                f"{_one_line(error)[:200]}"
            ) from error

    @functools.cached_property
    def weights(self) -> StoredWeights | None:
        """The folder's weights, which fit the model. None for a run from scratch."""
        if self.keys.train_from_scratch:
            return None
        model = self.on_meta()
        try:
            weights = StoredWeights(self.folder, model)
        except FileNotFoundError:
            raise CheckpointError(
                f"{self.folder} has no weights; download them, or set model.train_from_scratch"
            ) from None
        if not weights.layout.sources:
            raise CheckpointError(f"{self.folder} has none of the weights of a {type(model).__name__}; check the path")
        self._require(weights.layout.missing, weights.layout.unexpected())
        return weights

    def _require(self, missing: Sequence[str], unexpected: Sequence[str]) -> None:
        if missing and not self.keys.allow_missing_weights:
            others = f", and has {len(unexpected)} unknown ones, such as {unexpected[0]}" if unexpected else ""
            raise CheckpointError(
                f"{self.folder} lacks {len(missing)} weights, such as {missing[0]}{others}; copy it again, or set "
                "model.allow_missing_weights to start them at random"
            )

    def loaded(self) -> Any:
        from transformers import logging

        logging.disable_progress_bar()  # or each rank would draw one
        try:
            model, report = self._models.from_pretrained(
                self.folder,
                dtype=torch.float32,
                trust_remote_code=self.keys.trust_remote_code,
                output_loading_info=True,
            )
        except Exception as error:  # a damaged file can raise almost anything
            raise CheckpointError(
                f"transformers cannot load {self.folder}: {_one_line(error)[:400]}; download the weights again, or "
                "set model.train_from_scratch"
            ) from None
        self._require(sorted(report["missing_keys"]), sorted(report["unexpected_keys"]))
        for first, *others in parameter_names(self.on_meta()).values():  # transformers unties weights that differ
            if untied := [name for name in others if model.get_parameter(name) is not model.get_parameter(first)]:
                raise broken_tie(self.folder, untied[0], first)
        return model


def engine_config(settings: Settings) -> ParallelEngineConfig:
    model, parallel = settings.model, settings.parallel
    config = ParallelEngineConfig(
        fully_shard_parallel_size=parallel.fsdp_size,
        fsdp_plan=FSDPPlanConfig(
            ignored_modules=parallel.ignored_modules,
            apply_modules={pattern: {} for pattern in parallel.fsdp_modules} if parallel.fsdp_modules else None,
            param_dtype=parallel.param_dtype,
            reduce_dtype=parallel.reduce_dtype,
            num_to_forward_prefetch=parallel.num_to_forward_prefetch,
            num_to_backward_prefetch=parallel.num_to_backward_prefetch,
            reshard_after_forward=parallel.reshard_after_forward,
        ),
        tensor_parallel_size=parallel.tp_size,
        tp_plan=TPPlanConfig(colwise_parallel=parallel.tp_colwise, rowwise_parallel=parallel.tp_rowwise),
        context_parallel_size=parallel.cp_size,
        context_parallel_type=parallel.cp_type,
        expert_parallel_size=parallel.ep_size,
        expert_fully_shard_parallel_size=parallel.ep_fsdp_size,
        ep_plan=EPPlanConfig(
            apply_modules=parallel.ep_modules,
            dispatcher=parallel.ep_dispatcher,
            apply_efsdp_modules=parallel.ep_fsdp_modules,
        ),
        recompute=parallel.recompute,
        recompute_plan=parallel.recompute_modules or [],
        quantization_plan=QuantizeConfig(
            quant_format=model.quant_format,
            quant_recipe=model.quant_recipe,
            block_size=model.quant_block_size,
            quant_apply_modules=model.quant_apply_modules,
            quant_ignored_modules=model.quant_ignored_modules,
            converters=model.converters,
        ),
        use_fused_rmsnorm=settings.optimization.use_fused_rmsnorm,
        use_flash_attn=settings.optimization.use_flash_attn,
        lora_plan=model.lora_config(),
    )
    raise_config_problems(quantization_problems(config.quantization_plan) if model.quant_recipe else ())
    return config


def build_engine(config: ParallelEngineConfig, pretrained: Pretrained, seed: int) -> ParallelEngine:
    """New and dequantised weights go through `meta`, so that `init_model_with_meta_device` cannot change them."""
    with fail_together():
        weights = pretrained.weights
        is_meta = weights is None or weights.files.dequantised or pretrained.keys.init_model_with_meta_device
        torch.manual_seed(seed)
        model = pretrained.on_meta() if is_meta else pretrained.loaded()
    if config.lora_plan:
        lora = dataclasses.replace(config.lora_plan, least_rank=pretrained.least_rank)
        config = dataclasses.replace(config, lora_plan=lora)
    path = weights.folder if weights and is_meta else None
    return ParallelEngine(config, model, "meta" if is_meta else "cpu", path).train()


def class_name(engine: ParallelEngine) -> str:
    """As transformers has it, before FSDP made a subclass."""
    return type(engine.model).__name__.removeprefix("FSDP")


@contextlib.contextmanager
def refusing_sharded_reads(engine: ParallelEngine) -> Iterator[None]:
    """Explain the error of a model that reads a module's weights outside its call, when FSDP has not gathered them."""
    try:
        yield
    except RuntimeError as error:
        if "mixed torch.Tensor and DTensor" not in str(error):
            raise
        raise ConfigError(
            f"{class_name(engine)} uses a module's weights without calling that module, so FSDP cannot shard it. If "
            f"parallel.fsdp_modules names such a module, take it out; if not, use another model ({_one_line(error)})"
        ) from error


@torch.no_grad()
def require_packing_support(engine: ParallelEngine) -> None:
    """Runs a trial: a recurrent layer, or a mask that overlooks `position_ids`, carries one record into the next."""
    records = torch.arange(3, 15, device=device.current_device()).view(3, 4)
    ids = torch.cat([records[:2], records[2].expand(2, 4)], 1)  # different first records, the same second
    places = torch.arange(8, device=ids.device).expand(2, 8)
    packed, counted, own = (
        engine.eval()(input_ids=ids, **inputs).logits[:, 4:].float()
        for inputs in ({"position_ids": places % 4}, {"position_ids": places}, {})
    )
    apart, joined = (end.diff(dim=0).norm() for end in (packed, counted))
    engine.train()
    with fail_together():
        if apart > 0.05 * joined:
            raise ConfigError("this model lets packed records see each other; set data.packing to false")
        if (counted - own).norm() > 0.05 * own.norm():
            raise ConfigError("this model does not count positions from 0, as packing does; set data.packing to false")
