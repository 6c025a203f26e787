"""The KV cache under Megatron's later names."""
