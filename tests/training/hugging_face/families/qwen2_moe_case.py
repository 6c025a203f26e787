from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import EXPERTS

CASES = [Case("qwen2_moe", "qwen2_moe", EXPERTS | {"shared_expert_intermediate_size": 20, "mlp_only_layers": [0]})]
