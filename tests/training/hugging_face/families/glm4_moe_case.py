from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import YARN

GLM = {"head_dim": 16, "attention_bias": True, "n_routed_experts": 8, "num_experts_per_tok": 3}
GLM |= {"moe_intermediate_size": 8, "routed_scaling_factor": 2.5}
GROUPS = {"n_group": 4, "topk_group": 2}
CASES = [
    Case("glm4_moe", "glm4_moe", GLM | GROUPS | {"use_qk_norm": True}),
    Case("glm4_moe_yarn", "glm4_moe", GLM | {"rope_parameters": YARN, "n_shared_experts": 2}, is_slow=True),
]
