"""The arithmetic that a training step needs, not counting anything computed twice."""

from megatron_npu.core.transformer.transformer_config import TransformerConfig


def flops_per_token(config: TransformerConfig, vocab_size: int, seq_length: int) -> float:
    """Matmuls and causal attention, forward and backward."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    per_width = (3 if config.gated_linear_unit else 2) * hidden
    attention = config.kv_channels * (2 * hidden * (heads + config.num_query_groups) + heads * seq_length)
    active_width = config.moe_router_topk * config.moe_ffn_hidden_size + (
        config.moe_shared_expert_intermediate_size or 0
    )
    moe = per_width * active_width + hidden * (config.num_moe_experts or 0)
    layers = [index for index in range(config.num_layers) if not config.is_noop(index)]
    mlps = sum(moe if config.is_moe_layer(index) else per_width * config.ffn_hidden_size for index in layers)
    # A multiply and an add for each product, once forward and twice backward.
    return 6.0 * (len(layers) * attention + mlps + hidden * vocab_size)
