"""A model in Megatron's engine, on any of its layouts."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import InferenceParams, device, parallel_state
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.runtime import collectives
from megatron_npu.core.utils import unwrap_model
from megatron_npu.options import from_flags
from megatron_npu.tools.evaluate.flags import Request, spelled
from megatron_npu.tools.evaluate.model import LOGITS_AT_ONCE, Model, Rows
from megatron_npu.tools.evaluate.sources import Source
from megatron_npu.training import gpt
from megatron_npu.training.arguments import topology_from_args, validate_args
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.engines.megatron.state import MegatronState
from megatron_npu.training.flags.checkpoints import CheckpointFlags
from megatron_npu.training.initialize import initialize_groups, set_vocab_size
from megatron_npu.training.tasks.task import Task


def _complete_args(request: Request, tokenizer: MegatronTokenizer) -> None:
    """Fill in what `pretrain` would have the user give, and check the layout against the model."""
    args, has_tasks = request.args, bool(request.flags.tasks)
    args.world_size, args.rank = collectives.world().size, collectives.world().rank
    layout = topology_from_args(args)
    # A forward pass keeps no activations, so many micro-batches fill a pipeline at no cost.
    args.global_batch_size = args.micro_batch_size * layout.dp * (4 * layout.pp - 3)
    args.skip_train, args.finetune, args.perform_initialization, args.eval_iters = True, True, False, 1
    args.mock_data |= has_tasks  # so that no data is asked for
    args.sequence_parallel |= bool(args.num_moe_experts) and layout.tp > 1
    if "moe_token_dispatcher_type" not in request.given:
        args.moe_token_dispatcher_type = "alltoall"
    args.tokenizer_type = args.tokenizer_type or "NullTokenizer"  # only its presence is checked; the tokenizer is built
    length = args.seq_length
    args.max_position_embeddings = args.max_position_embeddings or length
    if has_tasks and args.sequence_parallel:  # only for validate_args: turned off below, as it prevents generation
        args.seq_length = max(length - length % layout.tp, layout.tp)
    validate_args(args, args.world_size)
    if has_tasks:
        args.seq_length, args.sequence_parallel, args.pad_to_seq_lengths = length, False, False
    set_vocab_size(args, tokenizer.vocab_size)
    typed = set(spelled(request.given).split(", "))
    request.notes += [notice for notice in args.notices if typed.intersection(re.findall(r"--[\w-]+", notice))]


def _frozen_model(pre_process: bool, post_process: bool) -> torch.nn.Module:
    """The engine keeps gradient buffers and optimizer state only for weights that are trained."""
    return gpt.model_provider(pre_process, post_process).requires_grad_(False)


class MegatronModel(Model):
    engine: MegatronEngine

    def __init__(self, source: Source, tokenizer: MegatronTokenizer, task: Task) -> None:
        args = source.request.args
        _complete_args(source.request, tokenizer)
        initialize_groups(args)
        sizes, data = parallel_state.get_topology(), parallel_state.get_group("dp")
        self._start(source, tokenizer, f"TP={sizes.tp} PP={sizes.pp} CP={sizes.cp} EP={sizes.ep} DP={sizes.dp}")
        self.engine = MegatronEngine.for_task(args, task, _frozen_model)
        self._load(MegatronState(self.engine, from_flags(CheckpointFlags, args)), source)
        self.data_rank, self.data_size = data.rank, data.size
        self.reports = parallel_state.is_pipeline_last_stage() and parallel_state.get_group("tp").rank == 0
        self._gpt = unwrap_model(self.engine.model[0].eval())

    def _hidden_states(self, batches: Sequence[Rows], cache: InferenceParams | None) -> list[Tensor]:
        """On the last stage, the hidden states of each batch's wanted positions."""

        def step(queue: Iterator[Rows], chunk: Any) -> tuple[Tensor, Callable[..., Tensor]]:
            tokens, wanted = map(device.to_device, next(queue))
            positions = torch.arange(tokens.shape[1], device=tokens.device) + (
                cache.sequence_len_offset if cache else 0
            )

            def pick(hidden: Tensor, non_loss_data: bool) -> Tensor:  # [s, b, h]
                return hidden.transpose(0, 1).flatten(0, 1)[wanted].to(self.engine.config.params_dtype)

            return chunk(tokens, positions.expand_as(tokens), None, inference_context=cache), pick

        # Without its head the model gives hidden states, so no logits are made for a prompt's own tokens.
        has_head, self._gpt.post_process = self._gpt.post_process, False
        try:
            return self.engine.forward_backward(
                forward_step_func=step,
                data_iterator=iter(batches),
                model=self.engine.model,
                num_microbatches=len(batches),
                forward_only=True,
                collect_non_loss_data=True,
            )
        finally:
            self._gpt.post_process = has_head

    def _head(self, hidden: Tensor) -> Tensor:
        return self._gpt.output_logits(hidden.unsqueeze(1), gather=True)[:, 0, : self._gpt.vocab_size]

    def logits(self, batches: Sequence[Rows]) -> Iterator[Tensor]:
        for hidden in filter(len, self._hidden_states(batches, None)):
            yield from map(self._head, hidden.split(LOGITS_AT_ONCE))

    def decoder(self, rows: int, length: int) -> Callable[[Tensor], Tensor | None]:
        cache = InferenceParams(rows, length)

        def decode(tokens: Tensor) -> Tensor | None:
            count = tokens.shape[1]
            hidden = self._hidden_states([Rows(tokens, torch.arange(1, rows + 1) * count - 1)], cache)
            cache.sequence_len_offset += count
            return self._head(hidden[0]) if hidden else None

        return decode
