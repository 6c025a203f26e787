from megatron_npu.training.hugging_face.families.family import DECODER
from megatron_npu.training.hugging_face.families.qwen2 import QWEN2

QWEN3 = DECODER.variant(
    "qwen3",
    "Qwen3ForCausalLM",
    fixed={"qk_layernorm": True},
    defaults={"head_dim": 128},
    required={"attention_bias": False},
    windows=QWEN2.windows,
)
