"""What a training framework of your own needs from a parallel model, as in reinforcement learning.

Nothing here reads the command line or `get_args()`. docs/library.md describes each function.
"""

from megatron_npu.library.building import build_model, build_optimizer, initialize
from megatron_npu.library.loading import load_weights
from megatron_npu.library.offloading import offload, restore
from megatron_npu.library.scoring import Scores, compute_gradients, token_log_probs
from megatron_npu.library.streaming import save_weights, stream_weights

__all__ = [
    "Scores",
    "build_model",
    "build_optimizer",
    "compute_gradients",
    "initialize",
    "load_weights",
    "offload",
    "restore",
    "save_weights",
    "stream_weights",
    "token_log_probs",
]
