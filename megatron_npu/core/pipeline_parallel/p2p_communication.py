from megatron_npu.core.compat.p2p_communication import *  # noqa: F403
from megatron_npu.core.compat.p2p_communication import _batched_p2p_ops  # noqa: F401
