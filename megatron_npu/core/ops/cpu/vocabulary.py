"""The embedding and the cross entropy on a CPU."""

from torch import Tensor

from megatron_npu.core.ops.cross_entropy import CrossEntropy
from megatron_npu.core.ops.embedding import Embedding


class CpuEmbedding(Embedding):
    name = "torch"

    def add_grad_(self, total: Tensor, ids: Tensor, grad: Tensor) -> None:
        total.index_add_(0, ids, grad)  # deterministic on a CPU


class CpuCrossEntropy(CrossEntropy):
    name = "torch, in blocks that stay in the cache"
    block_elements = 2**18
