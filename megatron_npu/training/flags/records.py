"""The options of fine-tuning data: how records become tokens, and in which order they are read."""

import argparse
import dataclasses
from typing import Literal

from megatron_npu.options import flags_of, option, options_of


@dataclasses.dataclass
class RecordFormatFlags:
    """What `preprocess` and training share."""

    prompt_type: str | None = option(
        None,
        "The chat template: qwen3, qwen, deepseek3, deepseek2, deepseek2-lite, llama3, llama2, cpm, a .jinja file, or "
        "`empty`. Default: the tokenizer's own.",
    )
    enable_thinking: Literal["true", "false", "none"] = option(
        "none",
        "With the qwen3 template, an answer without a thinking block gets an empty block. With true, the empty block "
        "counts in the loss. With false, the records' own thinking blocks are removed first.",
        parse=str.lower,
    )
    map_keys: str | None = option(None, """JSON from role to column, as in '{"prompt": "question"}'.""")
    pack: bool = option(False, "Pack raw records into rows of --seq-length. The records of a row attend to each other.")
    neat_pack: bool = option(False, "As --pack, but each record attends only to itself.")
    cut_max_seqlen: bool = option(False, "Cut a long record at its end, and not turn by turn.")


@dataclasses.dataclass
class RecordFlags(RecordFormatFlags):
    is_instruction_dataset: bool = option(False, "The data is records, and only their answers count in the loss.")
    is_pairwise_dataset: bool = option(False, "The data is pairs of a chosen and a rejected answer.")
    no_shuffle: bool = option(False, "Read the records in file order in every epoch.")
    padded_samples: bool = option(False, "Fill each epoch to whole global batches with its first records.")
    dataloader_type: Literal["single", "cyclic"] = option(
        "single", "Both values read the records in the same seeded order."
    )


def given_flags(group: type, args: argparse.Namespace) -> list[str]:
    """The flags of a group that are not at their defaults, for a command that reads no records to refuse."""
    return [flags_of(field)[0] for field, _ in options_of(group) if getattr(args, field.name) != field.default]
