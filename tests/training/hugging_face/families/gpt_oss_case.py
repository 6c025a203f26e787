from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import YARN

# The limit is low, so that it clamps a good share of the values.
TINY = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 4, "swiglu_limit": 1.0}
UNSCALED = {"rope_parameters": {"rope_type": "default"}, "layer_types": ["full_attention", "sliding_attention"]}
CASES = [
    Case("gpt_oss", "gpt_oss", TINY | {"rope_parameters": YARN | {"truncate": False}}),
    Case("gpt_oss_unscaled", "gpt_oss", TINY | UNSCALED | {"tie_word_embeddings": True}, is_slow=True),
]
