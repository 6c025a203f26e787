"""DPO's reference on Megatron's engine. It borrows the run's own model, so that no second one is ever built."""

import argparse
import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.parameters.adapter import Adapter
from megatron_npu.core.runtime import collectives
from megatron_npu.training import gpt, hugging_face
from megatron_npu.training.checkpointing.origin import Origin
from megatron_npu.training.data.batches import Batch, Sample
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.engines.megatron.weights import load_model
from megatron_npu.training.engines.reference import KEY, Reference, Scorer, Source, identify_adapters
from megatron_npu.training.flags.own_flags import our_view
from megatron_npu.training.hugging_face.lora.record import Base, weights_in
from megatron_npu.training.tasks.dpo import PreferenceTask, answer_log_probs, pair_rows


class MegatronReference(Reference):
    engine: MegatronEngine

    def __init__(self, engine: MegatronEngine, task: PreferenceTask) -> None:
        super().__init__(engine, task, engine.model)
        self._seeding = f"--seed {engine.args.seed} and --init-method-std {engine.args.init_method_std}"
        self._random_weights: list[Tensor] | None = None

    def identify(self, path: str) -> Base | None:
        return Base.of(folder) if (folder := weights_in(path)) else None

    def first_model(self, origin: Origin | None) -> Source:
        args = self.engine.args
        adapters = identify_adapters(args.lora_load) if args.lora_load else None
        if origin:
            return Source(Base.of(origin.folder), adapters=adapters)
        if args.load and hugging_face.is_hugging_face_folder(args.load):
            return Source(self.identify(args.load), adapters=adapters)
        return Source(None, self._seeding)

    def other_places(self) -> list[str | None]:
        return [self.engine.args.load]

    def before_loading(self, origin: Origin | None) -> None:
        """If the reference had random weights, copy them now: no file has them, but the engine just rebuilt them."""
        if origin and KEY in origin.common:
            source = self.stored_source(origin.common[KEY])
            if source.seeding == self._seeding and not source.is_base:
                self._random_weights = self._copy_on_host()

    def after_loading(self, origin: Origin | None, is_same_run: bool, end: int) -> None:
        super().after_loading(origin, is_same_run, end)
        self._random_weights = None

    def held_out(self, split: str, owes_validation: bool) -> range:
        args, progress = self.engine.args, self.engine.progress
        size, interval = args.eval_iters * args.global_batch_size, args.eval_interval
        if split != "valid":
            return range(size)
        count = 1
        if not args.skip_train:
            count += owes_validation
            count += max(args.train_iters // interval - progress.iteration // interval, 0) if interval else 0
        return range(progress.consumed_valid_samples, progress.consumed_valid_samples + count * size)

    def _tensors(self) -> list[Tensor]:
        for chunk in self.engine.model:
            chunk.finish_param_sync()
        return [tensor for chunk in self.model for tensor in (*chunk.parameters(), *chunk.buffers())]

    def _copy_on_host(self) -> list[Tensor]:
        return [tensor.detach().to("cpu", copy=True) for tensor in self._tensors()]

    @torch.no_grad()
    def _put_back(self, copies: list[Tensor]) -> None:
        for tensor, copy in zip(self._tensors(), copies, strict=True):
            tensor.copy_(copy)

    @torch.no_grad()
    def _load(self, source: Source) -> None:
        if source.weights is None:
            if self._random_weights is None:
                raise self.lost(f"they can be drawn again only at a start with {source.seeding}")
            return self._put_back(self._random_weights)
        adapters = self.adapters_of(source, self.engine.args.lora_load)
        for module in (module for chunk in self.model for module in chunk.modules()):
            if isinstance(module, Adapter):
                module.b.zero_()
        args = argparse.Namespace(**vars(self.engine.args) | {"lora_load": adapters, "lora_ckpt_filter": False})
        with contextlib.redirect_stdout(io.StringIO()):  # these messages would seem to be about the run's model
            load_model(self.model, our_view(args), Path(source.weights.path))

    @contextlib.contextmanager
    def scorer(self, source: Source | None) -> Iterator[Scorer]:
        with contextlib.ExitStack() as stack:
            if source is not None:
                stack.callback(self._put_back, self._copy_on_host())
                self._load(source)
            for chunk in self.model:
                stack.callback(chunk.train)
                chunk.eval()
            yield self._log_probs

    def _log_probs(self, read: Callable[[int], Sample]) -> Tensor:
        engine, args, data = self.engine, self.engine.args, parallel_state.get_group("dp")
        size, padding = args.micro_batch_size, gpt.task_padding(args)
        starts = range(data.rank * size, args.global_batch_size, data.size * size)
        batches = [pair_rows([read(place) for place in range(first, first + size)], padding) for first in starts]
        sums = engine.forward_backward(
            forward_step_func=_forward_step,
            data_iterator=[iter(batches) for _ in engine.model],
            model=engine.model,
            num_microbatches=len(batches),
            forward_only=True,
            collect_non_loss_data=True,
        )
        found = torch.zeros(args.global_batch_size, 2, device=device.current_device())
        if sums and not (parallel_state.get_group("tp").rank or parallel_state.get_group("cp").rank):
            found.view(len(batches), data.size, size, 2)[:, data.rank] = torch.stack(sums)
        return collectives.all_reduce(found, collectives.world(), what="the scores of DPO's reference").wait()


def _forward_step(batches: Iterator[Batch], model: Any) -> tuple[Tensor, Callable[..., Tensor]]:
    batch = next(batches)

    def sums(losses: Tensor, non_loss_data: bool) -> Tensor:
        return answer_log_probs(device.to_device(batch["loss_mask"]), gpt.log_probs_of(losses))

    return gpt.label_losses(batch, model), sums


def reference_of(engine: MegatronEngine) -> MegatronReference | None:
    return MegatronReference(engine, engine.task) if isinstance(engine.task, PreferenceTask) else None
