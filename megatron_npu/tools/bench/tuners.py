"""The sides of `bench tune`: our fine-tuning step, and that of transformers, each with or without LoRA."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_npu.core import device
from megatron_npu.tools.bench.peer_trainer import Peer, PeerTrainer
from megatron_npu.tools.bench.records import count_targets, packed_rows, step_records, transformers_batches
from megatron_npu.tools.bench.trainers import pretrain_flags
from megatron_npu.tools.bench.workloads import Workload
from megatron_npu.training.data.batches import Sample
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.tasks.task import Task

RANK, ALPHA = 16, 32
_LORA_FLAGS = f"--lora-target-modules linear_qkv linear_proj linear_fc1 linear_fc2 --lora-r {RANK} --lora-alpha {ALPHA}"


class _SameRows(Task):
    """A task that is also its own dataset, and repeats the rows of one step."""

    def __init__(self, work: Workload) -> None:
        self.rows = packed_rows(work, step_records(work))

    def __len__(self) -> int:
        return 2**31

    def __getitem__(self, index: int) -> Sample:
        return self.rows[index % len(self.rows)].sample()

    def datasets(self, sample_counts: Sequence[int | None]) -> Sequence[Any]:
        return [self, None, None]


class OurTuner:
    """The step of `--stage sft --neat-pack`."""

    def __init__(self, work: Workload, dtype: torch.dtype, lora: bool) -> None:
        flags = f"--stage sft --neat-pack --calculate-per-token-loss {_LORA_FLAGS if lora else ''}".split()
        args = initialize_megatron(argv=[*pretrain_flags(work, dtype, 1), *flags])
        self.engine = MegatronEngine.for_task(args, _SameRows(work))

    def step(self) -> None:
        self.engine.train_step()

    def trained_parameters(self) -> int:
        return sum(weight.numel() for weight in self.engine.model[0].parameters() if weight.requires_grad)


@dataclasses.dataclass(frozen=True)
class TuningPeer:
    peer: Peer
    lora: bool
    batch_size: int | None  # in records; None for our packed rows

    def __str__(self) -> str:
        batches = f"{self.batch_size} records a batch" if self.batch_size else "packed"
        return f"{'peft' if self.lora else 'transformers'}, {self.peer.setting}, {batches}"


class _TargetLoss(nn.Module):
    """The batch's summed loss, divided by `targets`."""

    def __init__(self, model: nn.Module, targets: float) -> None:
        super().__init__()
        self.model, self.targets = model, targets

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        return self.model(**batch, num_items_in_batch=self.targets).loss


class PeerTuner(PeerTrainer):
    """Like ours, its loss is the mean over the step's targets."""

    def __init__(self, work: Workload, setting: TuningPeer) -> None:
        self._lora, self._step = setting.lora, transformers_batches(work, setting.batch_size)
        self._mean_targets = count_targets(step_records(work)) / len(self._step)
        super().__init__(work, setting.peer)

    def read_batches(self, work: Workload) -> Iterator[Sequence[Any]]:
        return itertools.repeat([{key: device.to_device(x) for key, x in batch.items()} for batch in self._step])

    def prepare(self, model: Any) -> nn.Module:
        if self._lora:
            import peft

            config = peft.LoraConfig(
                r=RANK,
                lora_alpha=ALPHA,
                target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
                target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
            )
            peft.inject_adapter_in_model(config, model.model)  # PeftModel's forward would go around `compile`
        return _TargetLoss(model.model, self._mean_targets)

    def trained_parameters(self) -> int:
        return sum(weight.numel() for weight in self.weights.trained)
