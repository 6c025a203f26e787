"""Warns if LoRA's frozen output layer cannot tell the token that ends an answer from other tokens."""

import argparse
import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime import collectives
from megatron_npu.core.utils import unwrap_model
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.training.data.chats.formats import ChatFormat
from megatron_npu.training.flags.stage import stage_of
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer
from megatron_npu.training.utils import print_rank_0

# Rows that are closer than this share of their mean length give nearly the same logit. Tokens that never occurred in
# pre-training end up so: in SmolLM2-135M, <|im_end|> is within 0.02 of 16 others, and a typical row 0.6 from any.
_NEAR = 0.05
_ROWS_AT_ONCE = 4096


@torch.no_grad()
def _count_lookalikes(model: Any, token: int) -> int:
    """How many other rows of the output layer nearly equal the token's row. 0 on a stage without that layer."""
    if not getattr(model, "post_process", False) or not hasattr(model, "output_layer"):
        return 0
    layer = model.output_layer
    weight = model.shared_embedding_or_output_weight() if layer.weight is None else layer.weight
    first = layer.group.rank * len(weight)
    blocks = weight[: max(model.vocab_size - first, 0)].split(_ROWS_AT_ONCE)

    def summed(value: torch.Tensor) -> torch.Tensor:
        return collectives.all_reduce(value, layer.group, what="the check of the end token").wait()

    is_own = first <= token < first + len(weight)
    row = summed(weight[token - first if is_own else 0].float() * is_own)
    length = summed(torch.cat([block.float().norm(dim=1) for block in blocks]).sum()) / model.vocab_size
    distances = torch.cat([(block.float() - row).norm(dim=1) for block in blocks])
    return int(summed((distances < _NEAR * length).float().sum())) - 1


def warn_of_untrained_end(chunks: Sequence[Any], args: argparse.Namespace, tokenizer: Any) -> None:
    """All ranks must call it, once the weights are loaded."""
    is_tuned = args.lora_target_modules and stage_of(args) and not args.mock_data
    ends = []
    if is_tuned and isinstance(tokenizer, HuggingFaceTokenizer):
        with contextlib.suppress(ConfigError, DataError):  # prepared files may be of a template that we lack
            ends = ChatFormat.choose(tokenizer.tokenizer, args.prompt_type, args.enable_thinking).end_ids
    for token in ends:
        own = max(_count_lookalikes(unwrap_model(chunk), token) for chunk in chunks)
        if others := max(ranks.gather_on_all(own)):
            print_rank_0(
                f"warning: {tokenizer.tokenizer.convert_ids_to_tokens(token)} ends an answer, and the model seems not "
                f"to have been trained on it: its row of the output layer is nearly that of {others} other tokens. "
                "LoRA leaves that layer frozen, so the tuned model will often fail to stop. Give a --prompt-type that "
                "ends with the base's own end token, such as deepseek2, or start from the chat model, or drop LoRA"
            )
