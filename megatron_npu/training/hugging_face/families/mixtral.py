from megatron_npu.training.hugging_face.families.family import DECODER
from megatron_npu.training.hugging_face.families.rules import moe_rules
from megatron_npu.training.hugging_face.families.windows import Windows

MIXTRAL = DECODER.variant(
    "mixtral",
    "MixtralForCausalLM",
    settings={"num_local_experts": "num_moe_experts", "num_experts_per_tok": "moe_router_topk"},
    defaults={"rms_norm_eps": 1e-5, "rope_theta": 1e6, "max_position_embeddings": 131072, "num_experts_per_tok": 2},
    moe_mlp=moe_rules("block_sparse_moe", ("w1", "w3", "w2")),
    windows=Windows(None, reads_types=False, writes_types=False),
)
