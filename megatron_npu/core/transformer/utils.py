from megatron_npu.core.compat.sharded_state import *  # noqa: F403
