"""Fields of Megatron's TransformerConfig that programs pass, and that switch nothing here."""

import dataclasses
from collections.abc import Iterator
from typing import Any


@dataclasses.dataclass(kw_only=True)
class UnbuiltFields:
    """These change what is computed, so only their defaults are accepted."""

    rotary_interleaved: bool = False
    layernorm_zero_centered_gamma: bool = False
    apply_residual_connection_post_layernorm: bool = False
    fp32_residual_connection: bool = False
    window_size: tuple[int, int] | None = None
    fp8: str | None = None
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False

    def _unbuilt_problems(self) -> Iterator[str]:
        for field in dataclasses.fields(UnbuiltFields):
            if getattr(self, field.name):
                yield f"{field.name} is not supported; leave it at {field.default}"


@dataclasses.dataclass(kw_only=True)
class KernelHints:
    """These choose between ways to the same result, of which there is one here."""

    bias_activation_fusion: bool = False
    persist_layer_norm: bool = False
    apply_query_key_layer_scaling: bool = False
    async_tensor_model_parallel_allreduce: bool = False
    tp_comm_overlap: bool = False
    cp_comm_type: Any = None
    distribute_saved_activations: bool | None = None
    param_sync_func: Any = None  # the wrapper waits for its own gathers
