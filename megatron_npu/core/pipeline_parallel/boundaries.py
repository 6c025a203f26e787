"""The handshake: what crosses each boundary between stages is announced, and checked before any payload moves."""

from typing import Any

from torch import Tensor

from megatron_npu.core.pipeline_parallel import shapes
from megatron_npu.core.pipeline_parallel.actions import Transfer
from megatron_npu.core.pipeline_parallel.links import Link, Message
from megatron_npu.core.pipeline_parallel.orders import Pass, Schedule
from megatron_npu.core.pipeline_parallel.shapes import Slots, Tensors
from megatron_npu.errors import ConfigError


class Boundaries:
    """Lives for one call of a schedule, so that the next one may bring other shapes."""

    def __init__(self, schedule: Schedule, config: Any) -> None:
        features = getattr(config, "features", None)
        self.declared = shapes.declared_slots(features and features.pipeline_tensor_shapes)
        self._takes_lists = features is None or features.use_multiparameter_pipeline_model_parallel
        self._schedule = schedule
        self._announced: dict[int, Slots] = {}  # by the stage that sends
        self._sent: dict[tuple[int, int], Slots] = {}  # by stage and micro-batch, until the gradients return

    def checked_outputs(self, step: Pass, output: Any) -> list[Tensor | None]:
        tensors = shapes.as_tensors(output, f"the output of {step}")
        if len(tensors) != 1 and not self._takes_lists:
            raise ConfigError(
                f"{step} returned {len(tensors)} tensors; return one, or set "
                "--use-multiparameter-pipeline-model-parallel"
            )
        if self.declared is not None:
            tensors = shapes.without_unsent(tensors, self.declared)
            self._check_declaration(step, shapes.slots_of(tensors))
        return tensors

    def _check_declaration(self, step: Pass, slots: Slots) -> None:
        if self.declared is not None and (
            problem := shapes.difference(self.declared, slots, self._schedule.variable_shapes)
        ):
            raise ConfigError(
                f"the output of {step} does not match pipeline_tensor_shapes: {problem}. Correct that list on every "
                "rank, or leave it out, so that shapes are learnt. Sizes that vary need --variable-seq-lengths"
            )

    def _settings(self, source: Pass) -> dict[str, int]:
        return self._schedule.shared_settings() | {"the sending stage": source.stage}

    def _link(self, transfer: Transfer) -> Link:
        """A link runs one way round the ring of ranks, and may carry both outputs and gradients."""
        source = transfer.source
        goes_up = self._schedule.placement.goes_up(min(source.stage, transfer.target.stage))
        return Link.of("forward" if goes_up == (source.direction == "forward") else "backward", transfer.is_send)

    def send(self, transfer: Transfer, tensors: Tensors) -> Message:
        source, header = transfer.source, None
        if source.direction == "forward":
            slots = self._sent[source.stage, source.microbatch] = shapes.slots_of(tensors)
            if transfer.has_header:
                self._announced[source.stage] = slots
                header = [*self._settings(source).values(), *shapes.encode(slots)]
            elif problem := shapes.difference(self._announced[source.stage], slots):
                raise ConfigError(
                    f"the output of {source} differs from that of micro-batch 0: {problem}. "
                    "Set --variable-seq-lengths if micro-batches may differ"
                )
        return self._link(transfer).send(tensors, str(transfer.target), header)

    def receive(self, transfer: Transfer) -> Message:
        source, target = transfer.source, transfer.target
        link = self._link(transfer)
        if source.direction == "backward":
            return link.receive(shapes.gradient_slots(self._sent.pop((target.stage, target.microbatch))), str(target))
        if transfer.has_header:
            self._announced[source.stage] = self._read_header(link, transfer)
        return link.receive(self._announced[source.stage], str(target))

    def _read_header(self, link: Link, transfer: Transfer) -> Slots:
        words, settings = link.receive_header(str(transfer.target)), self._settings(transfer.source)
        for (name, ours), theirs in zip(settings.items(), words, strict=False):
            if ours != theirs:
                raise ConfigError(
                    f"{name} is {theirs} on rank {link.peer}, but {ours} on the next rank of its pipeline; "
                    "call the schedule alike on all of them"
                )
        slots = shapes.decode(words[len(settings) :])
        self._check_declaration(transfer.source, slots)
        return slots
