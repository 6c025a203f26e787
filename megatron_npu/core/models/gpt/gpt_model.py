"""GPTModel: embedding, decoder and output layer."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.config_logger import has_config_logger_enabled, log_config_to_disk
from megatron_npu.core.context_parallel.ulysses import in_order, own_positions
from megatron_npu.core.enums import ModelType
from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_mtp_block_spec
from megatron_npu.core.ops.selection import Selection
from megatron_npu.core.ops.softcap import capped
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.parameters.initialization import initialized_by_name
from megatron_npu.core.parameters.sharding import set_sharding, sharding_of
from megatron_npu.core.runtime import collectives
from megatron_npu.core.tensor_parallel import mappings
from megatron_npu.core.tensor_parallel.cross_entropy import vocab_parallel_cross_entropy
from megatron_npu.core.tensor_parallel.layers import ColumnParallelLinear
from megatron_npu.core.tensor_parallel.output_loss import output_loss
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.module import MegatronModule, is_standard
from megatron_npu.core.transformer.multi_latent_attention import latent_rotary_embedding
from megatron_npu.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlock,
    MultiTokenPredictionBlockSubmodules,
)
from megatron_npu.core.transformer.rotary_embedding import Llama3Scaling, RopeScaling, RotaryEmbedding, with_tables
from megatron_npu.core.transformer.spec_utils import ModuleSpec
from megatron_npu.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from megatron_npu.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from megatron_npu.errors import ConfigError

PositionEmbeddingType = Literal["learned_absolute", "rope", "none"]
Head = Callable[[Tensor, Tensor], Tensor]  # as `GPTModel.token_losses`; its result may have further axes


class GPTModel(MegatronModule):
    """`vocab_size` need not divide by TP: rows added to make it divide stay out of the softmax and of checkpoints.

    With `config.mtp_num_layers` and no `mtp_block_spec`, MTP's layers are like the decoder's last one.
    """

    def __init__(
        self,
        config: TransformerConfig,
        transformer_layer_spec: ModuleSpec | TransformerBlockSubmodules,
        vocab_size: int,
        max_sequence_length: int,
        pre_process: bool = True,
        post_process: bool = True,
        fp16_lm_cross_entropy: bool = False,
        parallel_output: bool = True,
        share_embeddings_and_output_weights: bool = False,
        position_embedding_type: PositionEmbeddingType = "learned_absolute",
        rotary_percent: float = 1.0,
        rotary_base: float = 10000,
        rope_scaling: bool | RopeScaling = False,
        rope_scaling_factor: float = 8.0,
        scatter_embedding_sequence_parallel: bool = True,
        seq_len_interpolation_factor: float | None = None,
        mtp_block_spec: ModuleSpec | MultiTokenPredictionBlockSubmodules | None = None,
    ) -> None:
        super().__init__(config)
        if has_config_logger_enabled(config):
            log_config_to_disk(config, locals())
        if fp16_lm_cross_entropy:
            raise ConfigError("fp16_lm_cross_entropy is not supported; leave it off")
        if config.mtp_num_layers and position_embedding_type == "learned_absolute":
            raise ConfigError("mtp_num_layers cannot be combined with learned positions; use rope")
        if position_embedding_type not in ("learned_absolute", "rope", "none"):
            raise ConfigError(f"position_embedding_type is {position_embedding_type!r}; use learned_absolute or rope")
        self.vocab_size, self.max_sequence_length = vocab_size, max_sequence_length
        self.pre_process, self.post_process, self.parallel_output = pre_process, post_process, parallel_output
        self.share_embeddings_and_output_weights = share_embeddings_and_output_weights
        self.position_embedding_type, self.model_type = position_embedding_type, ModelType.encoder_or_decoder
        self.context_group, self.kernels = config.group("cp"), config.kernels()
        self.sequence_shares = self.context_group.size * (config.group("tp").size if config.sequence_parallel else 1)
        self.embeds_on_last_stage = bool(config.mtp_num_layers)
        self.mtp_process = post_process and (self.embeds_on_last_stage or mtp_block_spec is not None)
        self.has_embedding = pre_process or self.mtp_process
        scaling = _chosen_scaling(rope_scaling, rope_scaling_factor, config.rope_scaling)
        seq_len_interpolation_factor = seq_len_interpolation_factor or config.rotary_seq_len_interpolation_factor
        if isinstance(config, MLATransformerConfig) and config.multi_latent_attention:
            self.rotary_pos_emb = latent_rotary_embedding(config, scaling, seq_len_interpolation_factor)
        elif position_embedding_type == "rope":
            self.rotary_pos_emb = RotaryEmbedding(
                config.kv_channels,
                rotary_percent,
                seq_len_interpolation_factor=seq_len_interpolation_factor,
                rotary_base=rotary_base,
                scaling=scaling,
            )
        with initialized_by_name(self, config):
            if self.has_embedding:
                self.embedding = LanguageModelEmbedding(
                    config,
                    vocab_size,
                    max_sequence_length,
                    position_embedding_type,
                    scatter_to_sequence_parallel=scatter_embedding_sequence_parallel,
                )
                if not pre_process:
                    _mark_as_copy(self.embedding.word_embeddings.weight)
            self.decoder = TransformerBlock(
                config, transformer_layer_spec, pre_process=pre_process, post_process=post_process
            )
            if self.mtp_process:
                if (mtp_spec := mtp_block_spec or get_gpt_mtp_block_spec(config, transformer_layer_spec)) is None:
                    raise ConfigError("MTP belongs on the last pipeline stage; set post_process only there")
                self.mtp = MultiTokenPredictionBlock(config, mtp_spec)
            if post_process:
                self.output_layer = self._build_output_layer()
        kinds = {module.attn_mask_type for module in self.decoder.modules() if hasattr(module, "attn_mask_type")}
        self._is_causal = kinds == {AttnMaskType.causal}
        # Several layers contribute to these gradients, which Megatron's wrapper must be told.
        if self.has_embedding and (share_embeddings_and_output_weights or self.mtp_process):
            self.embedding.word_embeddings.weight.zero_out_wgrad = post_process  # type: ignore[attr-defined]
        if self.mtp_process and self.output_layer.weight is not None:
            self.output_layer.weight.zero_out_wgrad = True  # type: ignore[attr-defined]

    def _build_output_layer(self) -> ColumnParallelLinear:
        assert self.config.init_method is not None
        is_tied = self.share_embeddings_and_output_weights
        layer = ColumnParallelLinear(
            self.config.hidden_size,
            self.vocab_size,
            config=self.config,
            init_method=self.config.init_method,
            bias=False,
            gather_output=not self.parallel_output,
            skip_weight_param_allocation=is_tied and self.has_embedding,
            is_vocabulary=True,
        )
        if is_tied and layer.weight is not None:
            # Under the embedding's name, this copy starts with the embedding's values and loads from its entry.
            self.global_names = {"output_layer": "embedding.word_embeddings"}
            _mark_as_copy(layer.weight)
        return layer

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        if self.has_embedding:
            return self.embedding.word_embeddings.weight
        return self.output_layer.weight if self.post_process else None

    def set_input_tensor(self, input_tensor: Tensor | Sequence[Tensor | None] | None) -> None:
        tensors = input_tensor if isinstance(input_tensor, Sequence) else [input_tensor]
        if self.pre_process:
            return
        if len(tensors) != 1:
            raise ConfigError(f"GPTModel takes one tensor from the previous stage, not {len(tensors)}")
        self.decoder.set_input_tensor(tensors[0])

    def forward(
        self,
        input_ids: Tensor | None,
        position_ids: Tensor | None,
        attention_mask: Tensor | None,
        decoder_input: Tensor | None = None,
        labels: Tensor | None = None,
        inference_context: InferenceParams | None = None,
        packed_seq_params: PackedSeqParams | None = None,
        extra_block_kwargs: dict[str, Any] | None = None,
        runtime_gather_output: bool | None = None,
        *,
        inference_params: InferenceParams | None = None,
        loss_mask: Tensor | None = None,
        is_target: Tensor | None = None,
        head: Head | None = None,
    ) -> Tensor:
        """The loss per token [b, s] if there are labels, else logits [b, s, vocabulary]; before the last stage, the
        hidden states. An `attention_mask` of None is the causal one. `loss_mask` is for the caller to apply to
        those losses; here it masks MTP's, which join in backward.

        `is_target` is a bool mask on the host, of whole sequences also under context parallelism. With it, the output
        layer runs only on those tokens, for MTP too, and the losses of the others are 0. A `head` replaces the main
        loss, and not MTP's."""
        if decoder_input is None and self.pre_process:
            decoder_input = self.embedding(input_ids, position_ids)
        cache = inference_context or inference_params
        first_states = decoder_input if self.pre_process else self.decoder.input_tensor
        if cache is not None and self.context_group.size > 1:
            raise ConfigError("a KV cache cannot be combined with context parallelism; generate with a size of 1")
        mask = self._with_all_rows(attention_mask)
        mask = _unless_causal(mask) if self._is_causal else mask
        layer_inputs = {
            **self._rotary_inputs(first_states, cache.sequence_len_offset if cache else 0),
            "inference_context": cache,
            "packed_seq_params": packed_seq_params,
            **(extra_block_kwargs or {}),
        }
        hidden_states = self.decoder(decoder_input, mask, **layer_inputs)
        if not self.post_process:
            return hidden_states
        if labels is not None:
            if self.mtp_process and (self.training or torch.is_grad_enabled()):
                if input_ids is None:
                    raise ConfigError("MTP embeds the tokens again; pass input_ids on the last pipeline stage too")
                hidden_states = self.mtp(
                    *(input_ids, position_ids, hidden_states, mask, labels),
                    loss_mask=loss_mask,
                    embedding=self.embedding,
                    token_losses=functools.partial(self._losses, recompute=self.config.mtp_mem_efficient_logits),
                    extra_block_kwargs=layer_inputs,
                    is_target=is_target,
                )
            return self._losses(hidden_states, labels, is_target, head)
        gather = not self.parallel_output if runtime_gather_output is None else runtime_gather_output
        logits = self.output_logits(hidden_states, gather)
        return (logits if gather else self._without_padding(logits)).transpose(0, 1).contiguous()

    def output_logits(self, hidden_states: Tensor, gather: bool) -> Tensor:
        """From the last hidden states [s, b, h], after any cap. The columns of the padding are still there."""
        logits, _ = self.output_layer(hidden_states, weight=self._tied_weight(), runtime_gather_output=gather)
        return capped(logits, self.config.our_view().output_logit_softcapping)

    def _tied_weight(self) -> Tensor | None:
        return self.shared_embedding_or_output_weight() if self.share_embeddings_and_output_weights else None

    def _losses(
        self,
        hidden_states: Tensor,
        labels: Tensor,
        is_target: Tensor | None = None,
        head: Head | None = None,
        **options: Any,
    ) -> Tensor:
        """`token_losses` of the targets alone, which it gets as one sequence."""
        has_own_loss = head is None and self._overrides_loss()
        scores: Head = head or functools.partial(self.token_losses, **options)
        own = None if is_target is None else own_positions(is_target, 1, self.context_group).numpy().T
        if own is None or own.all():
            return scores(hidden_states, labels)
        if own.shape[::-1] != labels.shape:
            raise ConfigError(f"is_target gives this rank {list(own.T.shape)} tokens; make that {list(labels.shape)}")
        if has_own_loss:  # a user's loss may depend on where a token stands
            is_other = device.to_device(torch.from_numpy(~own.T), labels.device)
            return scores(hidden_states, labels).masked_fill(is_other, 0)
        group = self.config.group("tp") if self.config.sequence_parallel else collectives.ALONE
        # Each rank gets an equal share of at least one row, so that without targets every gradient still arrives.
        size = group.size * max(math.ceil(own.sum() / group.size), 1)
        targets = Selection(own.ravel(), labels.device, size)
        whole = mappings.gather_from_sequence_parallel_region(hidden_states, False, group)
        rows = mappings.scatter_to_sequence_parallel_region(targets.take(whole.flatten(0, 1)), group)
        losses = scores(rows.unsqueeze(1), targets.take(labels.t().flatten()).unsqueeze(0))
        return targets.put_back(losses.flatten(0, 1)).unflatten(0, own.shape).transpose(0, 1).contiguous()

    def token_losses(self, hidden_states: Tensor, labels: Tensor, recompute: bool = False) -> Tensor:
        """Hidden states [s, b, h] and labels [b, s] give the loss of each token, [b, s]: the main one, or MTP's.

        With `recompute`, no logits are kept for backward.
        """
        layer, tied, features = self.output_layer, self._tied_weight(), self.config.features
        weight = getattr(layer, "weight", None) if tied is None else tied
        if weight is None or not (features.fuses_ops and self._has_standard_head()):
            logits = self.output_logits(hidden_states, gather=False)
            if self._overrides_loss():  # an override has Megatron's signature, and may still need the logits
                return self.compute_language_model_loss(labels, logits)
            return self.compute_language_model_loss(labels, logits, overwrite_logits=True)
        losses = output_loss(
            hidden_states,
            weight,
            labels.t(),
            self.kernels,
            group=layer.group,
            vocab_size=self.vocab_size,
            sequence_parallel=layer.sequence_parallel,
            fused=self.config.gradient_accumulation_fusion,
            recompute_size=features.loss_chunk_size if recompute or features.loss_compute_mode == "chunk" else None,
            cap=self.config.our_view().output_logit_softcapping,
        )
        return losses.t().contiguous()

    def _overrides_loss(self) -> bool:
        return getattr(self.compute_language_model_loss, "__func__", None) is not GPTModel.compute_language_model_loss

    def _has_standard_head(self) -> bool:
        """Whether the output layer and the loss may run as one op: no code of a user's needs to see the logits."""
        layer = self.output_layer
        return is_standard(layer, ColumnParallelLinear, "forward") and layer.bias is None and not self._overrides_loss()

    def _with_all_rows(self, mask: Tensor | None) -> Tensor | None:
        """`get_batch_on_this_cp_rank` cuts the mask's rows, but Ulysses attends on the whole sequence."""
        if mask is None or self.context_group.size == 1 or mask.shape[-2] in (1, mask.shape[-1]):
            return mask
        rows = collectives.all_gather(mask.movedim(-2, 0), self.context_group, "the attention mask").wait()
        return in_order(rows, self.context_group.size).movedim(0, -2)

    def _rotary_inputs(self, hidden_states: Tensor | None, offset: int) -> dict[str, Any]:
        """The angles need not restart in a packed document: attention sees only differences of positions."""
        if (rope := getattr(self, "rotary_pos_emb", None)) is None or hidden_states is None:
            return {"rotary_pos_emb": None}
        angles = rope(len(hidden_states) * self.sequence_shares, offset, hidden_states.device)
        inputs = {"rotary_pos_emb": with_tables(own_positions(angles, 0, self.context_group))}
        # The scale is passed only if it is not 1, so that a user's attention need not take that argument.
        return inputs if (scale := getattr(rope, "magnitude", 1)) == 1 else {**inputs, "rotary_scale": scale}

    def _without_padding(self, logits: Tensor) -> Tensor:
        width = logits.shape[-1]
        own = self.vocab_size - self.output_layer.group.rank * width
        return (
            logits if own >= width else logits.masked_fill(torch.arange(width, device=logits.device) >= own, -torch.inf)
        )

    def compute_language_model_loss(self, labels: Tensor, logits: Tensor, overwrite_logits: bool = False) -> Tensor:
        """Labels [b, s] and logits [s, b, vocabulary / tp] give the loss of each token, [b, s]."""
        group, kernel = self.output_layer.group, self.kernels.cross_entropy
        losses = vocab_parallel_cross_entropy(
            logits,
            labels.t(),
            group=group,
            vocab_size=self.vocab_size,
            overwrite_logits=overwrite_logits,
            kernel=kernel,
        )
        return losses.t().contiguous()


def _chosen_scaling(given: bool | RopeScaling, factor: float, configured: RopeScaling | None) -> RopeScaling | None:
    """True means Llama 3's scaling with this `factor`. Its other settings come from the config."""
    if given is not True:
        return given or configured
    llama3 = configured if isinstance(configured, Llama3Scaling) else Llama3Scaling()
    return llama3 if factor == Llama3Scaling.factor else dataclasses.replace(llama3, factor=factor)


def _mark_as_copy(weight: Tensor) -> None:
    set_sharding(weight, dataclasses.replace(sharding_of(weight), is_tied_copy=True))


def _unless_causal(mask: Tensor | None) -> Tensor | None:
    """One comparison per pass lets every layer use the causal kernel, which skips half of the work."""
    if mask is None or mask.shape[-1] != mask.shape[-2]:
        return mask
    causal = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).triu_(1)
    return None if torch.equal(mask, causal.expand_as(mask)) else mask
