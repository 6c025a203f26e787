from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import DEEPSEEK, YARN

# With few heads many scores are exactly 0, and transformers chooses among those as torch.topk happens to.
SPARSE = DEEPSEEK | {"index_topk": 4, "index_n_heads": 32, "index_head_dim": 12}
V32 = SPARSE | {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}}
GLM = SPARSE | {"n_group": 1, "topk_group": 1, "num_hidden_layers": 4}
NO_LOSS = "--indexer-loss-coeff 0"  # transformers lacks it
LORA = "linear_qkv linear_q_up_proj linear_kv_up_proj linear_proj"
CASES = [
    Case("deepseek_v32", "deepseek_v32", V32, NO_LOSS, lora=LORA, is_slow=True),
    Case("glm52", "glm_moe_dsa", GLM | {"index_topk_freq": 2, "index_skip_topk_offset": 1}, NO_LOSS, lora=LORA),
    Case("glm5_pattern", "glm_moe_dsa", GLM | {"index_topk_pattern": "FFFS"}, NO_LOSS, lora=LORA, is_slow=True),
]
