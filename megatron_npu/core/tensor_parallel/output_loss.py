"""The output layer and its cross entropy as one op, over chunks of tokens."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.cross_entropy import VocabularyShare
from megatron_npu.core.ops.kernels import Kernels
from megatron_npu.core.ops.main_grad import grad_after_fusion, main_grad_of
from megatron_npu.core.ops.matmul import without_autocast
from megatron_npu.core.ops.numerics import scale_
from megatron_npu.core.ops.softcap import cap_
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.tensor_parallel.cross_entropy import vocabulary_share
from megatron_npu.core.tensor_parallel.vocabulary import require_within_vocabulary

# Each chunk reads and writes the whole gradient of the weight, so smaller ones would wait for memory.
KEPT_CHUNK = 4096


@dataclasses.dataclass(frozen=True)
class _Head:
    kernels: Kernels
    group: Group
    share: VocabularyShare
    sequence_parallel: bool
    chunk_size: int
    cap: float | None

    def chunks(self, hidden: Tensor) -> tuple[Tensor, ...]:
        whole = collectives.all_gather(hidden, self.group).wait() if self.sequence_parallel else hidden
        return whole.reshape(-1, whole.shape[-1]).split(self.chunk_size)

    def evaluate(self, chunk: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The losses, then a divisor for each row and a numerator, whose quotient is the gradient of the logits."""
        kernel = self.kernels.cross_entropy
        if not self.cap:
            return kernel.of_hidden(chunk, weight, labels, self.share, self.kernels.dense)
        logits = self.kernels.dense.forward(chunk, weight)
        slopes = cap_(logits, self.cap, kernel.block_elements)
        return *kernel.of_logits_(logits, labels, self.share), logits.mul_(slopes)


class _OutputLoss(torch.autograd.Function):
    @staticmethod
    @without_autocast
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, head: _Head, fused: bool, keep: bool) -> Any:
        flat_labels, losses, kept = labels.reshape(-1), [], []
        for chunk, own_labels in zip(head.chunks(hidden), flat_labels.split(head.chunk_size), strict=True):
            own_losses, *gradient = head.evaluate(chunk, weight, own_labels)
            losses.append(own_losses)
            kept += gradient if keep else []
            del gradient  # before the next chunk's logits are made
        ctx.save_for_backward(hidden, weight, flat_labels, *kept)
        ctx.head, ctx.parameter = head, weight if fused else None
        return torch.cat(losses).view(labels.shape)

    @staticmethod
    @once_differentiable
    @without_autocast
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        head, (hidden, weight, labels, *kept) = ctx.head, ctx.saved_tensors
        wants_hidden, wants_weight = ctx.needs_input_grad[:2]
        chunks, size, sink = head.chunks(hidden), head.chunk_size, None
        if wants_weight and ctx.parameter is not None:
            sink = main_grad_of(ctx.parameter)
        elif wants_weight:
            sink = torch.zeros_like(weight, dtype=grad.dtype if len(chunks) > 1 else weight.dtype)
        grad_hidden = hidden.new_empty(len(labels), hidden.shape[-1])
        pieces = zip(chunks, labels.split(size), grad.reshape(-1, 1).split(size), grad_hidden.split(size), strict=True)
        for index, (chunk, own_labels, own_grad, grad_chunk) in enumerate(pieces):
            divisor, rows = kept[2 * index : 2 * index + 2] or head.evaluate(chunk, weight, own_labels)[1:]
            # Scaling the narrow factors spares a pass over the logits, but would leave the range of fp16.
            scale = own_grad / divisor
            if rows.dtype == torch.float16:
                rows, scale = scale_(rows, scale), torch.ones_like(scale)
            # The scale stays in fp32: many rows may share it, and its rounding would then not average out.
            products, columns = head.kernels.dense, slice(rows.shape[1])
            if wants_hidden:
                grad_chunk.copy_(products.input_grad(rows, weight[columns], out=grad_chunk) * scale)
            if sink is not None:
                products.add_weight_grad_(sink[columns], (chunk * scale).to(chunk.dtype), rows)
            del rows
        grad_weight = None
        if sink is not None:
            grad_weight = sink.to(weight.dtype) if ctx.parameter is None else grad_after_fusion(ctx.parameter)
        if not wants_hidden:
            return None, grad_weight, None, None, None, None
        reduce = collectives.reduce_scatter if head.sequence_parallel else collectives.all_reduce
        reducing = reduce(grad_hidden.view(-1, *hidden.shape[1:]), head.group, any_dtype=True)
        return reducing.wait(), grad_weight, None, None, None, None


def output_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    kernels: Kernels,
    *,
    group: Group,
    vocab_size: int,
    sequence_parallel: bool = False,
    fused: bool = False,
    recompute_size: int | None = None,
    cap: float | None = None,
) -> Tensor:
    """The fp32 loss of each token, from hidden [s, b, h], weight [vocabulary / tp, h] and labels [s, b].

    A negative label has a loss of 0. One tensor of the logits' size is saved for backward, in the model's dtype. With
    `recompute_size` it is not: backward recomputes the logits for that many tokens at a time, at the cost of a fourth
    matmul. `fused` adds the weight's gradient into its `main_grad`. A `cap` c turns each logit z into c tanh(z / c).
    """
    require_within_vocabulary(labels, vocab_size, "label", may_be_negative=True)
    share = vocabulary_share(vocab_size, len(weight), group)
    head = _Head(kernels, group, share, sequence_parallel, recompute_size or KEPT_CHUNK, cap)
    keep = not recompute_size and torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return _OutputLoss.apply(hidden, weight, labels, head, fused and weight.is_leaf, keep).masked_fill(labels < 0, 0)
