"""Tokenizes the raw files among a run's data paths, once, while the other ranks wait."""

import argparse
import dataclasses
import hashlib
import json
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_npu.core.datasets.indexed_dataset import get_bin_path, get_idx_path
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.datasets.utils import get_blend_from_list
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import ConfigError, named
from megatron_npu.training.checkpointing.folders import TRACKER
from megatron_npu.training.data.preprocessing.corpus import PreprocessConfig, preprocess
from megatron_npu.training.data.preprocessing.files import matches_of, without_notes
from megatron_npu.training.data.preprocessing.node_leaders import run_on_node_leaders
from megatron_npu.training.data.preprocessing.stamps import fingerprint, refresh_outputs
from megatron_npu.training.utils import print_rank_0

_DATA_PATHS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
_READER_VERSION = 2  # raise it when the same files give other tokens; stamps of version 1 do not name it


def is_raw(path: str) -> bool:
    """Whether the path names raw data. A folder with only `cache` in it is an indexed dataset's index cache."""
    if path.endswith((".bin", ".idx")) or os.path.exists(get_idx_path(path)) or os.path.exists(get_bin_path(path)):
        return False
    if not os.path.exists(path):
        return bool(matches_of(path))
    return [each.name for each in Path(path).glob("*")] != ["cache"]


def with_indexed_data(args: argparse.Namespace, tokenizer: MegatronTokenizer) -> argparse.Namespace:
    """A copy of `args` in which each raw data path is replaced by an indexed prefix. Every rank must call it."""
    blends = {name: words for name in _DATA_PATHS if (words := getattr(args, name))}
    if not blends:
        return args
    with fail_together():
        for name, words in blends.items():
            blend = get_blend_from_list(words)
            if blend and blend[1] is None:  # a list with weights cannot come from a shell pattern
                blends[name] = without_notes(blend[0])
        paths = [path for words in blends.values() for path in (get_blend_from_list(words) or [[]])[0]]
        raw = [path for path in dict.fromkeys(paths) if is_raw(path)]
        configs = [_config_for(path, args, tokenizer, is_only=len(raw) == 1) for path in raw]
    if raw and not args.append_eod and (args.reset_attention_mask or args.reset_position_ids or args.eod_mask_loss):
        print_rank_0(f"warning: without --append-eod nothing marks where the documents of {raw[0]} end; add that flag")
    sources = [args.save] if args.finetune else [args.save, args.load]
    is_resumed = any(folder and os.path.exists(os.path.join(folder, TRACKER)) for folder in sources)
    prefixes = dict(zip(raw, indexed_prefixes(configs, tokenizer, args.no_shared_storage, is_resumed), strict=True))
    replaced = {name: [prefixes.get(str(word).strip(), word) for word in words] for name, words in blends.items()}
    return argparse.Namespace(**vars(args) | replaced)


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def _config_for(path: str, args: argparse.Namespace, tokenizer: MegatronTokenizer, is_only: bool) -> PreprocessConfig:
    if len(args.json_keys) > 1:
        raise ConfigError(f"training reads one field of {path}; give {named('--json-keys')} one name")
    prefix = output_prefix_for(path, args, [fingerprint(tokenizer), args.append_eod], is_only)
    options = {name: getattr(args, name) for name in ("json_keys", "append_eod", "workers", "handler_name")}
    return PreprocessConfig([path], prefix, **options)


def output_prefix_for(path: str, args: argparse.Namespace, settings: Sequence[Any], is_only: bool) -> str:
    """The output prefix for a raw path. `settings` must hold everything that affects the tokens."""
    if (prefix := args.output_prefix) and is_only:
        return prefix
    # `..` after a symbolic link is relative to the link's target, which abspath would get wrong.
    source = Path(os.path.realpath(path) if ".." in Path(path).parts else os.path.abspath(path))
    if not source.exists():  # a pattern, whose tokens go beside its first match
        source = Path(os.path.abspath(matches_of(path)[0])).with_name(f"corpus.{_digest(str(source))}")
    # Named for the settings, so that runs which share the input never replace each other's tokens.
    place = str(source) if prefix or args.data_cache_path else source.name
    name = f"{source.name.split('.')[0]}_{_digest(json.dumps([place, *settings], sort_keys=True))}"
    return f"{prefix}_{name}" if prefix else os.path.join(args.data_cache_path or source.parent, name)


def indexed_prefixes(
    configs: Sequence[PreprocessConfig],
    tokenizer: MegatronTokenizer,
    on_each_node: bool = False,
    is_resumed: bool = True,
) -> list[str]:
    """The prefix of each config's first key. It is tokenized unless it is up to date. Every rank must call it.

    If the run `is_resumed`, files that an earlier release wrote are reused, so that the data position stays valid.
    """

    def refresh(stop: threading.Event) -> None:
        for config in configs:
            _refresh_text(config, tokenizer, stop, is_resumed)

    run_on_node_leaders(refresh, on_each_node)
    return [config.prefix_of(config.json_keys[0]) for config in configs]


def _refresh_text(
    config: PreprocessConfig, tokenizer: MegatronTokenizer, stop: threading.Event, is_resumed: bool
) -> None:
    def write(files: list[str]) -> None:
        preprocess(dataclasses.replace(config, input=files), tokenizer, stop)

    earlier = {"tokenizer": fingerprint(tokenizer), "append_eod": config.append_eod}
    recipes = [earlier | {"reader": _READER_VERSION}, *[earlier] * is_resumed]
    refresh_outputs(config, [config.prefix_of(config.json_keys[0])], recipes, write)
