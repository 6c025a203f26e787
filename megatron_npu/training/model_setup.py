"""This rank's model chunks and their optimizer, as the flags describe them."""

import argparse
from collections.abc import Callable

import torch

from megatron_npu.core import device, parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.optimizer import MegatronOptimizer, OptimizerConfig, get_megatron_optimizer
from megatron_npu.core.transformer.module import Float16Module
from megatron_npu.core.utils import get_model_config
from megatron_npu.options import from_flags

ModelProvider = Callable[..., torch.nn.Module]


def ddp_config_from_args(args: argparse.Namespace) -> DistributedDataParallelConfig:
    return from_flags(DistributedDataParallelConfig, args, grad_reduce_in_fp32=True)


def optimizer_config_from_args(args: argparse.Namespace) -> OptimizerConfig:
    shared = ("bf16", "fp16", "params_dtype", "use_distributed_optimizer")
    return from_flags(OptimizerConfig, args, **{name: getattr(args, name) for name in shared})


def check_optimizer_flags(args: argparse.Namespace) -> None:
    """Raises, before anything is built, what building the wrapper and the optimizer would."""
    ddp_config_from_args(args)
    optimizer_config_from_args(args)


def build_model(model_provider: ModelProvider, args: argparse.Namespace) -> list[DistributedDataParallel]:
    """One chunk for each virtual stage, on the device and wrapped."""
    chunks, count = [], parallel_state.get_virtual_pipeline_model_parallel_world_size()
    for index in range(count) if count else [None]:
        parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
        module = model_provider(pre_process=first, post_process=last).to(device.current_device())
        config = get_model_config(module)
        if args.bf16 or args.fp16:
            module = Float16Module(config, module)
        chunks.append(DistributedDataParallel(config, ddp_config_from_args(args), module))
    return chunks


def build_optimizer(model: list[DistributedDataParallel], args: argparse.Namespace) -> MegatronOptimizer:
    """Also tells the schedule, through the chunks' configs, how to scale the loss and finish the gradients."""
    optimizer = get_megatron_optimizer(optimizer_config_from_args(args), model)
    for config in map(get_model_config, model):
        config.finalize_model_grads_func, config.grad_scale_func = finalize_model_grads, optimizer.scale_loss
    return optimizer
