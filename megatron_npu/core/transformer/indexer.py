"""The small network that scores the keys for sparse attention, and the log of the loss that trains it."""

from collections.abc import Callable, Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.ops.sparse_attention import Index
from megatron_npu.core.parameters.initialization import replicated_parameter
from megatron_npu.core.runtime import collectives
from megatron_npu.core.tensor_parallel.fp8 import keep_unquantized
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.multi_latent_attention import DownProjection
from megatron_npu.core.transformer.spec_utils import build_input_projection
from megatron_npu.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

LOSS = "indexer loss"
_KEY_EPSILON = 1e-6


class _KeyNorm(MegatronModule):
    """A LayerNorm, whatever the model's other norms are."""

    def __init__(self, config: MLATransformerConfig) -> None:
        super().__init__(config)
        self.weight = replicated_parameter(config, (config.index_head_dim,), None)
        self.bias = replicated_parameter(config, (config.index_head_dim,), None)
        torch.nn.init.ones_(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, _KEY_EPSILON)


class Indexer(MegatronModule):
    """Replicated over TP. Each rank runs it on its own share of the sequence."""

    config: MLATransformerConfig

    def __init__(self, config: MLATransformerConfig, is_trained: bool = True) -> None:
        super().__init__(config)
        assert config.q_lora_rank is not None
        heads, width = config.index_n_heads, config.index_head_dim
        self.wq_b = build_input_projection(DownProjection, config, config.q_lora_rank, heads * width)
        self.wk = build_input_projection(DownProjection, config, config.hidden_size, width)
        self.k_norm = _KeyNorm(config)
        self.weights_proj = build_input_projection(DownProjection, config, config.hidden_size, heads)
        keep_unquantized(self)  # 8 bits would change which keys are chosen
        self.is_trained = is_trained
        self.requires_grad_(is_trained)  # without a loss, only weight decay would change the weights
        self.clear_losses()

    def forward(self, hidden_states: Tensor, query_latent: Tensor, rotate: Callable[[Tensor], Tensor]) -> Index:
        """All tensors start with [s, b]. No gradient reaches the inputs. `rotate` applies RoPE to all that it gets."""
        config, x = self.config, hidden_states.detach()

        def rotated(heads: Tensor) -> Tensor:
            first, rest = heads.tensor_split([config.qk_pos_emb_head_dim], -1)
            return torch.cat([rotate(first), rest], -1)

        query = rotated(self.wq_b(query_latent.detach())[0].unflatten(-1, (config.index_n_heads, -1)))
        key = rotated(self.k_norm(self.wk(x)[0]).unsqueeze(2)).squeeze(2)
        return Index(query, key, self.weights_proj(x)[0] * (config.index_n_heads * config.index_head_dim) ** -0.5)

    def clear_losses(self) -> None:
        self.loss_total: Tensor | float = 0.0
        self.loss_passes = 0.0

    def note_loss(self, part: Tensor, ranks: int) -> None:
        """Records this rank's `part` of a micro-batch's loss, which is the sum of the parts of `ranks` ranks."""
        self.loss_total = self.loss_total + part.detach().float()
        self.loss_passes += 1 / ranks


def indexers_of(model: Iterable[torch.nn.Module]) -> list[Indexer]:
    return [module for chunk in model for module in chunk.modules() if isinstance(module, Indexer)]


def collect_indexer_loss(model: Iterable[torch.nn.Module], config: TransformerConfig) -> dict[str, float]:
    """The mean over the layers and the micro-batches since the last call, without the coefficient.

    Every rank must call this. It is empty if no indexer has been trained.
    """
    if not getattr(config.our_view(), "enable_dsa_indexer", False):
        return {}
    sums = torch.zeros(2, device=device.current_device())
    for indexer in indexers_of(model):
        sums[0] += indexer.loss_total
        sums[1] += indexer.loss_passes
        indexer.clear_losses()
    total, passes = collectives.all_reduce(sums, collectives.world(), what="the indexers' losses").wait().tolist()
    return {LOSS: total / passes} if passes else {}
