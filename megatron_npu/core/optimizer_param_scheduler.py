"""Learning rate and weight decay as functions of the samples seen."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from megatron_npu.errors import raise_config_problems

# The share of the way from the minimum to the maximum that is left at progress x.
_CURVES: dict[str, Callable[[float], float]] = {
    "linear": lambda x: 1 - x,
    "cosine": lambda x: (1 + math.cos(math.pi * x)) / 2,
    "exponential": lambda x: 2 * 0.5**x - 1,
}
SETTINGS = (
    *("init_lr", "max_lr", "min_lr", "lr_warmup_steps", "lr_decay_steps", "lr_decay_style"),
    *("start_wd", "end_wd", "wd_incr_steps", "wd_incr_style", "wsd_decay_steps", "lr_wsd_decay_style"),
)


class OptimizerParamScheduler:
    """Steps count samples. Loading takes the stored settings, unless `override_opt_param_scheduler` is set."""

    def __init__(
        self,
        optimizer: Any,
        init_lr: float,
        max_lr: float,
        min_lr: float,
        lr_warmup_steps: float,
        lr_decay_steps: int,
        lr_decay_style: str,
        start_wd: float,
        end_wd: float,
        wd_incr_steps: int,
        wd_incr_style: str,
        use_checkpoint_opt_param_scheduler: bool = True,
        override_opt_param_scheduler: bool = False,
        wsd_decay_steps: int | None = None,
        lr_wsd_decay_style: str | None = None,
    ) -> None:
        self.optimizer, self.num_steps = optimizer, 0
        self.init_lr, self.max_lr, self.min_lr = init_lr, max_lr, min_lr
        self.lr_warmup_steps, self.lr_decay_steps, self.lr_decay_style = lr_warmup_steps, lr_decay_steps, lr_decay_style
        self.start_wd, self.end_wd = start_wd, end_wd
        self.wd_incr_steps, self.wd_incr_style = wd_incr_steps, wd_incr_style
        self.wsd_decay_steps, self.lr_wsd_decay_style = wsd_decay_steps, lr_wsd_decay_style or "exponential"
        self.takes_stored_settings = use_checkpoint_opt_param_scheduler and not override_opt_param_scheduler
        raise_config_problems(self._problems())
        self.step(0)

    def _problems(self) -> Iterator[str]:
        if self.min_lr > self.max_lr:
            yield f"--min-lr {self.min_lr} is above --lr {self.max_lr}; lower it"
        if self.lr_decay_style not in (styles := ("constant", "linear", "cosine", "inverse-square-root", "WSD")):
            yield f"--lr-decay-style is {self.lr_decay_style!r}; use one of {', '.join(styles)}"
        if self.lr_decay_style == "WSD" and not (self.wsd_decay_steps and self.lr_wsd_decay_style in _CURVES):
            yield f"--lr-decay-style WSD needs --lr-wsd-decay-iters, and a style among {', '.join(_CURVES)}"
        if self.wd_incr_style not in ("constant", "linear", "cosine"):
            yield f"--weight-decay-incr-style is {self.wd_incr_style!r}; use constant, linear or cosine"
        elif self.wd_incr_style == "constant" and self.start_wd != self.end_wd:
            yield "--start-weight-decay and --end-weight-decay differ; set --weight-decay-incr-style linear or cosine"

    def get_lr(self, param_group: dict[str, Any] | None = None) -> float:
        peak, floor = (param_group or {}).get("max_lr", self.max_lr), (param_group or {}).get("min_lr", self.min_lr)
        now, warmup, end = self.num_steps, self.lr_warmup_steps, self.lr_decay_steps
        if warmup > 0 and now <= warmup:
            return self.init_lr + (peak - self.init_lr) * now / warmup
        if self.lr_decay_style == "constant":
            return peak
        if now > end:
            return floor
        if self.lr_decay_style == "inverse-square-root":
            return max(floor, peak * math.sqrt(max(warmup, 1) / max(now, 1)))
        curve, start = self.lr_decay_style, warmup
        if curve == "WSD":
            curve, start = self.lr_wsd_decay_style, end - (self.wsd_decay_steps or 0)
        return peak if now <= start else floor + _CURVES[curve]((now - start) / (end - start)) * (peak - floor)

    def get_wd(self) -> float:
        if self.wd_incr_style == "constant" or self.num_steps >= self.wd_incr_steps:
            return self.end_wd
        left = _CURVES[self.wd_incr_style](self.num_steps / self.wd_incr_steps)
        return self.start_wd + (1 - left) * (self.end_wd - self.start_wd)

    def step(self, increment: int) -> None:
        self.num_steps += increment
        for group in self.optimizer.param_groups:
            group["lr"] = self.get_lr(group) * group.get("lr_mult", 1.0)
            group["weight_decay"] = self.get_wd() * group.get("wd_mult", 1.0)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*SETTINGS, "num_steps")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for name in SETTINGS if self.takes_stored_settings else ():
            setattr(self, name, state_dict.get(name, getattr(self, name)))
        self.step(state_dict["num_steps"] - self.num_steps)
