from tests.training.hugging_face.families.case import Case

# Caps and a window that these tiny models reach, and a scale that is not the head's.
GEMMA = {"head_dim": 8, "sliding_window": 4, "query_pre_attn_scalar": 3}
GEMMA |= {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "tie_word_embeddings": False}
PLAIN_GEMMA = {"head_dim": 8, "query_pre_attn_scalar": 8, "attn_logit_softcapping": None, "sliding_window": 5}
MINIMAX = {"head_dim": 8, "rotary_dim": 4, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 12}

CASES = [
    Case("gemma2", "gemma2", GEMMA, for_kernels={"attn_logit_softcapping": None}),
    Case("gemma2_tied", "gemma2", PLAIN_GEMMA | {"num_hidden_layers": 4}, is_slow=True),
    Case("glm4", "glm4", {"head_dim": 8}),
    Case("glm_z1", "glm4", {"head_dim": 12, "partial_rotary_factor": 1.0, "attention_bias": False}, is_slow=True),
    Case("glm", "glm", {"head_dim": 8}, is_slow=True),
    Case("minimax_m2", "minimax_m2", MINIMAX),
]
