"""Schedules: the order in which a step's micro-batches go forward and backward.

docs/pipelines.md ("How it works") says what each module does.
"""

from megatron_npu.core.pipeline_parallel import p2p_communication
from megatron_npu.core.pipeline_parallel.schedules import get_forward_backward_func

__all__ = ["get_forward_backward_func", "p2p_communication"]
