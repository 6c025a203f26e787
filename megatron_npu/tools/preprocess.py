"""`megatron-npu preprocess`: tokenizes raw corpus files into indexed datasets (`.bin` and `.idx` files)."""

import argparse
import dataclasses
from collections.abc import Sequence

from megatron_npu.errors import ConfigError, raise_config_problems
from megatron_npu.options import FlagParser, from_flags, option, value_problems
from megatron_npu.training.data.chats.schema import gives_pairs
from megatron_npu.training.data.preprocessing.corpus import (
    TEXT_HANDLER,
    Corpus,
    PreprocessConfig,
    exiting_on_sigterm,
    preprocess,
)
from megatron_npu.training.data.preprocessing.merging import merge_groups
from megatron_npu.training.data.tally import shown_rows
from megatron_npu.training.data.tuning.reading import PackedFiles
from megatron_npu.training.data.tuning.writing import RecordsConfig, write_records
from megatron_npu.training.flags.foreign import ForeignFlags
from megatron_npu.training.flags.ignored import IGNORED_BY_PREPROCESS
from megatron_npu.training.flags.records import RecordFormatFlags, given_flags
from megatron_npu.training.flags.refused import REFUSED_BY_PREPROCESS
from megatron_npu.training.tokenizer import TokenizerConfig, build_tokenizer

__all__ = ["Corpus", "PreprocessConfig", "main", "preprocess"]


@dataclasses.dataclass
class PieceFlags:
    partitions: int = option(1, "Tokenize with at least this many processes. The output is the same.", least=1)
    n_subs: int = option(1, "The same as --partitions.", least=1)
    keep_sequential_samples: bool = option(False, "Has no effect, because documents always keep their order.")
    merge_group_keys: list[str] | None = option(
        None,
        "Instead of tokenizing, concatenate the datasets in the folder --input whose names contain KEY."
        " The result is PREFIX_KEY.",
    )


OPTION_GROUPS: dict[type, str] = {
    PreprocessConfig: "input and output",
    RecordsConfig: "records for fine-tuning",
    PieceFlags: "pieces",
    TokenizerConfig: "tokenizer",
}
FOREIGN_FLAGS = ForeignFlags(IGNORED_BY_PREPROCESS, REFUSED_BY_PREPROCESS)


def _write_records(config: RecordsConfig, args: argparse.Namespace) -> None:
    chat_format = config.chat_format(tokenizer := build_tokenizer(args))
    with exiting_on_sigterm():
        written, tally = write_records(config, chat_format)
    first = PackedFiles(written.prefix, config.pairs, None, None)[0]
    lines = [*chat_format.notices, *tally.lines(" ".join(config.input)), *shown_rows(first, tokenizer.detokenize)]
    flags = [f"--data-path {written.prefix}", "--is-pairwise-dataset" if config.pairs else "--is-instruction-dataset"]
    flags += [f"--prompt-type {config.prompt_type}"] * bool(config.prompt_type)
    flags += [f"--enable-thinking {config.enable_thinking}"] * (config.enable_thinking != "none")
    flags += ["--neat-pack --reset-attention-mask"] * config.neat_pack
    unit = "pairs" if config.pairs else "rows" if config.packs else "records"
    print(*lines, f"wrote {written.tokens} tokens in {written.documents} {unit}; use {' '.join(flags)}", sep="\n")


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("megatron-npu preprocess", "Tokenize raw corpus files into .bin and .idx files.")
    for config_class, title in OPTION_GROUPS.items():
        parser.add_options(config_class, title)
    FOREIGN_FLAGS.add_to(parser)
    args = parser.parse_flags(argv)
    raise_config_problems([*FOREIGN_FLAGS.refusals(args), *value_problems(PieceFlags, args)])
    is_text = args.handler_name == TEXT_HANDLER or args.merge_group_keys
    if is_text and (unused := given_flags(RecordFormatFlags, args)):
        raise ConfigError(
            f"{' and '.join(unused)} can only apply to records for fine-tuning; add a --handler-name that reads those, "
            "such as AlpacaStyleInstructionHandler"
        )
    idle = (
        ["--seq-length"] * (args.seq_length is not None) if is_text else ["--json-keys"] * (args.json_keys != ["text"])
    )
    if ignored := FOREIGN_FLAGS.ignored(args) + idle:
        print(f"no effect: {' '.join(ignored)}")
    config = from_flags(PreprocessConfig, args)
    config.workers = max(config.workers, args.partitions, args.n_subs)
    if not is_text:
        _write_records(
            from_flags(RecordsConfig, args, workers=config.workers, pairs=gives_pairs(args.handler_name)), args
        )
        return
    with exiting_on_sigterm():
        if args.merge_group_keys:
            corpora = merge_groups(config.input, args.merge_group_keys, config.output_prefix)
        else:
            corpora = preprocess(config, build_tokenizer(args))
    for corpus in corpora:
        empty = f" ({corpus.empty_documents} of them empty)" if corpus.empty_documents else ""
        print(f"wrote {corpus.tokens} tokens in {corpus.documents} documents{empty}; use --data-path {corpus.prefix}")
