"""`megatron-npu preprocess`: tokenizes raw corpus files into `.bin` and `.idx` pairs."""

import signal
import sys
from collections.abc import Sequence

from megatron_npu.options import FlagParser, from_flags
from megatron_npu.training.preprocessing.corpus import Corpus, PreprocessConfig, preprocess
from megatron_npu.training.tokenizer import TokenizerConfig, build_tokenizer

__all__ = ["Corpus", "PreprocessConfig", "main", "preprocess"]


def main(argv: Sequence[str] | None = None) -> None:
    parser = FlagParser("megatron-npu preprocess", "Tokenize raw corpus files into .bin and .idx pairs.")
    parser.add_options(PreprocessConfig, "input and output")
    parser.add_options(TokenizerConfig, "tokenizer")
    args = parser.parse_flags(argv)
    config, tokenizer = from_flags(PreprocessConfig, args), build_tokenizer(args)
    # Schedulers stop a job with SIGTERM, which by default would leave the drafts behind.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        corpora = preprocess(config, tokenizer)
    finally:
        signal.signal(signal.SIGTERM, previous)
    for corpus in corpora:
        empty = f" ({corpus.empty_documents} of them empty)" if corpus.empty_documents else ""
        print(f"wrote {corpus.tokens} tokens in {corpus.documents} documents{empty}; use --data-path {corpus.prefix}")
