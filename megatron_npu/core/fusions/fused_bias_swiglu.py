from megatron_npu.core.compat.fused_bias_swiglu import *  # noqa: F403
