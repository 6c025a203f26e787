from megatron_npu.training.hugging_face.families.family import DECODER
from megatron_npu.training.hugging_face.families.windows import Windows

# transformers opens a Mistral config that has `layer_types` as a Ministral.
MISTRAL = DECODER.variant(
    "mistral",
    "MistralForCausalLM",
    defaults={"max_position_embeddings": 131072, "num_key_value_heads": 8},
    windows=Windows(writes_types=False),
)
MINISTRAL = MISTRAL.variant("ministral", "MinistralForCausalLM", windows=Windows())
