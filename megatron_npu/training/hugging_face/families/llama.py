from megatron_npu.training.hugging_face.families.family import DECODER

LLAMA = DECODER.variant(
    "llama",
    "LlamaForCausalLM",
    other_names=("llama2",),
    settings={"attention_bias": "add_bias_linear", "mlp_bias": "add_bias_linear"},
    defaults={"max_position_embeddings": 2048, "attention_bias": False, "mlp_bias": False},
)
