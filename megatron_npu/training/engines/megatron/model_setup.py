"""This rank's model chunks and their optimizer, as the flags describe them."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from megatron_npu.core import device, dist_checkpointing, parallel_state
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.lora import LoraConfig
from megatron_npu.core.lora.loading import needed_rank
from megatron_npu.core.lora.transform import add_adapters, check_targets
from megatron_npu.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron_npu.core.optimizer.building import optimizer_problems
from megatron_npu.core.optimizer.optimizer_config import MUON_OPTIONS
from megatron_npu.core.transformer.module import Float16Module
from megatron_npu.core.utils import get_model_config
from megatron_npu.errors import raise_config_problems
from megatron_npu.options import flags_of, from_flags, options_of
from megatron_npu.training.checkpointing.stored_flags import checkpoint_in
from megatron_npu.training.hugging_face.lora.record import LoraRecord
from megatron_npu.training.hugging_face.lora.sources import adapters_in_checkpoint, open_adapters

ModelProvider = Callable[..., torch.nn.Module]


def ddp_config_from_args(args: argparse.Namespace) -> DistributedDataParallelConfig:
    return from_flags(DistributedDataParallelConfig, args, grad_reduce_in_fp32=not args.o2_gradient)


def optimizer_config_from_args(args: argparse.Namespace) -> OptimizerConfig:
    shared = ("bf16", "fp16", "params_dtype", "use_distributed_optimizer")
    return from_flags(OptimizerConfig, args, **{name: getattr(args, name) for name in shared})


def check_optimizer_flags(args: argparse.Namespace) -> None:
    """Raises, before anything is built, what building the wrapper and the optimizer would."""
    config, features = optimizer_config_from_args(args), from_flags(FeatureConfig, args)
    raise_config_problems(optimizer_problems(config, ddp_config_from_args(args), features))
    args.notices += _unused_flags(args, config)
    if args.o2_gradient and args.gemm_gradient_accumulation_fusion:
        args.gemm_gradient_accumulation_fusion = False
        args.notices.append("--o2-gradient turns off --gemm-gradient-accumulation-fusion, which adds into fp32")
    if args.o2_optimizer and args.optimizer != "sgd" and args.adam_beta2 > 1 - 2**-8:
        args.notices.append(
            f"--o2-optimizer rounds away most of the decay of --adam-beta2 {args.adam_beta2}; 0.99 or less is safe"
        )
    if config.is_muon and config.muon_tp_mode == "distributed":
        args.notices.append("--muon-tp-mode distributed runs as duplicated, with equal results and no repeated work")
    if config.is_muon and config.muon_tp_mode == "blockwise":
        args.notices.append("--muon-tp-mode blockwise makes the result depend on the tensor-parallel sizes")


def _unused_flags(args: argparse.Namespace, config: OptimizerConfig) -> Iterator[str]:
    scaling = ("initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
    needs = [
        (scaling, config.has_dynamic_loss_scale, "a dynamic loss scale (--fp16 without --loss-scale)"),
        (("adam_beta1", "adam_beta2", "adam_eps", "optimizer_selection"), args.optimizer != "sgd", "--optimizer adam"),
        (("o2_optimizer",), args.optimizer != "sgd", "--optimizer adam"),
        (MUON_OPTIONS, config.is_muon, "--optimizer muon"),
        (("sgd_momentum",), args.optimizer == "sgd", "--optimizer sgd"),
        (("ema_decay",), args.optimizer_selection == "fused_ema_adamw", "--optimizer-selection fused_ema_adamw"),
        (("swap_optimizer_times",), args.swap_optimizer, "--swap-optimizer"),
    ]
    fields = [field for group in (OptimizerConfig, FeatureConfig) for field, _ in options_of(group)]
    given = {field.name: flags_of(field)[0] for field in fields if getattr(args, field.name) != field.default}
    for names, is_used, need in needs:
        if not is_used and (flags := [given[name] for name in names if name in given]):
            yield f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect without {need}"


def _rank_to_load(args: argparse.Namespace, config: LoraConfig) -> int:
    """The rank that the adapters which the run will load need."""
    saved = checkpoint_in(args.save, args.ckpt_step)
    folder = saved or checkpoint_in(args.load, args.ckpt_step)
    common = {} if folder is None else dist_checkpointing.load_common_state_dict(folder)
    if saved and "progress" in common:
        return record.config.rank if (record := LoraRecord.of(common)) else 0
    if args.lora_load:
        return needed_rank(open_adapters(args.lora_load, args)[0], config)
    return 0 if folder is None else needed_rank(adapters_in_checkpoint(folder, common, args), config)


def lora_config_from_args(args: argparse.Namespace) -> LoraConfig | None:
    """None without LoRA. All ranks must call it."""
    if not args.lora_target_modules:
        return None
    config = from_flags(LoraConfig, args)
    if not (args.save or args.load):
        return config
    rank = ranks.compute_on_first("read the adapters", lambda: _rank_to_load(args, config))
    return dataclasses.replace(config, least_rank=rank)


def build_model(model_provider: ModelProvider, args: argparse.Namespace) -> list[DistributedDataParallel]:
    return build_chunks(model_provider, lora_config_from_args(args), ddp_config_from_args(args), args.bf16 or args.fp16)


def build_chunks(
    model_provider: ModelProvider,
    lora: LoraConfig | None,
    ddp_config: DistributedDataParallelConfig | None,
    is_16_bit: bool,
) -> list[Any]:
    """One chunk for each virtual stage, on the device and with any adapters. With a `ddp_config` they are wrapped."""
    is_real = torch.get_default_device().type != "meta"  # `plan` uses no memory
    chunks, count = [], parallel_state.get_virtual_pipeline_model_parallel_world_size()
    for index in range(count) if count else [None]:
        parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
        module = model_provider(pre_process=first, post_process=last)
        if is_real:
            module.to(device.current_device())
        if lora:
            add_adapters(module, lora)
        config = get_model_config(module)
        if is_16_bit:
            module = Float16Module(config, module)
        chunks.append(DistributedDataParallel(config, ddp_config, module) if ddp_config else module)
    if lora and is_real:  # `plan` has no other ranks to ask, and checks the stages together
        check_targets(chunks, lora)
    return chunks


def build_optimizer(model: list[DistributedDataParallel], args: argparse.Namespace) -> MegatronOptimizer:
    return optimizer_for(model, optimizer_config_from_args(args))


def optimizer_for(model: list[DistributedDataParallel], optimizer_config: OptimizerConfig) -> MegatronOptimizer:
    """Also tells the schedule, through the chunks' configs, how to scale the loss and finish the gradients."""
    optimizer = get_megatron_optimizer(optimizer_config, model)
    for config in map(get_model_config, model):
        config.finalize_model_grads_func, config.grad_scale_func = finalize_model_grads, optimizer.scale_loss
    return optimizer
