"""The factor on the loss that keeps fp16 gradients from rounding to zero."""

from typing import Any

from megatron_npu.core.optimizer.optimizer_config import OptimizerConfig


class GradScaler:
    """Dynamic under fp16 without `loss_scale`, and otherwise constant. It lives on the host, equal on all ranks."""

    def __init__(self, config: OptimizerConfig) -> None:
        self.config, self.is_dynamic = config, config.has_dynamic_loss_scale
        self.scale = float(config.initial_loss_scale if self.is_dynamic else config.loss_scale or 1)
        self.clean_steps, self.overflows_left = 0, config.hysteresis

    def update(self, overflowed: bool) -> None:
        if not self.is_dynamic:
            return
        if overflowed:
            self.clean_steps, self.overflows_left = 0, self.overflows_left - 1
            if self.overflows_left <= 0:
                self.scale = max(self.scale / 2, self.config.min_loss_scale)
        elif self.clean_steps + 1 >= self.config.loss_scale_window:
            self.scale, self.clean_steps, self.overflows_left = self.scale * 2, 0, self.config.hysteresis
        else:
            self.clean_steps += 1

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "growth_tracker": self.clean_steps, "hysteresis_tracker": self.overflows_left}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scale = max(float(state_dict["scale"]), self.config.min_loss_scale)
        self.clean_steps, self.overflows_left = state_dict["growth_tracker"], state_dict["hysteresis_tracker"]
