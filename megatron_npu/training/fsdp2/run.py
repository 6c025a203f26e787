"""A run: its engine, optimizer, data and progress, and one step of training."""

import dataclasses
import math

import torch
from torch import Tensor

from megatron_npu.core import collectives, device, job, watchdog
from megatron_npu.core.agreement import fail_together
from megatron_npu.core.fsdp2.parallel_state import mesh_sizes
from megatron_npu.core.optimizer.adamw import AdamW
from megatron_npu.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron_npu.core.rng import derive_seed
from megatron_npu.errors import ConfigError, DivergenceError
from megatron_npu.training.fsdp2.data import NO_LOSS, build_samples, collate, find_source
from megatron_npu.training.fsdp2.loss import TokenLoss
from megatron_npu.training.fsdp2.model import (
    Pretrained,
    build_engine,
    engine_config,
    refusing_sharded_reads,
    require_packing_support,
)
from megatron_npu.training.fsdp2.settings import Settings


@dataclasses.dataclass
class Progress:
    iteration: int = 0
    consumed_train_samples: int = 0


@dataclasses.dataclass(frozen=True)
class StepResult:
    losses: dict[str, float]
    grad_norm: float
    learning_rate: float
    tokens: float


class Run:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.progress = settings, Progress()
        training, config = settings.training, engine_config(settings)
        data_size = mesh_sizes(config, collectives.world().size)["dp_fsdp"]
        self.global_batch = training.per_device_train_batch_size * training.gradient_accumulation_steps * data_size
        # The data comes first: its mistakes are the commonest, and a large model takes minutes to build.
        with fail_together():
            self.source, self.pretrained = find_source(settings), Pretrained(settings.model)
            self.tokenizer = self.pretrained.tokenizer(is_needed=bool(self.source.files))
        text = self.pretrained.config.get_text_config()
        self._has_router_loss = bool(getattr(text, "output_router_logits", False))
        self._is_packed = bool(settings.data.packing) and not self.source.is_joined
        if self._is_packed and self._has_router_loss:
            raise ConfigError(
                "with data.packing, the router's loss would count padding; turn it off, or set output_router_logits "
                "to false in config.json"
            )
        self.samples = build_samples(settings, self.source, self.tokenizer, text.vocab_size, self.global_batch)
        self.total_steps = training.max_steps if training.max_steps > 0 else max(self._steps_left_in_epochs(), 1)
        self.engine = build_engine(config, self.pretrained, training.seed)
        if self._is_packed:
            with refusing_sharded_reads(self.engine):
                require_packing_support(self.engine)
        self._loss = TokenLoss(self.engine)
        self.optimizer = self._build_optimizer()
        self.scheduler = self._build_scheduler()
        self.seed_dropout()
        device.keep_freed_memory()

    def _steps_left_in_epochs(self) -> int:
        training, batches = self.settings.training, self.samples.per_epoch / self.global_batch
        steps = training.num_train_epochs * (math.floor(batches) if training.dataloader_drop_last else batches)
        return max(math.ceil(round(steps - self.progress.consumed_train_samples / self.global_batch, 6)), 0)

    def continue_from(self, progress: Progress) -> None:
        """Epochs count samples, so under another global batch the rest of them takes another number of steps."""
        self.progress = progress
        for group in self.optimizer.param_groups:
            group["step"] = progress.iteration
        if self.settings.training.max_steps > 0:
            self.scheduler.step(progress.iteration * self.global_batch)
        else:
            self.scheduler.step(progress.consumed_train_samples)
            self.total_steps = progress.iteration + self._steps_left_in_epochs()

    def _build_optimizer(self) -> AdamW:
        training = self.settings.training
        groups: dict[bool, list[Tensor]] = {True: [], False: []}
        for name, param in self.engine.model.named_parameters():
            if param.requires_grad:
                groups[param.ndim > 1 and not name.endswith("bias")].append(param)
        return AdamW(
            [{"params": params, "wd_mult": float(decays)} for decays, params in groups.items()],
            betas=(training.adam_beta1, training.adam_beta2),
            eps=training.adam_epsilon,
        )

    def _build_scheduler(self) -> OptimizerParamScheduler:
        """It is never saved: the rate is a function of the progress and of the keys as they now are."""
        training, samples = self.settings.training, self.total_steps * self.global_batch
        return OptimizerParamScheduler(
            self.optimizer,
            init_lr=0.0,
            max_lr=training.lr,
            min_lr=training.min_lr,
            lr_warmup_steps=math.ceil(round(training.warmup_ratio * self.total_steps, 6)) * self.global_batch,
            lr_decay_steps=samples,
            lr_decay_style=training.lr_scheduler_type,
            start_wd=training.weight_decay,
            end_wd=training.weight_decay,
            wd_incr_steps=samples,
            wd_incr_style="constant",
        )

    def seed_dropout(self) -> None:
        """Tensor-parallel ranks hold the same activations, and must drop the same ones."""
        place = self.engine.data_rank, self.engine.parallel_state.get_cp_rank()
        torch.manual_seed(derive_seed(self.settings.training.seed, self.progress.iteration, place))

    def _micro_batches(self) -> list[dict[str, Tensor]]:
        """Consecutive samples form a micro-batch, and ranks take turns, so every layout sees the same ones."""
        size, consumed = self.settings.training.per_device_train_batch_size, self.progress.consumed_train_samples
        firsts = range(
            consumed + self.engine.data_rank * size, consumed + self.global_batch, self.engine.data_size * size
        )
        with watchdog.reading_data(job.timeout_seconds()):
            return [collate([self.samples[first + index] for index in range(size)]) for first in firsts]

    def _inputs(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        names = ["input_ids", "labels"]
        if self._is_packed:  # transformers keeps apart the records that these mark, if there is no mask
            names.append("position_ids")
        elif self._has_router_loss and not batch["attention_mask"].all():
            names.append("attention_mask")
        return {name: device.to_device(batch[name]) for name in names}

    def _sum_over_data(self, values: Tensor) -> list[float]:
        return collectives.all_reduce(values, self.engine.data_group).wait().tolist()

    def train_step(self) -> StepResult:
        """The loss is the mean over all the tokens of the global batch that take loss."""
        batches, engine = self._micro_batches(), self.engine
        counts = sum(torch.stack([(each["labels"] != NO_LOSS).sum(), each["attention_mask"].sum()]) for each in batches)
        targets, tokens = self._sum_over_data(device.to_device(torch.as_tensor(counts, dtype=torch.int32)))
        totals, micro_batches = torch.zeros(2, device=device.current_device()), len(batches) * engine.data_size
        for batch in batches:
            with refusing_sharded_reads(engine):
                loss, token_loss, router_loss = self._loss.forward(self._inputs(batch), targets / micro_batches)
                (loss / len(batches)).backward()
            totals[0] += token_loss
            if router_loss is not None:
                totals[1] += router_loss.detach()
        norm = float(engine.clip_grad_norm_(self.settings.training.max_grad_norm or math.inf))
        mean, router = self._sum_over_data(totals / micro_batches)
        losses = {"lm loss": mean}
        self._require_finite(losses["lm loss"], norm)
        if self._has_router_loss:
            losses["load_balancing_loss"] = router
        result = StepResult(losses, norm, self.scheduler.get_lr(), tokens)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step(self.global_batch)
        self.progress.iteration += 1
        self.progress.consumed_train_samples += self.global_batch
        return result

    def _require_finite(self, loss: float, norm: float) -> None:
        if self.progress.iteration == 0 and not loss > 0:
            raise ConfigError(
                f"the first loss is {loss}; check that the weights of {self.pretrained.folder} are finite"
            )
        for name, value in {"loss": loss, "gradient norm": norm}.items():
            if not math.isfinite(value):
                raise DivergenceError(
                    f"the {name} is {value} at iteration {self.progress.iteration + 1}. That step was not applied. "
                    "Resume from the last checkpoint with a lower training.lr or a larger training.warmup_ratio"
                )
