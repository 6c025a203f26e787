from megatron_npu.training.hugging_face.families.family import DECODER
from megatron_npu.training.hugging_face.families.windows import Windows

QWEN2 = DECODER.variant(
    "qwen2",
    "Qwen2ForCausalLM",
    other_names=("qwen25",),
    fixed={"add_qkv_bias": True},
    windows=Windows(in_layer=lambda config, layer: layer >= config.get("max_window_layers", 28), has_switch=True),
)
