from megatron_npu.core.compat.timers import *  # noqa: F403
