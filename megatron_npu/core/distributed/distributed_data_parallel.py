"""The wrapper that accumulates gradients in flat buffers and averages them over the data-parallel ranks."""

import contextlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core import parallel_state
from megatron_npu.core.dist_checkpointing.mapping import ShardedStateDict
from megatron_npu.core.dist_checkpointing.sharded_module import ModuleWrapper
from megatron_npu.core.distributed.distributed_data_parallel_config import DistributedDataParallelConfig
from megatron_npu.core.distributed.flat_buffer import FlatBuffer
from megatron_npu.core.distributed.param_gather import ParamGather
from megatron_npu.core.distributed.torch_optimizers import GradientLoan
from megatron_npu.core.features import features_of
from megatron_npu.core.ops.weight_gradients import set_gradient_owner
from megatron_npu.core.parameters.sharding import sharding_of
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Pending
from megatron_npu.errors import ConfigError


def holds_both_ends() -> bool:
    """Whether the first and the last stage are two chunks of this rank, as under DualPipeV."""
    pipeline = parallel_state.get_group("pp")
    return pipeline.size > 1 and set(parallel_state.get_stage_placement().end_ranks) == {pipeline.rank}


class DistributedDataParallel(ModuleWrapper):
    """Gradients are in each parameter's `main_grad`, and complete after `finalize_model_grads`.

    With `overlap_grad_reduce`, every backward pass of a step but the last must run under `no_sync()`.
    With `use_distributed_optimizer`, a rank has only its own share of the complete gradients: see `owned_grad`.
    """

    def __init__(
        self,
        config: Any,
        ddp_config: DistributedDataParallelConfig,
        module: torch.nn.Module,
        disable_bucketing: bool = False,
    ) -> None:
        super().__init__(config, module)
        self.ddp_config = ddp_config
        replicas = parallel_state.get_group("dp-cp").size
        # Experts too are divided by this, not by their own fewer replicas: dispatch has already summed over EP.
        self._scale = 1.0 if getattr(config, "calculate_per_token_loss", False) else 1 / replicas

        params = [param for param in module.parameters() if param.requires_grad][::-1]  # as backward reaches them
        is_bucketed = (ddp_config.overlap_grad_reduce or ddp_config.overlap_param_gather) and not disable_bucketing
        size = (ddp_config.bucket_size or max(40_000_000, 1_000_000 * replicas)) if is_bucketed else None
        self.flat_buffers = self._build_buffers(params, size)
        order = {param: index for index, param in enumerate(params)}
        # Buckets start in this fixed order, so ranks agree even if their gradients arrive in different ones.
        buckets = (bucket for buffer in self.flat_buffers for bucket in buffer.buckets)
        self.buckets = sorted(buckets, key=lambda bucket: max(order[param] for param in bucket.starts))
        self._bucket_index = {param: index for index, bucket in enumerate(self.buckets) for param in bucket.starts}
        self._defers_gather = ddp_config.overlap_param_gather
        self._gather = ParamGather(module, self.buckets, self._defers_gather)
        self._syncs, self._is_reduced = True, False
        self._forget_reductions()
        self._accumulators = [self._watch(param) for param in params]
        self._loan = GradientLoan(self)
        self.attached_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()  # they keep master weights of this chunk
        self._before_step: list[tuple[Tensor, Tensor]] = []

    def _build_buffers(self, params: list[Parameter], bucket_size: int | None) -> list[FlatBuffer]:
        features = features_of(self.config)
        in_fp32 = not features.o2_gradient and (
            self.ddp_config.grad_reduce_in_fp32
            or self.config.gradient_accumulation_fusion
            or features.gemm_gradient_accumulation_fusion
        )
        is_sharded, tied = self.ddp_config.use_distributed_optimizer, self.weight_tied_across_stages()
        kinds = defaultdict(list)
        for param in params:
            record = sharding_of(param)
            # A gradient that is later summed over PP or TP gets its own buffer, so that those ranks own the same range.
            partners = param is tied, record.has_partial_grad and record.tensor_group.size > 1
            # Vectors get one too: they have no weight decay, and would break up the optimizer's long ranges.
            kinds[record.data_group, param.dtype, param.dim() < 2, partners].append(param)
        return [
            FlatBuffer(alike, torch.float32 if in_fp32 else dtype, group, bucket_size, is_sharded)
            for (group, dtype, *_), alike in kinds.items()
        ]

    def weight_tied_across_stages(self) -> Parameter | None:
        """This chunk's copy of the trained embedding that the first and the last pipeline stage share."""
        model = self.module
        while not hasattr(model, "shared_embedding_or_output_weight") and hasattr(model, "module"):
            model = model.module
        is_tied = getattr(model, "share_embeddings_and_output_weights", False)
        is_tied = is_tied or getattr(model, "embeds_on_last_stage", False)  # multi-token prediction's copy
        if not is_tied or not (parallel_state.get_group("embedding").size > 1 or holds_both_ends()):
            return None
        weight = model.shared_embedding_or_output_weight()
        return weight if weight is not None and weight.requires_grad else None

    def owned_grad(self, param: Parameter) -> Tensor:
        """The flat part of `main_grad` that is complete on this rank after the reduction. It may be empty."""
        bucket = self.buckets[self._bucket_index[param]]
        return bucket.grads[bucket.owned][bucket.owned_span(param)]

    def require_params_in_buffers(self) -> None:
        """An optimizer updates the buffers, so a parameter that has been given other memory would stop training."""
        for bucket in self.buckets:
            storage = bucket.weights.untyped_storage()
            if (moved := next((p for p in bucket.starts if p.untyped_storage() is not storage), None)) is not None:
                name = next((name for name, param in self.module.named_parameters() if param is moved), "a parameter")
                raise ConfigError(
                    f"{name} was given new data after the model was wrapped, so the optimizer cannot update it. Use "
                    "param.data.copy_(...) to set a value, and library.offload to move the model to the host"
                )

    def _watch(self, param: Parameter) -> Any:
        """Hook the node that accumulates the gradient: it runs even when a fused backward hands it None."""
        on_gradient = weakref.WeakMethod(self._on_gradient)  # autograd's references are invisible to the collector

        def hook(*_: Any) -> None:
            if (method := on_gradient()) is not None:
                method(param)

        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(param).node
        node.register_hook(hook)
        set_gradient_owner(param, self)
        return node

    def _on_gradient(self, param: Parameter) -> None:
        index = self._bucket_index[param]
        if index < len(self._reductions):
            raise ConfigError(
                "a gradient arrived after its reduction had started; run all but a step's last backward under "
                "no_sync(), or turn off overlap_grad_reduce if recomputed layers share a parameter"
            )
        if self._is_reduced and self.buckets[index].is_sharded:
            raise ConfigError(
                "the distributed optimizer cannot add to gradients that it has already scattered; call "
                "zero_grad_buffer() between steps, and finalize_model_grads only after a step's last backward"
            )
        if param.grad is not None:
            param.main_grad.add_(param.grad)  # type: ignore[attr-defined]
            param.grad = None
        self._is_reduced = False
        if self.ddp_config.overlap_grad_reduce and self._syncs:
            self._past_last_backward.add(param)
            self._reduce_if_complete(param)

    def note_deferred(self, weight: Tensor) -> None:
        self._deferred[weight] += 1
        self._awaited[self._bucket_index[weight]].add(weight)  # type: ignore[index, arg-type]

    def note_added(self, weight: Tensor) -> None:
        self._deferred[weight] -= 1
        self._reduce_if_complete(weight)

    def _reduce_if_complete(self, param: Any) -> None:
        """A gradient is complete once the last backward pass has reached it, and no part of it waits in a queue."""
        if param in self._past_last_backward and not self._deferred[param]:
            self._awaited[self._bucket_index[param]].discard(param)
            while len(self._reductions) < len(self.buckets) and not self._awaited[len(self._reductions)]:
                self._start_next_reduction()

    def _start_next_reduction(self) -> None:
        self._reductions.append(self.buckets[len(self._reductions)].start_reduction(self._scale))

    def _forget_reductions(self) -> None:
        self._reductions: list[Pending] = []
        self._awaited = [set(bucket.starts) for bucket in self.buckets]
        self._past_last_backward: set[Tensor] = set()
        self._deferred: Counter[Tensor] = Counter()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self._syncs = self._syncs, False
        try:
            yield
        finally:
            self._syncs = outer

    def start_grad_sync(self, *unused: Any) -> None:
        if any(self._deferred.values()):
            raise ConfigError("some weight gradients are still deferred; run their queue before the reduction")
        while not self._is_reduced and len(self._reductions) < len(self.buckets):
            self._start_next_reduction()

    def finish_grad_sync(self) -> None:
        self.start_grad_sync()
        for reduction in self._reductions:
            reduction.wait()
        self._forget_reductions()
        self._is_reduced = True

    def scale_gradients(self, scaling_factor: float | torch.Tensor) -> None:
        for buffer in self.flat_buffers:
            buffer.grads.mul_(scaling_factor)

    def remember_buffers(self, buffers: list[Tensor]) -> None:
        """Save buffers of one shape that this step is about to change, in case the step is skipped."""
        if buffers and not self._before_step:
            self._before_step = list(zip(buffers, torch.stack(buffers), strict=True))

    def end_step(self, is_applied: bool) -> None:
        """Restore the saved buffers if the step was skipped."""
        for buffer, before in () if is_applied else self._before_step:
            buffer.copy_(before)
        self._before_step = []

    def zero_grad_buffer(self) -> None:
        for reduction in self._reductions:
            reduction.wait()
        self._forget_reductions()
        self._is_reduced, self._before_step = False, []
        for buffer in self.flat_buffers:
            buffer.grads.zero_()

    def broadcast_params(self) -> None:
        """Give every replica the weights of the first."""
        self.finish_param_sync()
        for buffer in self.flat_buffers:
            collectives.broadcast(buffer.weights, buffer.group, "the initial weights").wait()

    def start_param_sync(self, *unused: Any, force_sync: bool = False, force_dispatch: bool = False) -> None:
        """All-gather the weights. With `overlap_param_gather` this returns at once, and the forward pass waits."""
        self._gather.start()
        if force_sync or not self._defers_gather:
            self._gather.finish()

    def finish_param_sync(self) -> None:
        """With `overlap_param_gather`, call this before reading parameters between a step and the next forward."""
        self._gather.finish()

    def disable_forward_pre_hook(self, param_sync: bool = True) -> None:
        """Complete every gather at once, until `enable_forward_pre_hook`."""
        self._defers_gather = False
        self.finish_param_sync()

    def enable_forward_pre_hook(self) -> None:
        self._defers_gather = self.ddp_config.overlap_param_gather

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.finish_param_sync()
        return super().state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self.finish_param_sync()
        return super().load_state_dict(*args, **kwargs)

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> ShardedStateDict:
        self.finish_param_sync()
        return super().sharded_state_dict(*args, **kwargs)
