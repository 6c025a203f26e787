"""Token ids [b, s] to hidden states [s, b, h]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_npu.core.parameters.initialization import new_parameter
from megatron_npu.core.parameters.sharding import describe
from megatron_npu.core.runtime.rng import activation_noise
from megatron_npu.core.tensor_parallel.layers import VocabParallelEmbedding
from megatron_npu.core.tensor_parallel.mappings import scatter_to_sequence_parallel_region
from megatron_npu.core.transformer.module import MegatronModule
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.errors import ConfigError


class _PositionEmbedding(MegatronModule):
    def __init__(self, config: TransformerConfig, positions: int) -> None:
        super().__init__(config)
        shape = (positions, config.hidden_size)
        self.weight = new_parameter(config, shape, describe(shape, initializer=config.init_method, matrices=()))

    def forward(self, position_ids: Tensor) -> Tensor:
        return F.embedding(position_ids, self.weight)


class LanguageModelEmbedding(MegatronModule):
    def __init__(
        self,
        config: TransformerConfig,
        vocab_size: int,
        max_sequence_length: int,
        position_embedding_type: str = "learned_absolute",
        num_tokentypes: int = 0,
        scatter_to_sequence_parallel: bool = True,
    ) -> None:
        super().__init__(config)
        if num_tokentypes:
            raise ConfigError("token type embeddings are not supported; leave num_tokentypes at 0")
        assert config.init_method is not None
        is_learned = position_embedding_type == "learned_absolute"
        self.scatters = config.sequence_parallel and scatter_to_sequence_parallel
        self.word_embeddings = VocabParallelEmbedding(
            vocab_size,
            config.hidden_size,
            init_method=config.init_method,
            reduce_scatter_embeddings=self.scatters and not is_learned,
            config=config,
        )
        self.position_embeddings = _PositionEmbedding(config, max_sequence_length) if is_learned else None

    def forward(self, input_ids: Tensor, position_ids: Tensor | None, tokentype_ids: None = None) -> Tensor:
        if tokentype_ids is not None:
            raise ConfigError("token type embeddings are not supported; leave tokentype_ids at None")
        hidden = self.word_embeddings(input_ids)
        if self.config.our_view().input_embeds_norm:  # Gemma was trained with this factor rounded to the dtype
            hidden = hidden * torch.tensor(self.config.hidden_size**0.5, dtype=hidden.dtype, device="cpu").item()
        if not self.word_embeddings.reduce_scatter_embeddings:
            if self.position_embeddings is not None:
                hidden = hidden + self.position_embeddings(position_ids)
            hidden = hidden.transpose(0, 1).contiguous()
            if self.scatters:
                hidden = scatter_to_sequence_parallel_region(hidden, self.word_embeddings.group)
        with activation_noise(self.scatters, when=self.training and self.config.hidden_dropout > 0):
            return F.dropout(hidden, self.config.hidden_dropout, self.training)
