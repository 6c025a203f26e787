from megatron_npu.core.compat.moe_utils import *  # noqa: F403
