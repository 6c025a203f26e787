"""A module that shards a Hugging Face model over all ranks, and is called like the model."""

import contextlib
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import set_checkpoint_early_stop

from megatron_npu.core.fsdp2.clipping import clip_grad_norm
from megatron_npu.core.fsdp2.config import CPPlanConfig, ParallelEngineConfig, PlanError, dtype_named
from megatron_npu.core.fsdp2.expert_parallel import apply_expert_parallel
from megatron_npu.core.fsdp2.experts import RoutedExperts
from megatron_npu.core.fsdp2.kernels import use_fused_attention, use_fused_norms
from megatron_npu.core.fsdp2.listed_experts import give_idle_experts_gradients
from megatron_npu.core.fsdp2.loading import MetaModel, copy_from_first_rank, first_ranks_seed
from megatron_npu.core.fsdp2.lora import add_adapters, freeze, initialize_adapters
from megatron_npu.core.fsdp2.parallel_state import ParallelState
from megatron_npu.core.fsdp2.recompute import apply_recompute
from megatron_npu.core.fsdp2.sharding import CAN_MIX_TYPES, experts_need_units, shard_dense, shard_experts, units_of
from megatron_npu.core.fsdp2.tensor_parallel import apply_tensor_parallel
from megatron_npu.core.fsdp2.ulysses import Ulysses

_UNCAST_INPUTS = ("num_items_in_batch", "labels", "position_ids")


class ParallelEngine(nn.Module):
    """Changes `model` in place: its parameters keep their names and whole shapes, and become DTensors.

    The ranks with one `data_rank` pass the same whole sequences and get the model's own loss on them. Gradients are the
    mean over the data ranks, and add up over backward passes.
    """

    def __init__(
        self,
        config: ParallelEngineConfig,
        model: nn.Module,
        init_device: str = "cpu",
        weights_path: str | Path | None = None,
    ) -> None:
        super().__init__()
        self.config, self.model, self.init_device, self.weights_path = config, model, init_device, weights_path
        self._check_model()
        self.parallel_state = ParallelState(config)
        self.data_group = self.parallel_state.group("dp_fsdp")
        self.data_rank, self.data_size = self.data_group.rank, self.data_group.size
        self.quantization: str | None = None  # what is quantised and how, as a line for the log
        self.ulysses: Ulysses | None = None
        self._spread_experts: dict[str, RoutedExperts] = {}
        self._inputs = inspect.signature(model.forward).parameters
        base = getattr(model, "base_model", model)  # some heads forward use_cache to it through **kwargs
        self._takes_use_cache = "use_cache" in self._inputs or (
            any(each.kind is each.VAR_KEYWORD for each in self._inputs.values())
            and "use_cache" in inspect.signature(base.forward).parameters
        )

        meta_model = MetaModel(model, weights_path) if init_device == "meta" else None
        if meta_model is None:
            copy_from_first_rank(model)
        if config.use_fused_rmsnorm:
            use_fused_norms(model)
        if config.use_flash_attn and config.context_parallel_size == 1:
            use_fused_attention(model)
        self.apply_tp_modules()
        self.apply_ep_modules()
        self.apply_lora_modules()
        shard_experts(self._spread_experts, config.fsdp_plan, self.parallel_state)
        self.apply_cp_modules()
        self.apply_recompute_modules()
        self.apply_quantization_modules()
        self.apply_fsdp_modules()
        if meta_model is not None:
            meta_model.materialize()
        if config.lora_plan:
            initialize_adapters(model, first_ranks_seed())
        self._units = units_of(model)

    def _check_model(self) -> None:
        if units_of(self.model):
            raise PlanError("this model is sharded already; build a new one for each engine")
        if self.init_device == "meta":
            return
        if str(self.init_device).partition(":")[0] not in ("cpu", "cuda", "npu"):
            raise PlanError(f"init_device is {self.init_device!r}; use 'meta', or 'cpu' for a model that has weights")
        if self.weights_path is not None or any(t.is_meta for t in (*self.model.parameters(), *self.model.buffers())):
            raise PlanError("weights_path, and a model that was built on the meta device, need init_device='meta'")

    def apply_tp_modules(self) -> None:
        if self.config.tensor_parallel_size > 1:
            apply_tensor_parallel(self.model, self.config.tp_plan, self.parallel_state)

    def apply_ep_modules(self) -> None:
        self._spread_experts = apply_expert_parallel(self.model, self.config, self.parallel_state)

    def apply_lora_modules(self) -> None:
        if (plan := self.config.lora_plan) is None:
            return
        dtype = dtype_named(self.config.fsdp_plan.param_dtype)
        unsharded = [] if experts_need_units(self.parallel_state) else list(self._spread_experts.values())
        freeze(self.model, dtype, narrowed=[self.model] if CAN_MIX_TYPES else unsharded)
        add_adapters(self.model, plan, dtype)
        self.lora_config = plan  # where `lora_config_of` looks

    def apply_cp_modules(self) -> None:
        if self.config.context_parallel_size > 1:
            plan = self.config.cp_plan or CPPlanConfig()
            kind = plan.context_parallel_type or self.config.context_parallel_type
            self.ulysses = Ulysses(self.model, plan, self.parallel_state, is_ring=kind == "ring")

    def apply_recompute_modules(self) -> None:
        if self.config.recompute:
            apply_recompute(self.model, self.config.recompute_plan)

    def apply_quantization_modules(self) -> None:
        if not self.config.quantization_plan.quant_recipe:
            return
        from megatron_npu.core.fsdp2.quantization import apply_quantization

        try:
            self.quantization = apply_quantization(self.model, self.config.quantization_plan)
        except Exception as error:
            raise PlanError(f"quantization_plan cannot be applied: {error}") from error

    def apply_fsdp_modules(self) -> None:
        give_idle_experts_gradients(self.model)
        shard_dense(self.model, self._spread_experts, self.config.fsdp_plan, self.parallel_state)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        # A recomputation that stopped at its last saved tensor would leave the experts' transfers in flight.
        with set_checkpoint_early_stop(not self._spread_experts):
            args, kwargs = self._prepare(args, kwargs)
            output = self.model(*args, **kwargs)
        # So that `parameters()` gives the shards even if no backward pass follows.
        for unit in self._units[:1] if torch.is_grad_enabled() else self._units:
            unit.reshard()
        return output

    def _prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names = [name for name, each in self._inputs.items() if each.kind is each.POSITIONAL_OR_KEYWORD]
        if len(args) <= len(names) and all(each.kind is not each.POSITIONAL_ONLY for each in self._inputs.values()):
            args, kwargs = (), dict(**dict(zip(names, args, strict=False)), **kwargs)
        if self._takes_use_cache:
            is_cached = any(kwargs.get(key) is not None for key in ("cache", "past_key_values"))
            is_recomputed = self.config.recompute and torch.is_grad_enabled()
            if is_cached and is_recomputed:
                raise PlanError("recompute would fill the KV cache twice; pass none, or call under torch.no_grad()")
            if is_recomputed or (kwargs.get("use_cache") is None and not is_cached):
                kwargs["use_cache"] = False
        return tuple(map(self._cast, args)), {k: v if k in _UNCAST_INPUTS else self._cast(v) for k, v in kwargs.items()}

    def _cast(self, value: Any) -> Any:
        plan = self.config.fsdp_plan
        if plan.cast_forward_inputs and isinstance(value, Tensor) and value.is_floating_point():
            return value.to(dtype_named(plan.param_dtype) or value.dtype)
        return value

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes in here keep whole gradients on each rank, and the next one outside reduces them all.

        Without `reshard_after_forward`, the gathered weights stay until then too.
        """
        self._units[0].set_requires_gradient_sync(False)
        self._units[0].set_reshard_after_backward(self.config.fsdp_plan.reshard_after_forward)
        try:
            yield
        finally:
            self._units[0].set_requires_gradient_sync(True)
            self._units[0].set_reshard_after_backward(True)

    def clip_grad_norm_(
        self, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False, foreach: bool | None = None
    ) -> Tensor:
        """Clip the gradients of all meshes together. Returns the norm before that, the same on every rank."""
        return clip_grad_norm(self.model, max_norm, norm_type, error_if_nonfinite, foreach)


MindSpeedParallelEngine = ParallelEngine
