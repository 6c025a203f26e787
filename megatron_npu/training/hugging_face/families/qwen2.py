from megatron_npu.training.hugging_face.families.family import DECODER, Config


def uses_window(config: Config) -> bool:
    return bool(config.get("use_sliding_window")) and config.get("sliding_window", 4096) is not None


def _later_layers_use_window(config: Config) -> bool:
    if config.get("layer_types"):
        return set(config["layer_types"]) != {"full_attention"}
    return uses_window(config) and config.get("max_window_layers", 28) < config["num_hidden_layers"]


QWEN2 = DECODER.variant(
    "qwen2",
    "Qwen2ForCausalLM",
    other_names=("qwen25",),
    fixed={"add_qkv_bias": True},
    has_window=_later_layers_use_window,
)
