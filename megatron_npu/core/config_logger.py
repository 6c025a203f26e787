from megatron_npu.core.compat.config_logger import *  # noqa: F403
