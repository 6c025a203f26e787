from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import EXPERTS

WINDOW = {"sliding_window": 4, "head_dim": 8}
QWEN = WINDOW | {"use_sliding_window": True, "max_window_layers": 1}
TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "mistral": WINDOW,
    "ministral": WINDOW | TYPES,
    "mixtral": WINDOW | {"num_local_experts": 4},
    "qwen2": QWEN,
    "qwen3": QWEN | TYPES,
    "qwen3_moe": QWEN | EXPERTS | {"head_dim": 16},
    "qwen2_moe": QWEN | EXPERTS | {"shared_expert_intermediate_size": 20},
}
CASES = [Case(f"{name}_window", name, config, is_slow=True) for name, config in CONFIGS.items()]
