"""Checks the parsed flags against each other, and fills in the settings that follow from them."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch

from megatron_npu import limits
from megatron_npu.core.pipeline_parallel.orders import Schedule
from megatron_npu.core.runtime import hccl
from megatron_npu.core.runtime.topology import Topology, divisibility_problems
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import (
    above_level,
    bad_values,
    describe_switched_off,
    flag_of_name,
    from_flags,
    off_value,
    problems_of,
)
from megatron_npu.training.engines.batch_sizes import BatchSizes
from megatron_npu.training.engines.megatron.model_setup import check_optimizer_flags
from megatron_npu.training.engines.schedule import build_scheduler
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.flags.dualpipev import settle_dualpipev
from megatron_npu.training.flags.groups import FOREIGN_FLAGS, OPTION_GROUPS
from megatron_npu.training.flags.lengths import check_lengths
from megatron_npu.training.flags.lora import check_lora_flags
from megatron_npu.training.flags.memory import note_idle_memory_flags
from megatron_npu.training.flags.model import UPSTREAM_NAMES, check_model
from megatron_npu.training.flags.own_flags import our_view
from megatron_npu.training.flags.pairing import pairing_notices
from megatron_npu.training.flags.routing import derive_moe_flags
from megatron_npu.training.flags.stage import check_stage
from megatron_npu.training.metrics.profiling import ProfileFlags

_SIZES = ("num_layers", "hidden_size", "num_attention_heads")  # 0 until they are given
REQUIRED_OPTIONS = (*_SIZES, "seq_length", "micro_batch_size", "train_iters", "lr", "tokenizer_type")


def topology_from_args(args: argparse.Namespace) -> Topology:
    return Topology(
        args.world_size,
        tp=args.tensor_model_parallel_size,
        pp=args.pipeline_model_parallel_size,
        cp=args.context_parallel_size,
        ep=args.expert_model_parallel_size,
        expert_tp=args.expert_tensor_parallel_size,
    )


def validate_args(args: argparse.Namespace, world_size: int) -> None:
    """Fill in what follows from other flags, and report all that is wrong in one error. No path needs to exist."""
    args = our_view(args)
    args.world_size = world_size
    if args.skip_train:
        args.train_iters, args.lr = args.train_iters or (None if args.train_samples else 0), args.lr or args.min_lr
    missing, bad = _missing(args), bad_options(args)
    problems = [f"{flag_of_name(name)} is required; give it a value" for name in missing]
    problems += [*FOREIGN_FLAGS.refusals(args), *(problem for _, problem in bad)]
    if any(limits.past_limit(limits.limit_of(field.name), getattr(args, field.name)) for field, _ in bad):
        raise_config_problems(problems)
    for field, _ in bad:  # so that the rules between the other flags can still be checked
        setattr(args, field.name, field.default)
    if set(_missing(args)) - {"tokenizer_type"}:
        raise_config_problems(problems)

    if too_large := list(_product_problems(args)):
        raise_config_problems([*problems, *too_large])

    _derive(args)
    problems += problems_of(args, check_stage, _check_virtual_stages, _check_layout, _check_group_buffers, check_model)
    problems += problems_of(args, _check_schedule, check_optimizer_flags, check_lengths, check_lora_flags)
    problems += problems_of(args, *(functools.partial(from_flags, group) for group in (CheckpointFlags, ProfileFlags)))
    raise_config_problems([*problems, *_sequence_problems(args), *_data_problems(args)])
    _apply_optimization_level(args)
    args.notices += pairing_notices(args)
    note_idle_memory_flags(args)


def _missing(args: argparse.Namespace) -> list[str]:
    required = (name for name in REQUIRED_OPTIONS if not (name == "train_iters" and args.train_samples))
    return [name for name in required if getattr(args, name) is None or (name in _SIZES and not getattr(args, name))]


def bad_options(args: argparse.Namespace) -> list[tuple[dataclasses.Field[Any], str]]:
    missing = _missing(args)
    return [pair for group in OPTION_GROUPS for pair in bad_values(group, args) if pair[0].name not in missing]


def _product_problems(args: argparse.Namespace) -> Iterator[str]:
    batch = args.global_batch_size or args.micro_batch_size
    for limit, factors in (
        (limits.TOKENS_IN_MICRO_BATCH, {"--micro-batch-size": args.micro_batch_size, "--seq-length": args.seq_length}),
        (limits.SAMPLES, {"--train-iters": args.train_iters or 0, "--global-batch-size": batch}),
        (limits.SAMPLES, {"--eval-iters": args.eval_iters, "--global-batch-size": batch}),
    ):
        yield from limits.product_problems(limit, factors)


def _apply_optimization_level(args: argparse.Namespace) -> None:
    """Runs after the rules, so that a launch that is valid at one level is valid at every level."""
    level = args.optimization_level
    if off := {name: f for group in OPTION_GROUPS for name, f in above_level(group, level, args).items()}:
        vars(args).update({name: off_value(field) for name, field in off.items()})
        args.notices.append(describe_switched_off(level, off.values()))


def _derive(args: argparse.Namespace) -> None:
    args.notices = list(getattr(args, "parse_notices", ()))  # a program may have used the parser itself
    if args.noop_layers and args.num_layer_list:
        args.num_layer_list = None
        args.notices.append("--noop-layers cancels --num-layer-list")
    args.params_dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    args.max_position_embeddings = args.max_position_embeddings or args.seq_length
    if args.use_rotary_position_embeddings:
        args.position_embedding_type = "rope"
    if args.optimizer == "dist_muon":
        args.use_distributed_optimizer = True
    if args.recompute_activations:
        args.recompute_granularity = "selective"
    if args.ffn_hidden_size is None:
        args.ffn_hidden_size = max(8 * args.hidden_size // 3 // 64, 1) * 64 if args.swiglu else 4 * args.hidden_size
    for alias, name in UPSTREAM_NAMES.items():
        setattr(args, alias, getattr(args, name))
    args.notices += [*derive_moe_flags(args), *_difference_notices(args)]


def _difference_notices(args: argparse.Namespace) -> Iterator[str]:
    """Notices for flags that behave differently here than in Megatron or MindSpeed-LLM."""
    if args.save and args.ckpt_format != "torch_dist":
        yield f"--ckpt-format {args.ckpt_format} is read, but --save gets torch_dist, which loads on any layout"
    if args.attention_mask_type == "general":
        yield "--attention-mask-type general masks the same tokens as causal, so no square mask is built"
    if args.reset_position_ids and args.position_embedding_type == "rope" and not args.reset_attention_mask:
        yield (
            "--reset-position-ids does not restart RoPE's angles, as in Megatron and unlike in MindSpeed-LLM; "
            "with --reset-attention-mask the two agree"
        )
    if args.sliding_window and "sliding_window" not in getattr(args, "hugging_face_options", ()):
        yield "--sliding-window counts the query's own key, as transformers does; in MindSpeed-LLM it sees one more"
    if args.manual_gc_interval and not args.manual_gc:
        yield "--manual-gc-interval does nothing without --manual-gc"


def _check_virtual_stages(args: argparse.Namespace) -> None:
    size, chunks = args.num_layers_per_virtual_pipeline_stage, args.num_virtual_stages_per_pipeline_rank
    args.virtual_pipeline_model_parallel_size = None
    if size and chunks:
        raise ConfigError(
            "--num-layers-per-virtual-pipeline-stage and --num-virtual-stages-per-pipeline-rank set the same thing; "
            "give one of them"
        )
    if size:
        stage = "--pipeline-model-parallel-size x --num-layers-per-virtual-pipeline-stage"
        per_round = size * args.pipeline_model_parallel_size
        raise_config_problems(divisibility_problems("--num-layers", args.num_layers, stage, per_round))
        chunks = args.num_layers // per_round
    if chunks and chunks > 1:
        args.virtual_pipeline_model_parallel_size = chunks
    settle_dualpipev(args)


def _check_group_buffers(args: argparse.Namespace) -> None:
    if absent := hccl.absent_groups(args.hccl_group_buffer):
        args.notices.append(f"--hccl-group-buffer has no effect on {', '.join(absent)}: no such group is made here")


def _check_layout(args: argparse.Namespace) -> None:
    args.data_parallel_size = topology_from_args(args).dp
    per_round = args.micro_batch_size * args.data_parallel_size
    args.global_batch_size = args.global_batch_size or per_round
    if args.global_batch_size % per_round:
        raise ConfigError(
            f"--global-batch-size {args.global_batch_size} is not divisible by --micro-batch-size "
            f"{args.micro_batch_size} x {args.data_parallel_size} data-parallel ranks; use a multiple of {per_round}"
        )
    args.num_microbatches = args.global_batch_size // per_round
    if problem := limits.past_limit(limits.MICRO_BATCHES, args.num_microbatches):
        raise ConfigError(f"--global-batch-size / (--micro-batch-size x data-parallel ranks) {problem}")
    chunks, group_size = args.virtual_pipeline_model_parallel_size or 1, args.microbatch_group_size_per_vp_stage
    chunks = 1 if args.schedules_method else chunks  # DualPipeV takes any count
    (batches := BatchSizes.of(args)).require_multiples_of(per_round)
    for size in batches.sizes()[-1:] if chunks == 1 else batches.sizes():
        Schedule(args.pipeline_model_parallel_size, size // per_round, chunks, group_size)  # checks the count


def _check_schedule(args: argparse.Namespace) -> None:
    if args.global_batch_size is not None:
        if args.train_samples:
            steps = BatchSizes.of(args).steps_until(0, args.train_samples)
            if args.train_iters not in (None, steps):
                raise ConfigError("--train-iters and --train-samples both give the run's length; drop one of them")
            if not steps:
                raise ConfigError(f"--train-samples {args.train_samples} is less than one batch; raise it")
            args.train_iters = steps
        build_scheduler(argparse.Namespace(param_groups=[]), args)


def _sequence_problems(args: argparse.Namespace) -> Iterator[str]:
    if not args.add_position_embedding and args.position_embedding_type == "learned_absolute":
        yield "--no-position-embedding needs --position-embedding-type rope or none; set one of them"
    tp = args.tensor_model_parallel_size
    if args.seq_length > args.max_position_embeddings:
        yield f"--max-position-embeddings is {args.max_position_embeddings}; raise it to --seq-length {args.seq_length}"
    if (cp := args.context_parallel_size) > 1:
        yield from divisibility_problems("--seq-length", args.seq_length, "twice --context-parallel-size,", 2 * cp)
    if args.sequence_parallel:
        ranks = "--tensor-model-parallel-size" + (" x --context-parallel-size" if cp > 1 else "")
        yield from divisibility_problems("--seq-length", args.seq_length, ranks, tp * cp)
    elif args.num_moe_experts and tp > 1:
        yield "--num-experts with --tensor-model-parallel-size above 1 needs --sequence-parallel; add that flag"


def _data_problems(args: argparse.Namespace) -> Iterator[str]:
    has_files = any((args.data_path, args.train_data_path, args.valid_data_path, args.test_data_path))
    if args.mock_data and has_files:
        yield "--mock-data cannot be combined with a data path; drop one of them"
    elif not (args.mock_data or args.data_path or args.train_data_path):
        yield "there is no data to train on; give --data-path, --train-data-path or --mock-data"
    if args.save_interval and not args.save:
        args.notices.append("--save-interval does nothing without --save")
    if args.on_spike == "rollback" and (args.no_save_optim or not args.save):
        yield "--on-spike rollback needs a checkpoint with optimizer state; give --save, without --no-save-optim"
    if args.skip_train and not args.eval_iters:
        yield "--skip-train with --eval-iters 0 leaves nothing to do; raise --eval-iters"
