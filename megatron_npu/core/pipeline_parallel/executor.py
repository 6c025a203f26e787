"""Runs one rank's list of actions. Every schedule goes through here."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.ops.weight_copies import reusing_quantized_weights
from megatron_npu.core.ops.weight_gradients import WeightGradientQueue
from megatron_npu.core.pipeline_parallel import pairing, passes
from megatron_npu.core.pipeline_parallel.actions import Post, Transfer, Wait, actions_of
from megatron_npu.core.pipeline_parallel.boundaries import Boundaries
from megatron_npu.core.pipeline_parallel.early_recompute import dropped_passes, recomputes_ahead
from megatron_npu.core.pipeline_parallel.links import Message, closing_links_on_error
from megatron_npu.core.pipeline_parallel.orders import Pair, Pass, Schedule, WeightPass
from megatron_npu.core.runtime import phases, watchdog
from megatron_npu.core.transformer.auxiliary_loss import auxiliary_losses_scaled_by
from megatron_npu.core.transformer.transformer_block import TransformerBlock
from megatron_npu.core.utils import get_model_config


class Executor:
    """One call of a schedule. A tensor is removed from the dicts here when it is used, so that it can be freed."""

    def __init__(
        self,
        schedule: Schedule,
        step_function: Callable[..., Any],
        data_iterators: Sequence[Any],
        chunks: list[Any],
        collect_non_loss_data: bool,
    ) -> None:
        self.schedule, self.step_function, self.collect_non_loss_data = schedule, step_function, collect_non_loss_data
        self.data_iterators, self.chunks = data_iterators, chunks
        self.is_pipelined = schedule.ranks > 1
        self.rank = parallel_state.get_pipeline_model_parallel_rank() if self.is_pipelined else 0
        self.configs = [get_model_config(chunk) for chunk in chunks]
        self.boundaries = Boundaries(schedule, self.configs[0])
        self.scale_loss = self._shared_callback("grad_scale_func")
        modules = (module for chunk in chunks if self.is_pipelined for module in getattr(chunk, "modules", list)())
        self.blocks = [module for module in modules if isinstance(module, TransformerBlock)]

        self.reports: list[Any] = []
        self.tokens = torch.zeros((), dtype=torch.int64, device=device.current_device())
        self.forward_passes = 0
        self.outbox: dict[Pass, list[Tensor | None]] = {}  # by the pass that made them
        self.inbox: dict[Pass, list[Tensor | None]] = {}  # by the pass that needs them
        self.in_flight: dict[Transfer, Message] = {}
        # For each backward pass to come: the inputs, and the loss or the graph behind the outputs.
        self.kept: dict[Pass, tuple[list[Tensor | None], Tensor | passes.OutputGraph | None]] = {}
        self.dropped = dropped_passes(schedule, self.rank, self.configs[0])
        self.split = schedule.split_passes(self.rank)
        self.deferred: dict[Pass, WeightGradientQueue] = {}  # by the backward pass that filled it
        self.backward_passes_left = [schedule.microbatches] * len(chunks)  # each counts until its weights are done

    def _shared_callback(self, name: str) -> Any:
        """Megatron's programs set these on the first chunk's config only."""
        return next((callback for config in self.configs if (callback := getattr(config, name)) is not None), None)

    def _chunk_callback(self, name: str, chunk: int) -> Any:
        callback = getattr(self.configs[chunk], name)
        if callback is None and isinstance(shared := self._shared_callback(name), list | tuple):
            callback = shared
        return callback[chunk] if isinstance(callback, list | tuple) else callback

    @reusing_quantized_weights()
    def run(self) -> list[Any]:
        config = self.configs[0]
        scale = passes.router_loss_scale(config, self.scale_loss, self.schedule.microbatches)
        with (
            closing_links_on_error() if self.is_pipelined else contextlib.nullcontext(),
            auxiliary_losses_scaled_by(scale),
        ):
            for action in actions_of(self.schedule, self.rank):
                if isinstance(action, Post):
                    self._post(action)
                elif isinstance(action, Wait):
                    self._wait(action)
                elif isinstance(action, Pair):
                    queue = self.deferred[action.backward] = WeightGradientQueue()
                    pairing.run_pair(self._ready(action.forward), self._ready(action.backward), queue)
                elif isinstance(action, WeightPass):
                    self._run_weight_pass(action)
                else:
                    self._run_pass(action)
        if not self.schedule.forward_only and (finalize := self._shared_callback("finalize_model_grads_func")):
            finalize(self.chunks, self.tokens if config.calculate_per_token_loss else None)
        return self.reports

    def _post(self, action: Post) -> None:
        for transfer in action.transfers:
            if transfer.is_send:
                self.in_flight[transfer] = self.boundaries.send(transfer, self.outbox.pop(transfer.source))
            else:
                self.in_flight[transfer] = self.boundaries.receive(transfer)

    def _recompute_ahead(self, step: Pass) -> None:
        root, chunk = self.kept[step][1], self.schedule.placement.chunk_of(step.stage)
        if isinstance(root, passes.OutputGraph) and recomputes_ahead(self.configs[chunk]):
            with self._virtual_rank(chunk), watchdog.during(f"the recompute for {step}"), phases.phase("backward"):
                root.recompute_ahead()

    def _wait(self, action: Wait) -> None:
        for transfer in action.transfers:
            if not transfer.is_send and transfer.target in self.kept:
                self._recompute_ahead(transfer.target)
        for transfer in action.transfers:
            tensors = self.in_flight.pop(transfer).wait()
            if not transfer.is_send:
                self.inbox[transfer.target] = tensors

    def _run_pass(self, step: Pass) -> None:
        if step in self.split:
            with self.deferred.setdefault(step, WeightGradientQueue()).collecting():
                self._ready(step)()
            return
        self._ready(step)()
        if step.direction == "backward":
            self._end_backward(step)

    def _run_weight_pass(self, step: WeightPass) -> None:
        with watchdog.during(str(step)), phases.phase("backward"):
            self.deferred.pop(step.backward).run_all()
        self._end_backward(step.backward)

    def _end_backward(self, step: Pass) -> None:
        chunk = self.schedule.placement.chunk_of(step.stage)
        self.backward_passes_left[chunk] -= 1
        if not self.backward_passes_left[chunk] and (start_sync := self._grad_sync_func(chunk)) is not None:
            start_sync(self.chunks[chunk].parameters())

    def _grad_sync_func(self, chunk: int) -> Any:
        return self._chunk_callback("grad_sync_func", chunk) if self.is_pipelined else None

    def _ready(self, step: Pass) -> pairing.ReadyPass:
        chunk = self.schedule.placement.chunk_of(step.stage)
        work = functools.partial(self._forward if step.direction == "forward" else self._backward, step, chunk)
        return pairing.ReadyPass(self.chunks[chunk], functools.partial(self._context, step, chunk), work)

    @contextlib.contextmanager
    def _context(self, step: Pass, chunk: int) -> Iterator[None]:
        is_forward, is_last = step.direction == "forward", step.microbatch == self.schedule.microbatches - 1
        # Without a pipeline the last forward pass is outside no_sync too, as torch's own DDP needs.
        syncs = is_last and self._grad_sync_func(chunk) is None and not (is_forward and self.is_pipelined)
        no_sync = self._chunk_callback("no_sync_func", chunk) or getattr(self.chunks[chunk], "no_sync", None)
        with (
            self._virtual_rank(chunk),
            watchdog.during(str(step)),
            phases.phase(step.direction),
            contextlib.nullcontext() if syncs or no_sync is None else no_sync(),
        ):
            yield

    @contextlib.contextmanager
    def _virtual_rank(self, chunk: int) -> Iterator[None]:
        outer = parallel_state.get_virtual_pipeline_model_parallel_rank()
        if parallel_state.get_virtual_pipeline_model_parallel_world_size() is not None and self.is_pipelined:
            parallel_state.set_virtual_pipeline_model_parallel_rank(chunk)
        try:
            yield
        finally:
            parallel_state.set_virtual_pipeline_model_parallel_rank(outer)

    def _recomputes_fully(self, config: Any) -> bool | None:
        """The step function's third argument, or None if the config asks for no partial recompute."""
        partial = config.num_microbatches_with_partial_activation_checkpoints
        if partial is None or not self.is_pipelined:
            return None
        return self.forward_passes % (self.schedule.warm_up(self.rank) + 1) >= partial

    def _forward(self, step: Pass, chunk: int) -> None:
        config, trains = self.configs[chunk], not self.schedule.forward_only
        inputs: list[Tensor | None] = [None] * len(self.boundaries.declared or [None])
        if step.stage > 0:
            inputs = passes.as_leaves(self.inbox.pop(step)) if trains else self.inbox.pop(step)
        model, data_iterator, recompute = self.chunks[chunk], self.data_iterators[chunk], self._recomputes_fully(config)
        for block in self.blocks:
            block.recomputes_all = step in self.dropped
        output, loss_func = passes.run_step_function(
            self.step_function, data_iterator, model, inputs, config, recompute
        )
        self.forward_passes += 1
        root: Tensor | passes.OutputGraph | None
        if step.stage == self.schedule.placement.last_stage:
            with phases.phase("loss"):
                root = self._loss(output, loss_func, config)
        else:
            outputs = self.boundaries.checked_outputs(step, output)
            root = passes.OutputGraph(outputs) if trains else None
            self._store_for_next_stage(step, outputs)
        if trains:
            self.kept[step._replace(direction="backward")] = inputs, root
        for block in self.blocks:
            block.set_input_tensor(None)
            block.recomputes_all = False

    def _loss(self, output: Any, loss_func: Callable[..., Any], config: Any) -> Tensor | None:
        if self.collect_non_loss_data:
            self.reports.append(loss_func(output, non_loss_data=True))
            return None
        loss, tokens, report = passes.loss_and_report(output, loss_func, config, self.schedule.microbatches)
        self.reports.append(report)
        if config.calculate_per_token_loss:
            self.tokens += tokens.to(self.tokens.dtype).reshape(()) if isinstance(tokens, Tensor) else int(tokens)
        return loss

    def _backward(self, step: Pass, chunk: int) -> None:
        inputs, root = self.kept.pop(step)
        if isinstance(root, passes.OutputGraph):
            root.backward(self.inbox.pop(step))
        elif root is not None:
            (self.scale_loss(root) if self.scale_loss else root).backward()
        if step.stage > 0:
            self._store_for_next_stage(step, passes.take_gradients(inputs))

    def _store_for_next_stage(self, step: Pass, tensors: list[Tensor | None]) -> None:
        if self.schedule.placement.rank_of((target := step.shifted(1)).stage) == self.rank:
            self.inbox[target] = passes.as_if_sent(tensors)
        else:
            self.outbox[step] = tensors
