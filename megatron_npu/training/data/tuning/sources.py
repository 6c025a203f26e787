"""From a run's data paths to `_packed_` files. Raw records are tokenized at the first start."""

import argparse
import contextlib
import dataclasses
import functools
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from megatron_npu.core.datasets.indexed_dataset import IndexedDataset
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import DataError, UserError
from megatron_npu.options import options_of
from megatron_npu.training.data.chats.formats import ChatFormat
from megatron_npu.training.data.chats.jinja import JinjaTemplate
from megatron_npu.training.data.chats.named import NamedTemplate
from megatron_npu.training.data.preprocessing.files import without_notes
from megatron_npu.training.data.preprocessing.node_leaders import run_on_node_leaders
from megatron_npu.training.data.preprocessing.stamps import fingerprint, refresh_outputs
from megatron_npu.training.data.preprocessing.start_up import is_raw, output_prefix_for
from megatron_npu.training.data.tally import printable
from megatron_npu.training.data.tuning.reading import has_packed_files
from megatron_npu.training.data.tuning.rows import PAIR_KEYS, RECORD_KEYS, packed_prefixes
from megatron_npu.training.data.tuning.writing import RecordsConfig, write_records
from megatron_npu.training.flags.records import RecordFormatFlags
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer
from megatron_npu.training.utils import print_rank_0

_ENCODER_VERSION = 1  # raise it when the same records give other tokens
_OWN_ENDING = re.compile(rf"_packed_({'|'.join(RECORD_KEYS + PAIR_KEYS)})_document(\.bin|\.idx)?$")


def _prepared_prefix(path: str, pairs: bool) -> str | None:
    """The prefix of the `_packed_` files that the path names, or None if it names raw records."""
    prefix = _OWN_ENDING.sub("", path)
    if prefix == path and os.path.isfile(path):
        return None
    if has_packed_files(prefix, pairs):
        return prefix
    if has_packed_files(prefix, not pairs):
        held, stage = ("single records", "sft") if pairs else ("pairs", "dpo")
        raise DataError(f"the files of {prefix} hold {held}, which only --stage {stage} reads; change one of the two")
    if is_raw(path):
        return None
    if IndexedDataset.exists(path) or IndexedDataset.exists(f"{path}_text_document"):
        raise DataError(f"{path} is text for pre-training; preprocess its records with a --handler-name for tuning")
    raise DataError(
        f"neither {path} nor {packed_prefixes(prefix, pairs)[0]}.idx exists; give raw records, or the --output-prefix "
        "of `megatron-npu preprocess`"
    )


def _report_path(prefix: str) -> Path:
    return Path(prefix).with_name(f".{Path(prefix).name}_packed.report")


def without_glob_extras(paths: Sequence[str]) -> list[str]:
    """Drops the extra paths that a shell includes when it expands `data/*`.

    These are READMEs and the like, all but one file of each prefix, and the tokens that an earlier start wrote beside
    the raw files.
    """
    paths = without_notes(paths)
    prefixes = {path: _OWN_ENDING.sub("", path) for path in paths if _OWN_ENDING.search(path)}
    has_raw = any(path not in prefixes and is_raw(path) for path in paths)
    one_each = {prefix: path for path, prefix in prefixes.items() if not (has_raw and _report_path(prefix).exists())}
    return [path for path in paths if path not in prefixes or path in one_each.values()]


def _write(config: RecordsConfig, chat_format: ChatFormat, stop: threading.Event, files: list[str]) -> None:
    _, tally = write_records(dataclasses.replace(config, input=files), chat_format, stop)
    report = "\n".join(tally.lines(config.input[0]))
    _report_path(config.output_prefix).write_text(report, encoding="utf-8")


def _encoding(tokenizer: MegatronTokenizer, chat_format: ChatFormat) -> dict[str, Any]:
    """Everything about the tokenizer that affects the tokens.

    A checkpoint's copy of the tokenizer has another template and end token. So the values in use are recorded, and
    those in the tokenizer's files are ignored.
    """
    templates, is_named = (chat_format.template, chat_format.for_tools), isinstance(chat_format.template, NamedTemplate)
    return {
        "tokenizer": fingerprint(tokenizer, without=("chat_template", "eos_token")),
        "templates": [each.text.removesuffix("\n") for each in templates if isinstance(each, JinjaTemplate)],
        "end": chat_format.eos if is_named else chat_format.tokenizer.eos_token_id,
        "encoder": _ENCODER_VERSION,
    }


def _tokenized(
    raw: Sequence[str], args: argparse.Namespace, tokenizer: MegatronTokenizer | None, pairs: bool
) -> list[str]:
    names = [field.name for field, _ in options_of(RecordFormatFlags)] + ["handler_name", "append_eod", "seq_length"]
    settings = {name: getattr(args, name) for name in names}
    settings |= {"pairs": pairs, "reset_attention_mask": args.reset_attention_mask and args.pack}
    with fail_together():
        config = RecordsConfig(list(raw), "records", workers=args.workers, **settings)
        chat_format = config.chat_format(tokenizer)
        assert tokenizer is not None
        recipe = _encoding(tokenizer, chat_format) | settings
        prefixes = [output_prefix_for(path, args, [recipe], is_only=len(raw) == 1) for path in raw]

    def refresh(stop: threading.Event) -> None:
        for path, prefix in zip(raw, prefixes, strict=True):
            own = dataclasses.replace(config, input=[path], output_prefix=prefix)
            write = functools.partial(_write, own, chat_format, stop)
            refresh_outputs(own, packed_prefixes(prefix, pairs), [recipe], write)

    run_on_node_leaders(refresh, args.no_shared_storage)
    for notice in chat_format.notices:
        print_rank_0(notice)
    for prefix in prefixes:
        with contextlib.suppress(OSError):
            print_rank_0(printable(_report_path(prefix).read_text(encoding="utf-8")))
    return prefixes


def _template_notices(args: argparse.Namespace, tokenizer: MegatronTokenizer | None) -> Iterator[str]:
    """Prepared files do not record their template, so an export has to trust --prompt-type."""
    given = {"--map-keys": args.map_keys, "--pack": args.pack, "--append-eod": args.append_eod}
    if idle := [flag for flag, value in given.items() if value]:
        yield f"no effect on prepared files: {' '.join(idle)}"
    if not isinstance(tokenizer, HuggingFaceTokenizer):
        return
    if args.prompt_type is None:
        yield "an export keeps the tokenizer's own chat template; if another made these files, give it as --prompt-type"
        return
    try:
        ChatFormat.choose(tokenizer.tokenizer, args.prompt_type, args.enable_thinking)
    except UserError as error:
        yield f"warning: the prepared files are read as they are, but an export keeps the tokenizer's template: {error}"


def packed_sources(
    paths: Sequence[str], args: argparse.Namespace, tokenizer: MegatronTokenizer | None, pairs: bool
) -> tuple[dict[str, str], list[str]]:
    """The prefix of each path's files, and the paths that are raw. Every rank must call it."""
    with fail_together():
        prepared = {path: prefix for path in paths if (prefix := _prepared_prefix(path, pairs))}
    if raw := [path for path in dict.fromkeys(paths) if path not in prepared]:
        return prepared | dict(zip(raw, _tokenized(raw, args, tokenizer, pairs), strict=True)), raw
    for notice in _template_notices(args, tokenizer):
        print_rank_0(notice)
    return prepared, raw
