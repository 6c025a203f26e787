"""One optimizer for dense and expert parameters. A step is a few kernels over long runs of the flat buffers."""

import contextlib
import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core import device
from megatron_npu.core.dist_checkpointing.mapping import ShardedStateDict, ShardedTensor, ShardedTensorFactory
from megatron_npu.core.dist_checkpointing.nesting import leaves
from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.distributed.flat_buffer import Bucket, round_up
from megatron_npu.core.features import FeatureConfig
from megatron_npu.core.ops.adamw import ema_step_
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.optimizer.bucket_state import MASTER, BucketState, ResidualState, SwappedState, cut
from megatron_npu.core.optimizer.clip_grads import clip_factor, global_norm
from megatron_npu.core.optimizer.grad_scaler import GradScaler
from megatron_npu.core.optimizer.muon import MuonRule, changed_options, stored_options
from megatron_npu.core.optimizer.optimizer_config import OptimizerConfig
from megatron_npu.core.optimizer.rules import AdamWRule, Runs, SGDRule, Step, UpdateRule
from megatron_npu.core.parameters.sharding import sharding_of
from megatron_npu.core.tensor_parallel.vocabulary import finish_checks
from megatron_npu.errors import CheckpointError, ConfigError

Entry = ShardedTensor | ShardedTensorFactory
Piece = tuple[BucketState, slice]
StepOutcome = tuple[bool, float | None, None]

EMA = "ema_params"
_CPU_BATCH = 2**20  # elements; what one kernel has written is still in the cache for the next
_WIDENED_BATCH = 2**26  # elements; bounds the fp32 temporaries of 16-bit gradients and moments, and of residuals


class MegatronOptimizer:
    """Build it with `get_megatron_optimizer`. docs/optimizers.md gives the formulas and the stored state."""

    def __init__(
        self,
        config: OptimizerConfig,
        chunks: Sequence[DistributedDataParallel],
        param_groups: list[dict[str, Any]],
        features: FeatureConfig,
    ) -> None:
        self.config, self.chunks, self.param_groups, self.features = config, list(chunks), param_groups, features
        self.steps, self.ema_updates, self._is_showing_ema = 0, 0, False
        self.has_ema = features.optimizer_selection == "fused_ema_adamw"
        self.grad_scaler, self.adamw = GradScaler(config), choose_kernels(level=features.optimization_level).adamw
        self.muon = MuonRule(config, chunks) if config.is_muon else None
        self._other_rule = SGDRule(config) if config.optimizer == "sgd" else AdamWRule(config, self.adamw)
        self._states = [state for chunk in chunks for bucket in chunk.buckets for state in self._new_states(bucket)]
        self._device = self._states[0].weights.device if self._states else device.current_device()
        rules: list[UpdateRule] = [self._other_rule, *([self.muon] if self.muon else [])]
        self._batches = {rule: self._plan_batches(rule) for rule in rules}
        self._counted_grads = [grads for state in self._states for grads in _counted_grads(state)]
        self.reload_model_params()
        for chunk in chunks:
            chunk.attached_optimizers.add(self)

    def rule_of(self, param: Parameter) -> UpdateRule:
        return self.muon if self.muon is not None and param in self.muon.params else self._other_rule

    def _new_states(self, bucket: Bucket) -> Iterator[BucketState]:
        kind = SwappedState if self.features.swap_optimizer else BucketState
        if self.features.reuse_fp32_param and bucket.weights.dtype == torch.bfloat16:
            kind = ResidualState
        for rule, params in itertools.groupby(bucket.starts, self.rule_of):
            names, narrow = [*rule.state, *[EMA] * self.has_ema], rule.narrow if self.features.o2_optimizer else ()
            if len((state := kind(bucket, list(params), names, narrow)).weights):
                yield state

    def _batch_size(self) -> int:
        limits = [_CPU_BATCH if self._device.type == "cpu" else sys.maxsize]
        has_narrow_state = self.features.reuse_fp32_param or self.features.o2_optimizer
        if has_narrow_state or any(state.grads.dtype != torch.float32 for state in self._states):
            limits.append(_WIDENED_BATCH)
        if self.features.swap_optimizer and (times := self.features.swap_optimizer_times):
            limits.append(sum(len(state.weights) for state in self._states) // times or 1)
        return round_up(min(limits))

    def _plan_batches(self, rule: UpdateRule) -> list[list[list[Piece]]]:
        """For each parameter group, the lists of pieces that are updated by one call."""
        group_index = {param: index for index, group in enumerate(self.param_groups) for param in group["params"]}
        batches: list[list[list[Piece]]] = [[] for _ in self.param_groups]
        size, room = self._batch_size(), [0] * len(batches)
        for state in (state for state in self._states if self.rule_of(state.params[0]) is rule):
            for index, run in state.runs(group_index.__getitem__):
                for span in cut(run, size):
                    if span.stop - span.start > room[index]:
                        batches[index].append([])
                        room[index] = size
                    batches[index][-1].append((state, span))
                    room[index] -= span.stop - span.start
        return batches

    def held_bytes(self) -> tuple[int, int]:
        """This rank's state between steps: on the device, and on the host."""
        on_host = (tensor for state in self._states for tensor in state.held()[1])
        return sum(tensor.nbytes for tensor in self.state_on_device()), sum(tensor.nbytes for tensor in on_host)

    def state_on_device(self) -> list[Tensor]:
        """The tensors that hold this rank's state on the device, without the model's own weights."""
        return [tensor for state in self._states for tensor in state.held()[0]]

    def get_loss_scale(self) -> Tensor:
        return torch.full((1,), self.grad_scaler.scale, dtype=torch.float32, device=self._device)

    def scale_loss(self, loss: Tensor) -> Tensor:
        return loss if self.grad_scaler.scale == 1 else loss.float() * self.grad_scaler.scale

    def zero_grad(self, set_to_none: bool = True) -> None:
        for chunk in self.chunks:
            chunk.zero_grad_buffer()

    def step(self, norm_limit: float = math.inf) -> StepOutcome:
        """Unscale, clip and update. Returns success, the norm before clipping, and None.

        The step is skipped if the norm is not finite or is above `norm_limit`, and then only the loss scale may change.
        Under fp16 a norm that is not finite is an overflow, and is returned as None.
        """
        return _step_together([self], norm_limit)

    @torch.no_grad()
    def _update(self, grad_factor: float) -> None:
        self._settle()
        if self.has_ema and not self.ema_updates:
            self._restart_ema()
        self.steps += 1
        self.ema_updates += self.has_ema
        for rule in self._batches:
            if rule.prepared:
                self._pass(rule, rule.prepare_, rule.prepared, grad_factor)
                rule.transform_matrices_()
            self._pass(rule, rule.update_, {MASTER, EMA, *rule.state} - {*rule.prepared}, grad_factor)
        if self.features.swap_optimizer:
            device.synchronize()  # the host's copies are complete only now
        self._share_weights()

    def _pass(
        self, rule: UpdateRule, change_: Callable[[Runs, Step], None], names: Collection[str], grad_factor: float
    ) -> None:
        """Call `change_` on every batch of a rule's parameters, with the state tensors in `names`."""
        for group, batches in zip(self.param_groups, self._batches[rule], strict=True):
            for batch in batches:
                step = Step(self.steps, group["lr"], group["weight_decay"], grad_factor)
                self._change_batch(batch, change_, names, step)

    def _change_batch(
        self, batch: list[Piece], change_: Callable[[Runs, Step], None], names: Collection[str], step: Step
    ) -> None:
        fetched = [state.fetch(span, names) for state, span in batch]
        lists = {name: [tensors[name] for tensors in fetched] for name in fetched[0]}
        grads = [state.grads[span] for state, span in batch]
        change_(Runs(lists, grads, [state.narrow_weights(span) for state, span in batch]), step)
        if EMA in lists:
            ema_step_(lists[EMA], lists[MASTER], self.features.ema_decay, self.ema_updates)
        for (state, span), tensors in zip(batch, fetched, strict=True):
            state.store(span, tensors)

    def _settle(self) -> None:
        """Make sure that the weights are the trained ones, and that no transfer is writing to them."""
        if self._is_showing_ema:
            raise ConfigError("the model holds the moving average now; leave ema_weights() to step, save or load")
        _require_memory([*(state.weights for state in self._states), *self.state_on_device()], "weights or state")
        for chunk in self.chunks:
            chunk.finish_param_sync()

    def _share_weights(self, force_sync: bool = False) -> None:
        """Nothing to do here, since each rank updates all of its weights. DistributedOptimizer all-gathers them."""

    def reload_model_params(self) -> None:
        """Call this after changing the model's weights, as by loading them alone. The moving average starts anew."""
        self._settle()
        for state in self._states:
            state.reload_master()
        self._restart_ema()

    def _restart_ema(self) -> None:
        self.ema_updates = 0
        for state in self._states if self.has_ema else ():
            state.flats[EMA].copy_(state.flats[MASTER])

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Swap the moving average into the model, and keep the trained weights on the host. All ranks must enter."""
        if not self.has_ema:
            raise ConfigError("this optimizer keeps no moving average; use --optimizer-selection fused_ema_adamw")
        self._settle()
        trained = [state.weights.to("cpu", copy=True) for state in self._states]
        self._is_showing_ema = True
        try:
            self._set_weights([state.flats[EMA] for state in self._states] if self.ema_updates else trained)
            yield
        finally:
            self._is_showing_ema = False
            self._set_weights(trained)

    def _set_weights(self, values: list[Tensor]) -> None:
        for state, flat in zip(self._states, values, strict=True):
            state.weights.copy_(flat)
        self._share_weights(force_sync=True)

    def _owned_params(self) -> Iterator[tuple[int, Parameter, BucketState, slice]]:
        """Each parameter that this rank has state for, with its number among the chunks' parameters."""
        self._settle()
        numbers = {param: n for n, param in enumerate(param for chunk in self.chunks for param in chunk.parameters())}
        for state in self._states:
            for param in state.params:
                if (span := state.span_of(param)).start < span.stop:
                    yield numbers[param], param, state, span

    def _counters(self) -> dict[str, Any]:
        """The state that is not tensors. The learning rate and the weight decay are left to the scheduler's state."""
        ema = {"ema_updates": self.ema_updates} if self.has_ema else {}
        scaler = {"grad_scaler": self.grad_scaler.state_dict()} if self.grad_scaler.is_dynamic else {}
        return {"step": self.steps, **ema, **scaler, **stored_options(self.config)}

    def state_dict(self) -> dict[str, Any]:
        """This rank's state, for the same layout. Tensors are shaped like their parameter, or flat if only a part."""
        tensors = {number: _tensors(param, state, span) for number, param, state, span in self._owned_params()}
        return {**self._counters(), "state": tensors}

    def sharded_state_dict(
        self,
        model_sharded_state_dict: ShardedStateDict,
        is_loading: bool = False,
        sharding_type: str | None = None,
        *,
        with_ema: bool = True,
    ) -> ShardedStateDict:
        """Each tensor is cut as the model's entry for its parameter is, under `optimizer.state.NAME.KEY`.

        To load a state whose common part has no `ema_updates`, pass `with_ema=False`: the average then starts anew.
        Whichever of Megatron's `sharding_type`s is named, the result loads on any layout.
        """
        entries: dict[tuple, Entry] = {}
        for leaf in leaves(model_sharded_state_dict):
            if isinstance(leaf, Entry) and leaf.data is not None and leaf.data.is_contiguous():
                entries.setdefault(_place(leaf.data), leaf)
        result: ShardedStateDict = {**self._counters(), "state": {}}
        if not with_ema:
            result.pop("ema_updates", None)
        for number, param, state, span in self._owned_params():
            if (entry := entries.get(_place(param))) is None:
                raise CheckpointError(
                    f"a parameter of shape {tuple(param.shape)} is not in the model's sharded_state_dict, so its "
                    "optimizer state has no name; make the parameter itself the data of one entry"
                )
            changes = self._placement(entry, param, state.bucket)
            changes |= {"dtype": torch.float32} if isinstance(entry, ShardedTensor) else {}
            result["state"][number] = {
                name: dataclasses.replace(entry, key=f"optimizer.state.{name}.{entry.key}", data=tensor, **changes)
                for name, tensor in _tensors(param, state, span).items()
                if with_ema or name != EMA
            }
        return result

    def _placement(self, entry: Entry, param: Parameter, bucket: Bucket) -> dict[str, Any]:
        """The fields in which the entry of a parameter's state differs from the parameter's own."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also sets the model's weights, from their masters. All ranks must call it."""
        changed_options(self.config, state_dict)
        takes_ema = "ema_updates" in state_dict
        for number, _, state, span in self._owned_params():
            stored = state_dict["state"].get(number, {})
            for name in sorted({MASTER, *state.flats} - (set() if takes_ema else {EMA})):
                if name not in stored or stored[name].numel() != span.stop - span.start:
                    raise CheckpointError(
                        f"the optimizer's state has no {name} that fits parameter {number}; load it with the same "
                        "--optimizer, and use sharded_state_dict() to change the layout"
                    )
                if name == MASTER:
                    state.set_master(span, stored[name].reshape(-1))
                else:
                    state.flats[name][span].copy_(stored[name].reshape(-1))
        self.steps = state_dict["step"]
        if self.has_ema and takes_ema:
            self.ema_updates = state_dict["ema_updates"]
        else:
            self._restart_ema()
        if self.grad_scaler.is_dynamic and "grad_scaler" in state_dict:
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])
        self._share_weights(force_sync=True)


def _require_memory(tensors: Sequence[Tensor], what: str) -> None:
    """Offloading frees the memory behind tensors, and an op on such a tensor would crash the process."""
    if not all(tensor.untyped_storage().nbytes() for tensor in tensors):
        raise ConfigError(f"the optimizer's {what} are offloaded to the host; call library.restore first")


def _place(tensor: Tensor) -> tuple:
    """Equal for views of the same elements, also on `meta`, where there are no addresses."""
    if tensor.is_meta:
        return tensor.untyped_storage()._cdata, tensor.storage_offset(), tensor.shape
    return tensor.data_ptr(), tensor.shape


def _tensors(param: Parameter, state: BucketState, span: slice) -> dict[str, Tensor]:
    shape = param.shape if span.stop - span.start == param.numel() else (-1,)
    return {name: flat.view(shape) for name, flat in state.tensors(span).items()}


def _counted_grads(state: BucketState) -> Iterator[Tensor]:
    """This rank's part in the norm. Replicas that hold equal gradients each take a share of the work."""
    bucket = state.bucket
    for is_counted, span in state.runs(lambda param: not any(sharding_of(param).replica_id[:2])):
        if is_counted:
            grads = state.grads[span]
            yield grads if bucket.is_sharded else grads.tensor_split(bucket.group.size)[bucket.group.rank]


def _step_together(optimizers: Sequence[MegatronOptimizer], norm_limit: float) -> StepOutcome:
    """An overflow on any rank shows in the norm, so one collective and one host sync serve both."""
    first = optimizers[0]
    _require_memory([state.grads for each in optimizers for state in each._states], "gradients")
    for chunk in (chunk for each in optimizers for chunk in each.chunks):
        chunk.require_params_in_buffers()
    scale = first.grad_scaler.scale
    norm = global_norm((grads for each in optimizers for grads in each._counted_grads), first._device) / scale
    finish_checks()
    is_applied = math.isfinite(norm) and norm <= norm_limit
    for optimizer in optimizers:
        if is_applied:
            optimizer._update(clip_factor(norm, optimizer.config.clip_grad) / scale)
        optimizer.grad_scaler.update(overflowed=not math.isfinite(norm))
        for chunk in optimizer.chunks:
            chunk.end_step(is_applied)
    if math.isfinite(norm):
        return is_applied, norm, None
    return False, None if first.config.fp16 else norm, None


class ChainedOptimizer:
    """Optimizers of different chunks as one: they share the norm and the loss scale, and all step or none does."""

    def __init__(self, chained_optimizers: Sequence[MegatronOptimizer]) -> None:
        if not chained_optimizers:
            raise ConfigError("ChainedOptimizer needs at least one optimizer")
        self.chained_optimizers, self.config = list(chained_optimizers), chained_optimizers[0].config
        scaling = ("fp16", "loss_scale", "initial_loss_scale", "min_loss_scale", "loss_scale_window", "hysteresis")
        for name in scaling:
            if len({getattr(optimizer.config, name) for optimizer in chained_optimizers}) > 1:
                raise ConfigError(f"chained optimizers scale one loss, but differ in {name}; give all the same")

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.chained_optimizers for group in optimizer.param_groups]

    def get_loss_scale(self) -> Tensor:
        return self.chained_optimizers[0].get_loss_scale()

    def scale_loss(self, loss: Tensor) -> Tensor:
        return self.chained_optimizers[0].scale_loss(loss)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.chained_optimizers:
            optimizer.zero_grad()

    def step(self, norm_limit: float = math.inf) -> StepOutcome:
        return _step_together(self.chained_optimizers, norm_limit)

    def reload_model_params(self) -> None:
        for optimizer in self.chained_optimizers:
            optimizer.reload_model_params()

    def state_dict(self) -> list[dict[str, Any]]:
        return [optimizer.state_dict() for optimizer in self.chained_optimizers]

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> list[ShardedStateDict]:
        return [optimizer.sharded_state_dict(*args, **kwargs) for optimizer in self.chained_optimizers]

    def load_state_dict(self, state_dict: Sequence[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.chained_optimizers, state_dict, strict=True):
            optimizer.load_state_dict(state)
