from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import YARN

LONGCAT = {"num_hidden_layers": ..., "intermediate_size": ..., "num_key_value_heads": ..., "num_layers": 2}
LONGCAT |= {"q_lora_rank": 10, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 8, "head_dim": 8}
LONGCAT |= {"v_head_dim": 6, "ffn_hidden_size": 20, "expert_ffn_hidden_size": 12, "routed_scaling_factor": 1.5}
LONGCAT |= {"n_routed_experts": 4, "zero_expert_num": 3, "moe_topk": 3, "rms_norm_eps": 1e-2}

CASES = [
    Case("longcat_flash", "longcat_flash", LONGCAT),
    Case(
        "longcat_flash_yarn",
        "longcat_flash",
        LONGCAT | {"zero_expert_num": 0, "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
        is_slow=True,
    ),
]
