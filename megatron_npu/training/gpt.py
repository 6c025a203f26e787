"""The model, the data and the loss of GPT pre-training, as the flags describe them; and a task's forward step."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from megatron_npu.core import device, parallel_state
from megatron_npu.core.context_parallel.ulysses import in_order
from megatron_npu.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron_npu.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig, MockGPTDataset
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron_npu.core.utils import get_batch_on_this_cp_rank, get_model_config
from megatron_npu.errors import ConfigError
from megatron_npu.training.arguments import core_transformer_config_from_args
from megatron_npu.training.data.batches import Padding, Sample
from megatron_npu.training.data.preprocessing.start_up import with_indexed_data
from megatron_npu.training.flags.layer_spec import custom_layer_spec
from megatron_npu.training.flags.lengths import length_multiple
from megatron_npu.training.flags.rope import with_one_rope_spelling
from megatron_npu.training.flags.stage import stage_of
from megatron_npu.training.global_vars import get_args, get_tokenizer
from megatron_npu.training.tasks.dpo import DpoTask
from megatron_npu.training.tasks.records import RecordTask
from megatron_npu.training.tasks.task import Batch, Task
from megatron_npu.training.utils import get_blend_and_blend_per_split


def model_provider(pre_process: bool = True, post_process: bool = True, layer_spec: Any = None) -> GPTModel:
    return build_gpt(get_args(), pre_process, post_process, layer_spec)


def build_gpt(
    args: argparse.Namespace,
    pre_process: bool = True,
    post_process: bool = True,
    layer_spec: Any = None,
    model_class: type[GPTModel] = GPTModel,
) -> GPTModel:
    config = core_transformer_config_from_args(args)
    return model_class(
        config,
        layer_spec or custom_layer_spec(args) or get_gpt_decoder_block_spec(config),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=with_one_rope_spelling(args).rotary_percent,
        rotary_base=args.rotary_base,
    )


def datasets_provider(sample_counts: Sequence[int]) -> list[Any]:
    """The training, validation and test datasets; None for one that has no data."""
    if stage := stage_of(get_args()):
        raise ConfigError(f"--stage {stage} reads records, and this program reads text; use posttrain_gpt.py")
    args = with_indexed_data(get_args(), get_tokenizer())
    blend, per_split = get_blend_and_blend_per_split(args)
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=blend,
        blend_per_split=per_split,
        split=args.split,
        path_to_cache=args.data_cache_path,
        tokenizer=get_tokenizer(),
        vocab_size=args.data_vocab_size,
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=False,  # documents are kept apart by their lengths, with no square mask
    )
    dataset_class = MockGPTDataset if args.mock_data else GPTDataset
    return BlendedMegatronDatasetBuilder(dataset_class, list(sample_counts), lambda: True, config).build()


def get_batch(data_iterator: Iterator[dict[str, Tensor]]) -> dict[str, Any]:
    """This rank's positions of the next micro-batch, on the device. Every rank reads its own: nothing is broadcast."""
    whole = next(data_iterator)
    batch: dict[str, Any] = {name: device.to_device(part) for name, part in get_batch_on_this_cp_rank(whole).items()}
    if get_args().reset_attention_mask:
        batch["packed_seq_params"] = PackedSeqParams.from_tokens(whole["tokens"], get_tokenizer().eod)
    return batch


def loss_func(loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """The micro-batch's summed loss, its number of tokens, and the report. A (total, count) is logged as a mean."""
    own = torch.stack([(losses.float() * loss_mask).sum(), loss_mask.sum()])
    pair = reduce_from_tensor_model_parallel_region(own, parallel_state.get_group("cp"))
    return pair[0], pair[1].detach().to(torch.int64), {"lm loss": pair.detach()}


def forward_step(data_iterator: Iterator[dict[str, Tensor]], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    batch = get_batch(data_iterator)
    inputs = batch["tokens"], batch["position_ids"], batch.get("attention_mask")
    for_mtp = {"loss_mask": batch["loss_mask"]} if get_args().mtp_num_layers else {}
    output = model(*inputs, labels=batch["labels"], packed_seq_params=batch.get("packed_seq_params"), **for_mtp)
    return output, functools.partial(loss_func, batch["loss_mask"])


def task_provider() -> Task:
    """The task that `--stage` names."""
    args = get_args()
    if stage_of(args) is None:
        raise ConfigError("--stage is required; give sft or dpo, or pre-train with pretrain_gpt.py")
    return (DpoTask if args.stage == "dpo" else RecordTask)(args, get_tokenizer())


def task_padding(args: argparse.Namespace) -> Padding:
    return Padding(length_multiple(args), args.seq_length)


def task_collate(task: Task, args: argparse.Namespace) -> Callable[[Sequence[Sample]], Batch]:
    """Makes a micro-batch of a task's samples, padded as the flags say."""
    return functools.partial(task.collate, padding=task_padding(args))


def label_losses(batch: Batch, model: Any, loss_count: float | None = None, **options: Any) -> Tensor:
    """Runs one stage on a task's micro-batch, which is on the host. Give the last stage's output to `log_probs_of`."""
    packing = PackedSeqParams.from_segments(batch["segment_ids"], loss_count)
    is_plain = loss_count is None and not packing.has_padding and len(packing.document_lengths) == len(batch["tokens"])
    own = get_batch_on_this_cp_rank({name: batch[name] for name in ("tokens", "position_ids", "labels")})
    tokens, positions, labels = map(device.to_device, own.values())
    options |= {"packed_seq_params": None if is_plain else packing, "is_target": batch["loss_mask"] != 0}
    if "mtp_mask" in batch and get_model_config(model).mtp_num_layers:
        options["loss_mask"] = device.to_device(get_batch_on_this_cp_rank({"mask": batch["mtp_mask"]})["mask"])
    return model(tokens, positions, None, labels=labels, **options)


def whole_sequences(values: Tensor) -> Tensor:
    """[rows, s, ...] on every context-parallel rank, from each rank's own positions."""
    group = parallel_state.get_group("cp")
    if group.size == 1:
        return values
    by_rank = gather_from_sequence_parallel_region(values.transpose(0, 1).contiguous(), False, group)
    return in_order(by_rank, group.size).transpose(0, 1).contiguous()


def log_probs_of(losses: Tensor) -> Tensor:
    """The targets' log-probabilities, and 0 elsewhere, for whole sequences [rows, s] on every rank."""
    return whole_sequences(-losses)


def task_step(task: Task, data_iterator: Iterator[Batch], model: Any) -> tuple[Tensor, Callable[..., Any]]:
    """A forward step with a task's loss, which sees whole sequences on every context-parallel rank."""
    whole, is_per_token = next(data_iterator), get_model_config(model).calculate_per_token_loss

    def task_loss(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        batch = tree_map_only(Tensor, device.to_device, whole)
        (total, figures), count = task.loss(batch, log_probs_of(losses)), torch.as_tensor(task.count(batch))
        # Training logs the loss that it minimises. Evaluation logs a mean that does not depend on the micro-batches.
        logged = (total.detach(), count) if is_per_token or not model.training else total.detach() / count.clamp(min=1)
        return total, count, {"lm loss": logged, **figures}

    return label_losses(whole, model, float(task.count(whole)) if is_per_token else None), task_loss
