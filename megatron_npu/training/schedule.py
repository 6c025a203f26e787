"""The learning-rate schedule that the flags describe."""

import argparse
from typing import Any

from megatron_npu.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron_npu.errors import ConfigError


def build_scheduler(optimizer: Any, args: argparse.Namespace) -> OptimizerParamScheduler:
    """The flags count steps, and the scheduler samples."""
    if args.lr_warmup_fraction is not None and args.lr_warmup_iters:
        raise ConfigError("--lr-warmup-fraction cannot be combined with --lr-warmup-iters; drop one of them")
    if args.use_checkpoint_opt_param_scheduler and args.override_opt_param_scheduler:
        raise ConfigError("--use-checkpoint-opt_param-scheduler contradicts --override-opt_param-scheduler; drop one")
    batch = args.global_batch_size
    decay = (args.lr_decay_iters or args.train_iters) * batch
    return OptimizerParamScheduler(
        optimizer,
        init_lr=args.lr_warmup_init,
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_warmup_steps=args.lr_warmup_fraction * decay if args.lr_warmup_fraction else args.lr_warmup_iters * batch,
        lr_decay_steps=decay,
        lr_decay_style=args.lr_decay_style,
        start_wd=args.weight_decay if args.start_weight_decay is None else args.start_weight_decay,
        end_wd=args.weight_decay if args.end_weight_decay is None else args.end_weight_decay,
        wd_incr_steps=args.train_iters * batch,
        wd_incr_style=args.weight_decay_incr_style,
        use_checkpoint_opt_param_scheduler=args.use_checkpoint_opt_param_scheduler,
        override_opt_param_scheduler=args.override_opt_param_scheduler,
        wsd_decay_steps=args.lr_wsd_decay_iters and args.lr_wsd_decay_iters * batch,
        lr_wsd_decay_style=args.lr_wsd_decay_style,
    )
