"""The log-probability and the entropy of each token on any layout, and the gradients of a loss on them."""

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import device, parallel_state
from megatron_npu.core.distributed import finalize_model_grads
from megatron_npu.core.models.gpt.token_scores import token_scores
from megatron_npu.core.ops.selection import Selection
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import ConfigError
from megatron_npu.library.chunks import Model, chunk_list, gpt_models, has_adapters_off, optimizers_of, trainable_chunks
from megatron_npu.library.micro_batches import (
    MicroBatch,
    Packed,
    PromptLengths,
    Sequences,
    checked_prompts,
    checked_sequences,
    pack,
)
from megatron_npu.library.offloading import require_on_device
from megatron_npu.training.gpt import label_losses, whole_sequences

_MICRO_BATCH_TOKENS = 4096


@dataclasses.dataclass(frozen=True)
class Scores:
    """Each list has an entry for each sequence. A tensor has an fp32 number for each token after the prompt."""

    indices: list[int]  # the places of these sequences among those that were given
    log_probs: list[Tensor]
    entropy: list[Tensor]  # of the distribution that the token is drawn from, in nats
    total_tokens: int  # that are scored in this call, on all data-parallel ranks together
    total_sequences: int


def _scores(values: Tensor, indices: list[int], lengths: list[int], packed: Packed) -> Scores:
    log_probs, entropy = (list(column.split(lengths)) for column in values.t().contiguous())
    return Scores(indices, log_probs, entropy, packed.total_tokens, packed.total_sequences)


def _packed(
    chunks: list[Any], given: Sequences, prompt_lengths: PromptLengths, tokens: int, temperature: float, trains: bool
) -> Packed:
    """A mistake on one rank is the same error on all."""
    with fail_together("check their sequences"):
        model = gpt_models(chunks)[0]
        require_on_device("compute_gradients" if trains else "token_log_probs", chunks, gradients=trains)
        if trains and has_adapters_off(chunks):
            raise ConfigError("nothing can be trained inside adapters_off; call compute_gradients outside it")
        if not (isinstance(temperature, numbers.Real) and 0 < temperature < math.inf):
            raise ConfigError(f"temperature is {temperature!r}; use a number above 0, or 1 to leave the logits alone")
        if type(tokens) is not int or tokens < 1:
            raise ConfigError(f"micro_batch_tokens is {tokens!r}; use a whole number above 0")
        sequences = checked_sequences(given, model.vocab_size)
        prompts = checked_prompts(prompt_lengths, sequences)
    return pack(sequences, prompts, tokens, temperature, model.config)


@contextlib.contextmanager
def _with_callbacks(chunks: list[Any]) -> Iterator[None]:
    """What `build_optimizer` puts into the config, for a model whose optimizer comes from elsewhere."""
    config, optimizers = chunks[0].config, optimizers_of(chunks)
    finalize, scale = config.finalize_model_grads_func, config.grad_scale_func
    config.finalize_model_grads_func = finalize or finalize_model_grads
    config.grad_scale_func = scale or (optimizers[0].scale_loss if optimizers else None)
    try:
        yield
    finally:
        config.finalize_model_grads_func, config.grad_scale_func = finalize, scale


@contextlib.contextmanager
def _in_mode(chunks: list[Any], training: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack, torch.set_grad_enabled(training):
        for chunk in chunks:
            stack.callback(chunk.train, chunk.training)
            chunk.train(training)
        yield


def _run(chunks: list[Any], packed: Packed, temperature: float, use: Callable[..., Any], trains: bool) -> list[Any]:
    """On the last pipeline stage, `use` gets each micro-batch and its scores, [scored tokens, 2]."""

    def forward_step(batches: Iterator[MicroBatch], chunk: Any) -> tuple[Tensor, Callable[..., Any]]:
        batch, (model,) = next(batches), gpt_models(chunk)

        def on_last_stage(output: Tensor, non_loss_data: bool = False) -> Any:
            targets = Selection(batch.row["loss_mask"][0].numpy() != 0, output.device)
            return use(batch, targets.take(whole_sequences(output)[0]))

        count = float(sum(batch.scored)) if trains and chunk.config.calculate_per_token_loss else None
        head = functools.partial(token_scores, model, temperature=temperature)
        return label_losses(batch.row, chunk, count, head=head), on_last_stage

    with _in_mode(chunks, trains):
        return get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(packed.micro_batches) for _ in chunks],
            model=chunks,
            num_microbatches=len(packed.micro_batches),
            forward_only=not trains,
            collect_non_loss_data=not trains,
        )


def _from_last_stage(values: Tensor) -> Tensor:
    last = parallel_state.get_stage_placement().end_ranks[1]
    return collectives.broadcast(values, parallel_state.get_group("pp"), "the last stage's result", last).wait()


@torch.inference_mode(False)  # the scores, and what the layers cache, may be used in a backward pass later
def token_log_probs(
    model: Model,
    sequences: Sequences,
    prompt_lengths: PromptLengths = 1,
    *,
    temperature: float = 1.0,
    micro_batch_tokens: int = _MICRO_BATCH_TOKENS,
) -> Scores:
    """Score the tokens that follow each sequence's prompt, without gradients or dropout. All ranks must call it.

    Each data-parallel rank gives its own sequences, of any number and lengths. The ranks that share one copy of the
    model give the same sequences, and all of them get the result.
    """
    chunks = chunk_list(model)
    packed = _packed(chunks, sequences, prompt_lengths, micro_batch_tokens, temperature, trains=False)
    parts = _run(chunks, packed, temperature, lambda batch, values: values, trains=False)
    indices = [index for batch in packed.micro_batches for index in batch.indices]
    lengths = [length for batch in packed.micro_batches for length in batch.scored]
    values = torch.cat(parts) if parts else torch.empty(sum(lengths), 2, device=device.current_device())
    found = _scores(_from_last_stage(values.float()) if len(values) else values, indices, lengths, packed)
    order = sorted(range(len(indices)), key=indices.__getitem__)
    log_probs, entropy = ([tensors[place] for place in order] for tensors in (found.log_probs, found.entropy))
    return dataclasses.replace(found, indices=sorted(indices), log_probs=log_probs, entropy=entropy)


@torch.inference_mode(False)
def compute_gradients(
    model: Model,
    sequences: Sequences,
    prompt_lengths: PromptLengths,
    loss: Callable[[Scores], Tensor],
    *,
    temperature: float = 1.0,
    micro_batch_tokens: int = _MICRO_BATCH_TOKENS,
) -> float:
    """Set the gradients to those of the sum of `loss` over all micro-batches and data-parallel ranks; return that sum.

    `loss` gets the scores of one micro-batch, on the last pipeline stage. The other arguments are as for
    `token_log_probs`. Call the optimizer's `step` afterwards.
    """
    chunks = trainable_chunks(model)
    packed = _packed(chunks, sequences, prompt_lengths, micro_batch_tokens, temperature, trains=True)
    config, replicas = chunks[0].config, parallel_state.get_group("dp")

    def of_micro_batch(batch: MicroBatch, values: Tensor) -> tuple[Any, ...]:
        total = values[:0].sum()  # so that a micro-batch without sequences also runs backward, with the other ranks
        if batch.indices:
            own = loss(_scores(values, batch.indices, batch.scored, packed))
            if not (isinstance(own, Tensor) and own.dim() == 0 and own.requires_grad):
                raise ConfigError(
                    "the loss function must return a tensor with no axes that is computed from the scores it is given; "
                    "sum over the tokens, and do not detach the result"
                )
            total = total + own
        # The schedule takes a mean, over tokens or over micro-batches. These factors turn that into the sum.
        if config.calculate_per_token_loss:
            return total * max(packed.total_tokens, 1), sum(batch.scored), total.detach()
        return total * (len(packed.micro_batches) * replicas.size), total.detach()

    for chunk in chunks:
        chunk.zero_grad_buffer()
    with _with_callbacks(chunks):
        losses = _run(chunks, packed, temperature, of_micro_batch, trains=True)
    total = torch.stack(losses).sum().float() if losses else torch.zeros((), device=device.current_device())
    return collectives.all_reduce(_from_last_stage(total.reshape(1)), replicas, what="the loss").wait().item()
