from megatron_npu.core.compat.rerun_state_machine import *  # noqa: F403
