"""A file for each family of models: its config keys, and the names of its tensors."""

from megatron_npu.training.hugging_face.families.bailing_moe import BAILING_MOE
from megatron_npu.training.hugging_face.families.deepseek_v2 import DEEPSEEK_V2
from megatron_npu.training.hugging_face.families.deepseek_v3 import DEEPSEEK_V3, KIMI_K2
from megatron_npu.training.hugging_face.families.deepseek_v32 import DEEPSEEK_V32
from megatron_npu.training.hugging_face.families.gemma2 import GEMMA2
from megatron_npu.training.hugging_face.families.glm4 import GLM, GLM4
from megatron_npu.training.hugging_face.families.glm4_moe import GLM4_MOE
from megatron_npu.training.hugging_face.families.glm_moe_dsa import GLM_MOE_DSA
from megatron_npu.training.hugging_face.families.gpt_oss import GPT_OSS
from megatron_npu.training.hugging_face.families.hy_v3 import HY_V3
from megatron_npu.training.hugging_face.families.llama import LLAMA
from megatron_npu.training.hugging_face.families.longcat_flash import LONGCAT_FLASH
from megatron_npu.training.hugging_face.families.minimax_m2 import MINIMAX_M2
from megatron_npu.training.hugging_face.families.mistral import MINISTRAL, MISTRAL
from megatron_npu.training.hugging_face.families.mixtral import MIXTRAL
from megatron_npu.training.hugging_face.families.qwen2 import QWEN2
from megatron_npu.training.hugging_face.families.qwen2_moe import QWEN2_MOE
from megatron_npu.training.hugging_face.families.qwen3 import QWEN3
from megatron_npu.training.hugging_face.families.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from megatron_npu.training.hugging_face.families.qwen3_moe import QWEN3_MOE
from megatron_npu.training.hugging_face.families.qwen3_next import QWEN3_NEXT

# A model trained from scratch is exported as the first family that can express it, or as that of --model-type-hf.
FAMILIES = (
    LLAMA,
    MISTRAL,
    MINISTRAL,
    GEMMA2,
    GLM,
    GLM4,
    QWEN2,
    QWEN3,
    QWEN3_MOE,
    QWEN2_MOE,
    QWEN3_NEXT,
    QWEN3_5,
    QWEN3_5_MOE,
    MIXTRAL,
    GPT_OSS,
    HY_V3,
    GLM4_MOE,
    BAILING_MOE,
    MINIMAX_M2,
    DEEPSEEK_V3,
    DEEPSEEK_V2,
    KIMI_K2,
    LONGCAT_FLASH,
    DEEPSEEK_V32,
    GLM_MOE_DSA,
)
