"""One optimizer for dense and expert parameters. A step is a few kernels over long runs of the flat buffers."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core.dist_checkpointing.mapping import ShardedStateDict, ShardedTensor, ShardedTensorFactory
from megatron_npu.core.dist_checkpointing.nesting import leaves
from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.distributed.flat_buffer import FlatBuffer
from megatron_npu.core.ops.adamw import adamw_step_
from megatron_npu.core.optimizer.clip_grads import clip_factor, global_norm
from megatron_npu.core.optimizer.optimizer_config import OptimizerConfig
from megatron_npu.core.sharding import sharding_of
from megatron_npu.errors import CheckpointError, ConfigError

ParamCondition = Callable[[str, Parameter], bool]


class _BufferState:
    """What the optimizer keeps for one buffer, laid out like it."""

    def __init__(self, buffer: FlatBuffer) -> None:
        self.buffer = buffer
        self.master = buffer.weights.float()  # the weights themselves, if they are fp32
        self.exp_avg, self.exp_avg_sq = torch.zeros_like(self.master), torch.zeros_like(self.master)

    def runs(self, label: Callable[[Parameter], Any]) -> Iterator[tuple[Any, slice]]:
        """The longest stretches of adjacent parameters with the same label."""
        for value, run in itertools.groupby(self.buffer.ranges, label):
            spans = [self.buffer.ranges[param] for param in run]
            yield value, slice(spans[0].start, spans[-1].stop)


class MegatronOptimizer:
    def __init__(
        self, config: OptimizerConfig, chunks: Sequence[DistributedDataParallel], param_groups: list[dict[str, Any]]
    ) -> None:
        self.config, self.chunks, self.param_groups, self.steps = config, list(chunks), param_groups, 0
        self._states = [_BufferState(buffer) for chunk in chunks for buffer in chunk.flat_buffers]
        self._device = next(chunks[0].parameters(), torch.empty(0)).device
        group_index = {param: index for index, group in enumerate(param_groups) for param in group["params"]}
        self._runs: list[list[tuple[_BufferState, slice]]] = [[] for _ in param_groups]
        self._norm_runs: list[tuple[_BufferState, slice]] = []
        for state in self._states:
            for index, span in state.runs(group_index.__getitem__):
                self._runs[index].append((state, span))
            # Data-parallel replicas have equal gradients, so each takes its share of the norm's work.
            rank, size = state.buffer.group.rank, state.buffer.group.size
            for is_counted, span in state.runs(lambda param: not any(sharding_of(param).replica_id[:2])):
                if is_counted:
                    start, stop = (span.start + (span.stop - span.start) * r // size for r in (rank, rank + 1))
                    self._norm_runs.append((state, slice(start, stop)))

    def get_loss_scale(self) -> Tensor:
        return torch.ones(1, device=self._device)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()

    def reload_model_params(self) -> None:
        """Call this after changing the model's weights, as by loading them without the optimizer."""
        for state in self._states:
            state.master.copy_(state.buffer.weights)

    @torch.no_grad()
    def step(self) -> tuple[bool, float, None]:
        """Clip and update. Returns success and the norm before clipping; if that is not finite, nothing changes."""
        grads = {state: state.buffer.grads.float() for state in self._states}
        norm = global_norm((grads[state][span] for state, span in self._norm_runs), self._device)
        if not math.isfinite(norm):
            return False, norm, None
        self.steps += 1
        for group, runs in zip(self.param_groups, self._runs, strict=True):
            adamw_step_(
                [state.master[span] for state, span in runs],
                [grads[state][span] for state, span in runs],
                [state.exp_avg[span] for state, span in runs],
                [state.exp_avg_sq[span] for state, span in runs],
                step=self.steps,
                lr=group["lr"],
                betas=(self.config.adam_beta1, self.config.adam_beta2),
                eps=self.config.adam_eps,
                weight_decay=group["weight_decay"],
                grad_factor=clip_factor(norm, self.config.clip_grad),
            )
        self._publish_weights()
        return True, norm, None

    def _publish_weights(self) -> None:
        for state in self._states:
            if state.master is not state.buffer.weights:
                state.buffer.weights.copy_(state.master)

    def _tensors(self) -> Iterator[tuple[Parameter, dict[str, Tensor]]]:
        for state in self._states:
            flats = {"fp32_param": state.master, "exp_avg": state.exp_avg, "exp_avg_sq": state.exp_avg_sq}
            for param in state.buffer.ranges:
                yield param, {name: state.buffer.view(flat, param) for name, flat in flats.items()}

    def state_dict(self) -> dict[str, Any]:
        """Learning rate and weight decay are the scheduler's, so that old values can never return with this."""
        return {"step": self.steps, "state": {index: tensors for index, (_, tensors) in enumerate(self._tensors())}}

    def sharded_state_dict(
        self, model_sharded_state_dict: ShardedStateDict, is_loading: bool = False
    ) -> ShardedStateDict:
        """Each tensor is cut as the model's entry for its parameter is, under `optimizer.state.NAME.KEY`."""
        entries = {
            (entry.data.data_ptr(), entry.data.shape): entry
            for entry in leaves(model_sharded_state_dict)
            if isinstance(entry, ShardedTensor | ShardedTensorFactory) and entry.data is not None
        }
        state = {}
        for index, (param, tensors) in enumerate(self._tensors()):
            if (entry := entries.get((param.data_ptr(), param.shape))) is None:
                raise CheckpointError(
                    f"a parameter of shape {tuple(param.shape)} is not in the model's sharded_state_dict, so its "
                    "optimizer state has no name; make the parameter itself the data of one entry"
                )
            dtype: dict[str, Any] = {"dtype": torch.float32} if isinstance(entry, ShardedTensor) else {}
            state[index] = {
                name: dataclasses.replace(entry, key=f"optimizer.state.{name}.{entry.key}", data=tensor, **dtype)
                for name, tensor in tensors.items()
            }
        return {"step": self.steps, "state": state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.steps = state_dict["step"]
        for index, (_, tensors) in enumerate(self._tensors()):
            for name, tensor in tensors.items():
                tensor.copy_(state_dict["state"][index][name])
        self._publish_weights()


def get_megatron_optimizer(
    config: OptimizerConfig,
    model_chunks: Sequence[DistributedDataParallel],
    no_weight_decay_cond: ParamCondition | None = None,
    scale_lr_cond: ParamCondition | None = None,
    lr_mult: float = 1.0,
) -> MegatronOptimizer:
    """By default biases and all one-dimensional parameters get no weight decay."""
    if not all(isinstance(chunk, DistributedDataParallel) for chunk in model_chunks):
        raise ConfigError("the optimizer works on flat buffers; wrap each model chunk in DistributedDataParallel")
    is_exempt = no_weight_decay_cond or (lambda name, param: name.endswith(".bias") or param.dim() == 1)
    groups: dict[tuple[float, float], list[Parameter]] = {}
    for chunk in model_chunks:
        trained = {param for buffer in chunk.flat_buffers for param in buffer.ranges}
        for name, param in chunk.named_parameters():
            if param.requires_grad != (param in trained):
                raise ConfigError(f"{name} was frozen or thawed too late; do that before DistributedDataParallel")
            if param.requires_grad:
                is_scaled = scale_lr_cond is not None and scale_lr_cond(name, param)
                groups.setdefault((0.0 if is_exempt(name, param) else 1.0, lr_mult if is_scaled else 1.0), []).append(
                    param
                )
    param_groups = [
        {
            "params": params,
            "wd_mult": decay,
            "lr_mult": rate,
            "lr": (config.lr or 0.0) * rate,
            "weight_decay": config.weight_decay * decay,
        }
        for (decay, rate), params in groups.items()
    ]
    return MegatronOptimizer(config, model_chunks, param_groups)
