"""The arithmetic that a training step needs, not counting anything computed twice."""

from megatron_npu.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig


def _attention_products(config: TransformerConfig, seq_length: int) -> float:
    """For one token in one layer. It attends to half of the sequence, on average."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    if not (isinstance(config, MLATransformerConfig) and config.multi_latent_attention):
        return config.kv_channels * (2 * hidden * (heads + config.num_query_groups) + heads * seq_length)
    queries, values = heads * (config.qk_head_dim + config.qk_pos_emb_head_dim), heads * config.v_head_dim
    for_queries = config.q_lora_rank * (hidden + queries) if config.q_lora_rank else hidden * queries
    for_keys_and_values = config.kv_lora_rank * (hidden + heads * config.qk_head_dim + values)
    rotary_key_and_output = hidden * (config.qk_pos_emb_head_dim + values)
    return for_queries + for_keys_and_values + rotary_key_and_output + (queries + values) * seq_length / 2


def flops_per_token(config: TransformerConfig, vocab_size: int, seq_length: int) -> float:
    """Matmuls and causal attention, forward and backward."""
    hidden, depths = config.hidden_size, config.mtp_num_layers or 0
    per_width = (3 if config.gated_linear_unit else 2) * hidden
    active_width = config.moe_router_topk * config.moe_ffn_hidden_size + (
        config.moe_shared_expert_intermediate_size or 0
    )
    moe = per_width * active_width + hidden * (config.num_moe_experts or 0)
    layers = [index for index in range(config.num_layers + depths) if not config.is_noop(index)]
    mlps = sum(moe if config.is_moe_layer(index) else per_width * config.ffn_hidden_size for index in layers)
    outputs = (1 + depths) * hidden * vocab_size + depths * 2 * hidden * hidden
    # A multiply and an add for each product, once forward and twice backward.
    return 6.0 * (len(layers) * _attention_products(config, seq_length) + mlps + outputs)
