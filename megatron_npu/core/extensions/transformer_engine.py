from megatron_npu.core.compat.transformer_engine import *  # noqa: F403
