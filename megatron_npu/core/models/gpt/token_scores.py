"""A head for GPTModel that gives each label's log-probability and the entropy, in place of the loss."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatron_npu.core.tensor_parallel.cross_entropy import vocabulary_share
from megatron_npu.core.tensor_parallel.entropy import log_prob_and_entropy
from megatron_npu.core.tensor_parallel.output_loss import KEPT_CHUNK


def token_scores(model: Any, hidden_states: Tensor, labels: Tensor, temperature: float = 1.0) -> Tensor:
    """Hidden states [s, b, h] and labels [b, s] give [b, s, 2]. The logits are computed a chunk of tokens at a time."""
    layer, features = model.output_layer, model.config.features
    recomputes = features.loss_compute_mode == "chunk"
    # Under sequence parallelism the output layer joins the chunks of all tensor-parallel ranks.
    shares = layer.group.size if layer.sequence_parallel else 1
    size = max((features.loss_chunk_size if recomputes else KEPT_CHUNK) // shares, 1)

    def of_chunk(hidden: Tensor, own_labels: Tensor) -> Tensor:
        logits = model.output_logits(hidden.unsqueeze(1), gather=False).squeeze(1)
        share = vocabulary_share(model.vocab_size, logits.shape[1], layer.group)
        return log_prob_and_entropy(logits, own_labels.flatten(), share, temperature).view(shares, -1, 2)

    chunks = zip(hidden_states.flatten(0, 1).split(size), labels.t().reshape(shares, -1).split(size, 1), strict=True)
    if recomputes and torch.is_grad_enabled():
        parts = [checkpoint(of_chunk, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    else:
        parts = [of_chunk(*chunk) for chunk in chunks]
    return torch.cat(parts, 1).view(labels.shape[1], len(labels), 2).transpose(0, 1)
