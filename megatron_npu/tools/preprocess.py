"""`megatron-npu preprocess`: tokenizes raw corpus files into `.bin` and `.idx` pairs."""

import dataclasses
from collections.abc import Sequence

from megatron_npu.errors import raise_config_problems
from megatron_npu.options import FlagParser, from_flags, option, value_problems
from megatron_npu.training.data.preprocessing.corpus import Corpus, PreprocessConfig, exiting_on_sigterm, preprocess
from megatron_npu.training.data.preprocessing.merging import merge_groups
from megatron_npu.training.flags.foreign import ForeignFlags
from megatron_npu.training.flags.ignored import IGNORED_BY_PREPROCESS
from megatron_npu.training.flags.refused import REFUSED_BY_PREPROCESS
from megatron_npu.training.tokenizer import TokenizerConfig, build_tokenizer

__all__ = ["Corpus", "PreprocessConfig", "main", "preprocess"]


@dataclasses.dataclass
class PieceFlags:
    partitions: int = option(1, "Tokenize with at least this many processes. The output is the same.", least=1)
    n_subs: int = option(1, "As --partitions.", least=1)
    keep_sequential_samples: bool = option(False, "Documents always keep their order.")
    merge_group_keys: list[str] | None = option(
        None, "Tokenize nothing: join the pairs in the folder --input whose names hold KEY into PREFIX_KEY."
    )


OPTION_GROUPS: dict[type, str] = {
    PreprocessConfig: "input and output",
    PieceFlags: "pieces",
    TokenizerConfig: "tokenizer",
}
FOREIGN_FLAGS = ForeignFlags(IGNORED_BY_PREPROCESS, REFUSED_BY_PREPROCESS)


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("megatron-npu preprocess", "Tokenize raw corpus files into .bin and .idx pairs.")
    for config_class, title in OPTION_GROUPS.items():
        parser.add_options(config_class, title)
    FOREIGN_FLAGS.add_to(parser)
    args = parser.parse_flags(argv)
    raise_config_problems([*FOREIGN_FLAGS.refusals(args), *value_problems(PieceFlags, args)])
    if ignored := FOREIGN_FLAGS.ignored(args):
        print(f"no effect: {' '.join(ignored)}")
    config = from_flags(PreprocessConfig, args)
    config.workers = max(config.workers, args.partitions, args.n_subs)
    with exiting_on_sigterm():
        if args.merge_group_keys:
            corpora = merge_groups(config.input, args.merge_group_keys, config.output_prefix)
        else:
            corpora = preprocess(config, build_tokenizer(args))
    for corpus in corpora:
        empty = f" ({corpus.empty_documents} of them empty)" if corpus.empty_documents else ""
        print(f"wrote {corpus.tokens} tokens in {corpus.documents} documents{empty}; use --data-path {corpus.prefix}")
