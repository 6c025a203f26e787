"""The workloads' Qwen3-MoE in each peer of `bench step`, as a module that gives the mean loss of a batch of ids."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_npu.tools.bench.workloads import Workload


class _WithLoss(nn.Module):
    def __init__(self, model: nn.Module, loss: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, ids: Tensor) -> Tensor:
        return self.loss(ids)


def _cross_entropy(logits: Tensor, ids: Tensor) -> Tensor:
    return F.cross_entropy(logits.float().flatten(0, 1), ids.roll(-1, 1).flatten())


def transformers_model(work: Workload, experts_implementation: str) -> Any:
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    config = Qwen3MoeConfig(
        vocab_size=work.vocabulary,
        hidden_size=work.hidden,
        num_hidden_layers=work.layers,
        num_attention_heads=work.heads,
        num_key_value_heads=work.groups,
        head_dim=work.head_width,
        num_experts=work.experts,
        num_experts_per_tok=work.topk,
        moe_intermediate_size=work.expert_width,
        norm_topk_prob=True,
        tie_word_embeddings=False,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="sdpa", experts_implementation=experts_implementation
    )


def _transformers(work: Workload, dtype: torch.dtype, experts: str, compiled: bool = False) -> nn.Module:
    model = transformers_model(work, experts)
    if compiled:
        model.compile()
    return _WithLoss(model, lambda ids: model(input_ids=ids, labels=ids).loss)


def _transformers_with_compiled_layers(work: Workload, dtype: torch.dtype) -> nn.Module:
    model, loss = transformers_model(work, "grouped_mm"), torch.compile(_cross_entropy)
    for layer in model.model.layers:
        layer.compile()
    return _WithLoss(model, lambda ids: loss(model(input_ids=ids).logits, ids))


def _liger(work: Workload, dtype: torch.dtype, with_experts: bool) -> nn.Module:
    """Liger replaces classes of transformers, which is harmless in a process that runs nothing else."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3_moe

    apply_liger_kernel_to_qwen3_moe(swiglu=with_experts)
    return _transformers(work, dtype, "eager" if with_experts else "grouped_mm")


def _torchtitan(work: Workload, dtype: torch.dtype) -> nn.Module:
    from torchtitan.config.job_config import Compile
    from torchtitan.models.llama4.infra.parallelize import apply_compile
    from torchtitan.models.moe import MoEArgs
    from torchtitan.models.qwen3 import Qwen3Model, Qwen3ModelArgs

    routing = MoEArgs(
        num_experts=work.experts,
        num_shared_experts=0,
        top_k=work.topk,
        score_func="softmax",
        route_norm=True,
        score_before_experts=False,
        load_balance_coeff=None,
    )
    sizes = Qwen3ModelArgs(
        vocab_size=work.vocabulary,
        dim=work.hidden,
        n_layers=work.layers,
        n_heads=work.heads,
        n_kv_heads=work.groups,
        head_dim=work.head_width,
        max_seq_len=work.length,
        moe_enabled=True,
        moe_inter_dim=work.expert_width,
        moe_args=routing,
    )
    model, loss = Qwen3Model(sizes), torch.compile(_cross_entropy)
    with torch.no_grad():
        model.init_weights()
    apply_compile(model, Compile(), ep_enabled=False)
    return _WithLoss(model, lambda ids: loss(model(ids), ids))


class _FusedAttention(nn.Module):
    """Without Transformer Engine, Megatron's own attention would store every score."""

    def __init__(self, **settings: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **settings: Any) -> Tensor:
        query, key, value = (x.movedim(0, 2) for x in (query, key, value))  # [s, b, heads, d] to [b, heads, s, d]
        context = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return context.movedim(2, 0).flatten(2)


def _megatron_core(work: Workload, dtype: torch.dtype) -> nn.Module:
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

    vars(moe_utils).setdefault("te_general_gemm", None)  # without Transformer Engine, 0.16 reads this name unset
    parallel_state.initialize_model_parallel()
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    norms = {"normalization": "RMSNorm", "qk_layernorm": True}
    config = TransformerConfig(
        num_layers=work.layers,
        hidden_size=work.hidden,
        num_attention_heads=work.heads,
        num_query_groups=work.groups,
        kv_channels=work.head_width,
        num_moe_experts=work.experts,
        moe_ffn_hidden_size=work.expert_width,
        moe_router_topk=work.topk,
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",
        gated_linear_unit=True,
        activation_func=F.silu,
        bias_activation_fusion=True,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        **norms,
    )
    layer = get_gpt_layer_local_spec(num_experts=work.experts, **norms)
    layer.submodules.self_attention.submodules.core_attention = _FusedAttention
    model = GPTModel(config, layer, work.vocabulary, work.length, position_embedding_type="rope")
    return _WithLoss(model, lambda ids: model(ids, None, None, labels=ids.roll(-1, 1)).mean())


@dataclasses.dataclass(frozen=True)
class PeerModel:
    package: str  # as pip names it
    build: Callable[[Workload, torch.dtype], nn.Module]
    default_on: tuple[str, ...] = ("cuda",)


_GROUPED, _EAGER = (functools.partial(_transformers, experts=kind) for kind in ("grouped_mm", "eager"))
PEER_MODELS = {
    "grouped_mm": PeerModel("transformers", _GROUPED, ("cpu", "cuda", "npu")),
    "grouped_mm-compiled": PeerModel("transformers", functools.partial(_GROUPED, compiled=True), ("cpu", "cuda")),
    "grouped_mm-compiled-layers": PeerModel("transformers", _transformers_with_compiled_layers),
    "eager": PeerModel("transformers", _EAGER, ("cpu", "npu")),
    "eager-compiled": PeerModel("transformers", functools.partial(_EAGER, compiled=True), ("cpu",)),
    "liger": PeerModel("liger-kernel", functools.partial(_liger, with_experts=False)),
    "liger-experts": PeerModel("liger-kernel", functools.partial(_liger, with_experts=True)),
    "torchtitan": PeerModel("torchtitan", _torchtitan),
    "megatron-core": PeerModel("megatron-core", _megatron_core),
}
