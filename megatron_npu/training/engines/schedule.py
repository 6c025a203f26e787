"""The learning-rate schedule that the flags describe."""

import argparse
import math
from typing import Any

from megatron_npu.core.optimizer_param_scheduler import SETTINGS, OptimizerParamScheduler
from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import flag_of_name

_IN_SAMPLES = ("num_steps", "lr_warmup_steps", "lr_decay_steps", "wd_incr_steps", "wsd_decay_steps")


def _lengths(args: argparse.Namespace) -> dict[str, int]:
    """The schedule's lengths in samples, or 0 if not given. The flags must use the unit of the run's length."""
    unit, other, scale = ("samples", "iters", 1) if args.train_samples else ("iters", "samples", args.global_batch_size)
    names = ("lr_decay", "lr_warmup", "lr_wsd_decay")
    raise_config_problems(
        f"{flag_of_name(f'{name}_{other}')} does not go with --train-{unit}; use {flag_of_name(f'{name}_{unit}')}"
        for name in names
        if getattr(args, f"{name}_{other}")
    )
    if args.lr_warmup_fraction is not None and getattr(args, f"lr_warmup_{unit}"):
        raise ConfigError(f"--lr-warmup-fraction cannot be combined with --lr-warmup-{unit}; drop one of them")
    return {name: (getattr(args, f"{name}_{unit}") or 0) * scale for name in ("train", *names)}


def build_scheduler(optimizer: Any, args: argparse.Namespace) -> OptimizerParamScheduler:
    """The scheduler counts samples."""
    if args.use_checkpoint_opt_param_scheduler and args.override_opt_param_scheduler:
        raise ConfigError("--use-checkpoint-opt_param-scheduler contradicts --override-opt_param-scheduler; drop one")
    lengths = _lengths(args)
    decay = lengths["lr_decay"] or lengths["train"]
    return OptimizerParamScheduler(
        optimizer,
        init_lr=args.lr_warmup_init,
        max_lr=args.lr,
        min_lr=args.min_lr,
        lr_warmup_steps=args.lr_warmup_fraction * decay if args.lr_warmup_fraction else lengths["lr_warmup"],
        lr_decay_steps=decay,
        lr_decay_style=args.lr_decay_style,
        start_wd=args.weight_decay if args.start_weight_decay is None else args.start_weight_decay,
        end_wd=args.weight_decay if args.end_weight_decay is None else args.end_weight_decay,
        wd_incr_steps=lengths["train"],
        wd_incr_style=args.weight_decay_incr_style,
        use_checkpoint_opt_param_scheduler=args.use_checkpoint_opt_param_scheduler,
        override_opt_param_scheduler=args.override_opt_param_scheduler,
        wsd_decay_steps=lengths["lr_wsd_decay"] or None,
        lr_wsd_decay_style=args.lr_wsd_decay_style,
    )


def resume_scheduler(
    scheduler: OptimizerParamScheduler, state: dict[str, Any], stored_args: Any, iteration: int, batch: int | None
) -> list[str]:
    """Go on from the same iteration of the schedule, also at another batch size. Returns the settings that differ.

    `batch` is None if the flags give the schedule in samples. The run then keeps its place in samples.
    """
    if batch and not (scheduler.takes_stored_settings and getattr(stored_args, "train_samples", None)):
        stored_batch = getattr(stored_args, "global_batch_size", None) or batch
        state = state | {name: _rescaled(state[name], batch, stored_batch) for name in _IN_SAMPLES if state.get(name)}
        if not scheduler.takes_stored_settings:  # an earlier, larger batch may have carried the count too far
            state["num_steps"] = min(state["num_steps"], iteration * batch)
    scheduler.load_state_dict(state)
    settings = [(name, state[name], getattr(scheduler, name)) for name in SETTINGS if name in state]
    return [_change(name, before, now, batch or 1) for name, before, now in settings if not _is_same(before, now)]


def _rescaled(samples: float, batch: int, stored_batch: int) -> float:
    whole, rest = divmod(samples * batch, stored_batch)
    return samples if batch == stored_batch else samples * batch / stored_batch if rest else whole


def _is_same(before: Any, now: Any) -> bool:
    return before == now or (isinstance(before, float) and isinstance(now, float) and math.isclose(before, now))


def _change(name: str, before: Any, now: Any, batch: int) -> str:
    if name in _IN_SAMPLES:
        before, now = (f"{(samples or 0) / batch:.10g}" for samples in (before, now))
    return f"{name} {before} -> {now}"
