"""Start-up: flags, device, process groups, tokenizer and seeds."""

import argparse
import os
import random
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from megatron_npu.core import device, parallel_state
from megatron_npu.core.runtime import hccl
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.core.runtime.groups import GroupOptions
from megatron_npu.core.runtime.job import join_job
from megatron_npu.core.runtime.rng import model_parallel_cuda_manual_seed
from megatron_npu.training.arguments import ExtraArgsProvider, parse_args, validate_args
from megatron_npu.training.flags.pairing import asks_for_pairs
from megatron_npu.training.global_vars import set_global_variables
from megatron_npu.training.handover import refuse_own_start_up
from megatron_npu.training.tokenizer import build_tokenizer


def initialize_distributed(timeout_minutes: float = 10, local_rank: int | None = None) -> None:
    """Join the job that torchrun describes, or be a job of one rank. Keeps a process group that already exists."""
    join_job(timedelta(minutes=timeout_minutes), local_rank)


def _world_size() -> int:
    if dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def initialize_megatron(
    extra_args_provider: ExtraArgsProvider | None = None,
    args_defaults: dict[str, Any] | None = None,
    argv: Sequence[str] | None = None,
) -> argparse.Namespace:
    refuse_own_start_up()
    args = parse_args(extra_args_provider, args_defaults, argv)
    validate_args(args, _world_size())
    if args.deterministic_mode:
        device.use_deterministic_kernels()
    join_job(timedelta(minutes=args.distributed_timeout_minutes), args.local_rank, world_buffer(args))
    args.rank = dist.get_rank()
    if args.distributed_backend == "gloo" and (backend := device.distributed_backend()) != "gloo":
        args.notices.append(f"--distributed-backend gloo runs as {backend}; MEGATRON_NPU_DEVICE=cpu trains on the CPU")
    if args.hccl_group_buffer and device.distributed_backend() != "hccl":
        args.notices.append("--hccl-group-buffer has no effect without an NPU")
    initialize_groups(args)
    with fail_together():
        tokenizer = build_tokenizer(args)
    set_vocab_size(args, tokenizer.vocab_size)
    set_global_variables(args, tokenizer)
    set_seeds(args.seed)
    return args


def world_buffer(args: argparse.Namespace) -> int:
    """The HCCL buffer of the group of all ranks, in MB. That group carries only norms, counts and flags."""
    return hccl.buffer_sizes(args.hccl_group_buffer).get(hccl.WORLD) or hccl.small_buffer()


def group_options(args: argparse.Namespace) -> GroupOptions:
    return GroupOptions(
        args.hccl_group_buffer,
        overlaps_data_parallel=args.overlap_grad_reduce or args.overlap_param_gather,
        expert_tp_ep_carries_tokens=args.moe_token_dispatcher_type == "allgather" or args.moe_tp_extend_ep,
        pairs_passes=bool(asks_for_pairs(args)) and args.moe_alltoall_overlap_comm,
    )


def initialize_groups(args: argparse.Namespace) -> None:
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        args.virtual_pipeline_model_parallel_size,
        context_parallel_size=args.context_parallel_size,
        expert_model_parallel_size=args.expert_model_parallel_size,
        expert_tensor_parallel_size=args.expert_tensor_parallel_size,
        distributed_timeout_minutes=args.distributed_timeout_minutes,
        group_options=group_options(args),
        v_shaped_pipeline=bool(args.schedules_method),
    )


def set_vocab_size(args: argparse.Namespace, tokenizer_size: int) -> None:
    # Ids must come from the tokenizer, unless the user has asked for an embedding of another size.
    args.data_vocab_size = args.padded_vocab_size or tokenizer_size
    # Megatron rounds by TP as well. Here those extra rows would make the loss depend on the layout.
    multiple = args.make_vocab_size_divisible_by
    args.padded_vocab_size = args.padded_vocab_size or -(-tokenizer_size // multiple) * multiple


def set_seeds(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    model_parallel_cuda_manual_seed(seed)
