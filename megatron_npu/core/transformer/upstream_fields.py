"""Fields of Megatron's TransformerConfig that programs pass, and that switch nothing here."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from megatron_npu.core.transformer.enums import AttnBackend


@dataclasses.dataclass(kw_only=True)
class UnbuiltFields:
    """These change what is computed, so only their defaults are accepted."""

    apply_residual_connection_post_layernorm: bool = False
    fp32_residual_connection: bool = False
    account_for_embedding_in_pipeline_split: bool = False
    account_for_loss_in_pipeline_split: bool = False
    pipeline_model_parallel_split_rank: int | None = None
    moe_extended_tp: bool = False
    cpu_offloading: bool = False
    fp8_param: bool = False
    fp8_dot_product_attention: bool = False
    fp8_multi_head_attention: bool = False
    activation_func_fp8_input_store: bool = False
    init_model_with_meta_device: bool = False
    moe_router_topk_limited_devices: int | None = None
    moe_token_dropping: bool = False
    mrope_section: list[int] | None = None
    is_hybrid_model: bool = False
    heterogeneous_block_specs: bool = False

    def _unbuilt_problems(self) -> Iterator[str]:
        for field in dataclasses.fields(UnbuiltFields):
            if getattr(self, field.name):
                yield f"{field.name} is not supported; leave it at {field.default}"


@dataclasses.dataclass(kw_only=True)
class KernelHints:
    """In Megatron these choose between implementations with the same result. Here they have no effect."""

    bias_activation_fusion: bool = False
    persist_layer_norm: bool = False
    apply_query_key_layer_scaling: bool = False
    async_tensor_model_parallel_allreduce: bool = False
    tp_comm_overlap: bool = False
    distribute_saved_activations: bool | None = None
    param_sync_func: Any = None  # the wrapper waits for its own gathers
    attention_backend: AttnBackend = AttnBackend.auto
    deterministic_mode: bool = False
    cross_entropy_loss_fusion: bool = False
    cross_entropy_fusion_impl: str = "native"
    memory_efficient_layer_norm: bool = False
    disable_bf16_reduced_precision_matmul: bool = False
    clone_scatter_output_in_embedding: bool = True
    disable_parameter_transpose_cache: bool = False
    defer_embedding_wgrad_compute: bool = False
    wgrad_deferral_limit: int = 0
    pipeline_model_parallel_comm_backend: str | None = None
    use_ring_exchange_p2p: bool = False
    overlap_p2p_comm_warmup_flush: bool = False
    moe_enable_deepep: bool = False
    moe_per_layer_logging: bool = False
    use_te_rng_tracker: bool = False
    inference_rng_tracker: bool = False
    flash_decode: bool = False
    barrier_with_L1_time: bool = True
    test_mode: bool = False
    enable_cuda_graph: bool = False
    external_cuda_graph: bool = False
    # Details of what is refused or does nothing above.
    cuda_graph_use_single_mempool: bool = False
    cuda_graph_retain_backward_graph: bool = False
    cuda_graph_warmup_steps: int = 3
    cuda_graph_scope: str = "full"
    tp_comm_bulk_wgrad: bool = True
    tp_comm_bulk_dgrad: bool = True
    tp_comm_overlap_ag: bool = True
    tp_comm_overlap_rs: bool = True
    tp_comm_overlap_rs_dgrad: bool = False
    tp_comm_split_ag: bool = True
    tp_comm_atomic_ag: bool = False
    tp_comm_split_rs: bool = True
    tp_comm_atomic_rs: bool = False
    tp_comm_overlap_disable_qkv: bool = False
    tp_comm_overlap_disable_fc1: bool = False
    tp_comm_bootstrap_backend: str = "nccl"
    cpu_offloading_num_layers: int = 0
    cpu_offloading_activations: bool = True
    cpu_offloading_weights: bool = True
    fp8_margin: int = 0
    fp8_interval: int = 1
    fp8_amax_history_len: int = 1
    fp8_amax_compute_algo: str = "most_recent"
    tp_only_amax_red: bool = False
    mamba_state_dim: int = 128
    mamba_head_dim: int = 64
    mamba_num_groups: int = 8
