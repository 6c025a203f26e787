"""Which version of each op runs. The choice is made once, from the device, the dtype, the level and the flags."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from megatron_npu.core import device
from megatron_npu.core.ops import npu, triton
from megatron_npu.core.ops.adamw import AdamW
from megatron_npu.core.ops.attention import Attention
from megatron_npu.core.ops.cpu.attention import CpuAttention
from megatron_npu.core.ops.cpu.grouped_matmul import CpuGroupedProducts
from megatron_npu.core.ops.cpu.vocabulary import CpuCrossEntropy, CpuEmbedding
from megatron_npu.core.ops.cross_entropy import CrossEntropy
from megatron_npu.core.ops.cuda import CudaAttention, CudaBlocks
from megatron_npu.core.ops.embedding import Embedding
from megatron_npu.core.ops.grouped_matmul import GroupedProducts
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.ops.mxfp8 import Formats, MXDenseProducts, MXGroupedProducts
from megatron_npu.core.ops.norm import PlainRMSNorm, RMSNorm
from megatron_npu.core.ops.npu import cross_entropy as ascend_loss
from megatron_npu.core.ops.npu import mxfp8 as ascend_mxfp8
from megatron_npu.core.ops.npu.adamw import AscendAdamW
from megatron_npu.core.ops.npu.attention import AscendAttention, AscendBlocks
from megatron_npu.core.ops.npu.matmul import AscendDenseProducts, AscendGroupedProducts
from megatron_npu.core.ops.npu.norm import AscendRMSNorm
from megatron_npu.core.ops.npu.permute import AscendPermuter
from megatron_npu.core.ops.npu.rotary import AscendRotary
from megatron_npu.core.ops.npu.sparse_attention import AscendIndexerLoss, AscendKeyChooser, AscendSparseAttention
from megatron_npu.core.ops.npu.swiglu import AscendSwiGLU
from megatron_npu.core.ops.permute import Permuter
from megatron_npu.core.ops.rotary import PlainRotary, Rotary
from megatron_npu.core.ops.sparse_attention import IndexerLoss, KeyChooser, SparseAttention
from megatron_npu.core.ops.swiglu import PlainSwiGLU, SwiGLU

# The ops whose fused kernels need a flag, and the name of that option.
FLAGS = {
    "attention": "use_flash_attn",
    "key_choice": "use_fused_lightning_indexer",
    "sparse_attention": "use_sparse_flash_attn",
    "indexer_loss": "use_fused_lightning_indexer_loss",
    "rms_norm": "use_fused_rmsnorm",
    "swiglu": "use_fused_swiglu",
    "rotary": "use_fused_rotary_pos_emb",
    "permutation": "moe_permute_fusion",
}


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The defaults run on any device, in torch's own ops."""

    embedding: Embedding = dataclasses.field(default_factory=Embedding)
    dense: DenseProducts = dataclasses.field(default_factory=DenseProducts)
    rms_norm: RMSNorm = dataclasses.field(default_factory=RMSNorm)
    rotary: Rotary = dataclasses.field(default_factory=Rotary)
    attention: Attention = dataclasses.field(default_factory=Attention)
    swiglu: SwiGLU = dataclasses.field(default_factory=SwiGLU)
    permutation: Permuter = dataclasses.field(default_factory=Permuter)
    grouped: GroupedProducts = dataclasses.field(default_factory=GroupedProducts)
    cross_entropy: CrossEntropy = dataclasses.field(default_factory=CrossEntropy)
    adamw: AdamW = dataclasses.field(default_factory=AdamW)
    key_choice: KeyChooser = dataclasses.field(default_factory=KeyChooser)
    sparse_attention: SparseAttention = dataclasses.field(default_factory=SparseAttention)
    indexer_loss: IndexerLoss = dataclasses.field(default_factory=IndexerLoss)

    def names(self) -> dict[str, str]:
        return {field.name: getattr(self, field.name).name for field in dataclasses.fields(self)}

    def in_mxfp8(self, formats: Formats) -> "Kernels":
        """These kernels, with the dense and grouped products in MXFP8."""
        dense, grouped = MXDenseProducts, MXGroupedProducts
        if npu.is_present() and ascend_mxfp8.has_kernels():
            dense, grouped = ascend_mxfp8.AscendMXDenseProducts, ascend_mxfp8.AscendMXGroupedProducts
        return dataclasses.replace(self, dense=dense(formats), grouped=grouped(formats, self.grouped))


def _for_the_device(kind: str) -> dict[str, Any]:
    """The kernels that this kind of device uses at every optimization level."""
    if kind == "npu":
        return {"dense": AscendDenseProducts(), "adamw": AscendAdamW()}
    if kind == "cuda":
        return {"attention": Attention(CudaBlocks())}
    vocabulary = {"embedding": CpuEmbedding(), "cross_entropy": CpuCrossEntropy()}
    return {"attention": CpuAttention(), "grouped": CpuGroupedProducts(), **vocabulary}


def _ascend(dtype: torch.dtype, pads_values: bool, fuses_merge: bool) -> dict[str, Any]:
    kernels = {
        "rms_norm": AscendRMSNorm(),
        "rotary": AscendRotary(),
        "attention": AscendAttention(pads_values, fuses_merge),
        "key_choice": AscendKeyChooser(),
        "sparse_attention": AscendSparseAttention(),
        "indexer_loss": AscendIndexerLoss(),
        "swiglu": AscendSwiGLU(),
        "permutation": AscendPermuter(),
        "grouped": AscendGroupedProducts(),
    }
    if dtype == torch.bfloat16 and ascend_loss.has_kernels():
        kernels["cross_entropy"] = ascend_loss.AscendCrossEntropy()
    return kernels


def _triton(dtype: torch.dtype) -> dict[str, Any]:
    if dtype not in triton.dtypes() or triton.why_unusable():
        return {}
    from megatron_npu.core.ops.triton import adamw, cross_entropy, grouped_matmul, norm, permute, rotary, swiglu

    return {
        "rms_norm": norm.TritonRMSNorm(),
        "rotary": rotary.TritonRotary(),
        "swiglu": swiglu.TritonSwiGLU(),
        "permutation": permute.TritonPermuter(),
        "grouped": grouped_matmul.TritonGroupedProducts(dtype),
        "cross_entropy": cross_entropy.TritonCrossEntropy(),
        "adamw": adamw.TritonAdamW(),
    }


def choose_kernels(
    dtype: torch.dtype = torch.float32,
    level: int = 1,
    flagged: Collection[str] = FLAGS,
    pads_values: bool = False,
    fuses_merge: bool = False,
) -> Kernels:
    """The kernels for this process's device. `flagged` holds the ops in `FLAGS` whose flag is set."""
    kind = "npu" if npu.is_present() else device.device_type()
    chosen = _for_the_device(kind)
    if level == 0:
        return Kernels(**chosen, rms_norm=PlainRMSNorm(), rotary=PlainRotary(), swiglu=PlainSwiGLU())
    if kind == "npu":  # even without the flag, since SDPA on an NPU runs the same kernel
        chosen["attention"] = Attention(AscendBlocks(pads_values, fuses_merge=False))
    fused = _ascend(dtype, pads_values, fuses_merge) if kind == "npu" else _triton(dtype)
    fused |= {"attention": CudaAttention()} if kind == "cuda" else {}
    return Kernels(**chosen | {op: kernel for op, kernel in fused.items() if op in flagged or op not in FLAGS})
