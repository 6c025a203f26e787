from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import EXPERTS

LINEAR, FULL = "linear_attention", "full_attention"
HYBRID = {"head_dim": 16, "layer_types": [LINEAR, FULL], "linear_num_key_heads": 2, "linear_num_value_heads": 6}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 5}
MOE = HYBRID | EXPERTS | {"shared_expert_intermediate_size": 20}


def _remembers_long(model):
    """With decays near 1, a state that ran on into the next document would show."""
    for name, param in model.named_parameters():
        param -= 2 * name.endswith("A_log") + ("norm" in name and "linear_attn" not in name)


_COMMON = {"flags": "--mamba-chunk-size 5", "lora": "in_proj out_proj linear_qkv linear_fc2", "adjust": _remembers_long}
QWEN3_NEXT = Case("qwen3_next", "qwen3_next", MOE, **_COMMON)
QWEN3_5 = Case("qwen3_5", "qwen3_5_text", HYBRID | {"tie_word_embeddings": True}, **_COMMON)
QWEN3_5_MOE = Case(
    "qwen3_5_moe",
    "qwen3_5_moe_text",
    MOE | {"intermediate_size": ...},
    **_COMMON,
    described_as="qwen3_next",
    is_slow=True,
)
_WITHOUT_ATTENTION = HYBRID | {"num_experts": 0, "layer_types": [LINEAR] * 2, "linear_conv_kernel_dim": 2}
_WITHOUT_ATTENTION |= {"use_cache": False}  # transformers has no cache for such a model
CASES = [
    QWEN3_NEXT,
    QWEN3_5,
    QWEN3_5_MOE,
    Case(
        "qwen3_next_dense", "qwen3_next", _WITHOUT_ATTENTION, described_as="qwen3_5_text", is_slow=True, lora="in_proj"
    ),
]
