"""All that an entry script gives to `pretrain` or `posttrain`, as one value."""

import argparse
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from megatron_npu.errors import ConfigError
from megatron_npu.training import gpt
from megatron_npu.training.arguments import ExtraArgsProvider
from megatron_npu.training.engines.megatron.engine import DatasetsProvider, MegatronEngine
from megatron_npu.training.engines.megatron.model_setup import ModelProvider
from megatron_npu.training.flags.own_flags import our_view
from megatron_npu.training.flags.stage import stage_of
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.tasks.task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """The defaults are the job of `megatron-npu pretrain`. A job of `posttrain` has no `forward_step`."""

    model_provider: ModelProvider = gpt.model_provider
    datasets_provider: DatasetsProvider = gpt.datasets_provider
    forward_step: Callable[..., Any] | None = gpt.forward_step
    task_provider: Callable[[], Task] | None = gpt.task_provider
    process_non_loss_data_func: None = None
    extra_args_provider: ExtraArgsProvider | None = None
    args_defaults: dict[str, Any] | None = None
    argv: Sequence[str] | None = None

    def initialize(self) -> argparse.Namespace:
        """Starts up this rank. Returns the settings as our own code reads them."""
        return our_view(initialize_megatron(self.extra_args_provider, self.args_defaults, self.argv))

    def uses_task(self, args: argparse.Namespace) -> bool:
        """Whether a task gives the data and the loss, in place of `datasets_provider` and `forward_step`."""
        return self.forward_step is None or stage_of(args) is not None

    def check(self, args: argparse.Namespace) -> None:
        if self.process_non_loss_data_func is not None:
            raise ConfigError("process_non_loss_data_func is not supported; report figures from the loss function")
        if self.uses_task(args) and self.task_provider is None:
            stage = stage_of(args)
            raise ConfigError(f"--stage {stage} needs a task, and this program pre-trains; use posttrain_gpt.py")

    def build_engine(self, args: argparse.Namespace) -> MegatronEngine:
        self.check(args)
        if self.task_provider and self.uses_task(args):
            return MegatronEngine.for_task(args, self.task_provider(), self.model_provider)
        assert self.forward_step is not None
        return MegatronEngine(args, self.datasets_provider, self.model_provider, self.forward_step)
