"""The model, the data and the loss of GPT pre-training, as the flags describe them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device
from megatron_npu.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron_npu.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron_npu.core.datasets.utils import get_blend_from_list
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron_npu.training.arguments import core_transformer_config_from_args
from megatron_npu.training.global_vars import get_args, get_tokenizer


def model_provider(pre_process: bool = True, post_process: bool = True, layer_spec: Any = None) -> GPTModel:
    args = get_args()
    config = core_transformer_config_from_args(args)
    return GPTModel(
        config,
        layer_spec or get_gpt_decoder_block_spec(config),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
    )


def datasets_provider(sample_counts: Sequence[int]) -> list[Any]:
    """The training, validation and test datasets; None for one that has no data."""
    args = get_args()
    per_split = [
        get_blend_from_list(paths) for paths in (args.train_data_path, args.valid_data_path, args.test_data_path)
    ]
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=get_blend_from_list(args.data_path),
        blend_per_split=per_split,
        split=args.split,
        path_to_cache=args.data_cache_path,
        tokenizer=get_tokenizer(),
        vocab_size=args.data_vocab_size,
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.reset_attention_mask,
    )
    dataset_class = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(dataset_class, list(sample_counts), lambda: True, config).build()


def get_batch(data_iterator: Iterator[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The next micro-batch, on the device. Every rank reads its own, so nothing is broadcast."""
    return {name: device.to_device(tensor) for name, tensor in next(data_iterator).items()}


def loss_func(loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The summed loss, its tokens, and what to log: a pair is logged as its total over its count."""
    total, tokens = (losses.float() * loss_mask).sum(), loss_mask.sum()
    return total, tokens.to(torch.int64), {"lm loss": torch.stack([total.detach(), tokens])}


def forward_step(data_iterator: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    batch = get_batch(data_iterator)
    output = model(batch["tokens"], batch["position_ids"], batch.get("attention_mask"), labels=batch["labels"])
    return output, functools.partial(loss_func, batch["loss_mask"])
