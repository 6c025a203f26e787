"""Tokenizes the raw files among a run's data paths, once, while the other ranks wait."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.datasets.indexed_dataset import get_bin_path, get_idx_path
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.datasets.utils import get_blend_from_list
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import ConfigError, DataError, named
from megatron_npu.training.checkpointing.folders import TRACKER
from megatron_npu.training.data.preprocessing.corpus import PreprocessConfig, exiting_on_sigterm, preprocess
from megatron_npu.training.data.preprocessing.files import matches_of, without_notes
from megatron_npu.training.utils import print_rank_0

_DATA_PATHS = ("data_path", "train_data_path", "valid_data_path", "test_data_path")
_TOKENIZER_FILE = re.compile(r"(tokeniz|vocab|merges|special_tokens|added_tokens).*|.*\.(model|tiktoken)")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_ROLL_CALL_SECONDS = 0.5
_READER_VERSION = 2  # raise it when the same files give other tokens; stamps of version 1 do not name it


def is_raw(path: str) -> bool:
    """A prefix may name a folder too, that of its index cache."""
    if path.endswith((".bin", ".idx")) or os.path.exists(get_idx_path(path)) or os.path.exists(get_bin_path(path)):
        return False
    if not os.path.exists(path):
        return bool(matches_of(path))
    return [each.name for each in Path(path).glob("*")] != ["cache"]


def with_indexed_data(args: argparse.Namespace, tokenizer: MegatronTokenizer) -> argparse.Namespace:
    """A copy of `args` whose data paths are all prefixes of pairs. Every rank must call it."""
    blends = {name: words for name in _DATA_PATHS if (words := getattr(args, name))}
    if not blends:
        return args
    with fail_together():
        for name, words in blends.items():
            blend = get_blend_from_list(words)
            if blend and blend[1] is None:  # a list with weights was typed, not expanded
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
    """Where the tokens of a raw path go. `settings` are all that decides them."""
    if (prefix := args.output_prefix) and is_only:
        return prefix
    # A shell takes `..` after a link from where the link leads.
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
    """The pair of each config's first key, written unless it is current. Every rank must call it.

    A run that `is_resumed` keeps a pair that an earlier release's reader wrote, and so its place in that.
    """

    def refresh(stop: threading.Event) -> None:
        for config in configs:
            _refresh_text(config, tokenizer, stop, is_resumed)

    in_turns(refresh, on_each_node)
    return [config.prefix_of(config.json_keys[0]) for config in configs]


def in_turns(work: Callable[[threading.Event], None], on_each_node: bool) -> None:
    """Rank 0 works, and then one rank of each other node; with `on_each_node` they start together. All must call it."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        with exiting_on_sigterm():
            work(threading.Event())
    else:
        leads_node = os.environ.get("LOCAL_RANK") == "0"
        is_first = dist.get_rank() == 0 or (on_each_node and leads_node)
        for has_turn in (is_first, leads_node and not is_first):
            _while_all_wait(work if has_turn else lambda stop: None)


def _while_all_wait(work: Callable[[threading.Event], None]) -> None:
    """The work runs in a thread, and the ranks meet twice a second: no wait times out, yet a dead rank is noticed."""
    stop = threading.Event()
    with exiting_on_sigterm(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        task, is_busy = pool.submit(work, stop), True
        try:
            while is_busy:
                concurrent.futures.wait([task], _ROLL_CALL_SECONDS)
                state = 1 if not task.done() else 2 if task.exception() else 0
                states = device.to_device(torch.tensor([state], dtype=torch.int32))
                worst = collectives.all_reduce(states, collectives.world(), dist.ReduceOp.MAX, "the raw data's tokens")
                is_busy = worst.wait().item() == 1
            with fail_together():
                if task.done():  # or else another rank has failed
                    task.result()
        finally:
            stop.set()


def _refresh_text(
    config: PreprocessConfig, tokenizer: MegatronTokenizer, stop: threading.Event, is_resumed: bool
) -> None:
    def write(files: list[str]) -> None:
        preprocess(dataclasses.replace(config, input=files), tokenizer, stop)

    earlier = {"tokenizer": fingerprint(tokenizer), "append_eod": config.append_eod}
    recipes = [earlier | {"reader": _READER_VERSION}, *[earlier] * is_resumed]
    refresh_outputs(config, [config.prefix_of(config.json_keys[0])], recipes, write)


def refresh_outputs(
    config: PreprocessConfig,
    outputs: Sequence[str],
    recipes: Sequence[dict[str, Any]],
    write: Callable[[list[str]], None],
) -> None:
    """Call `write` with the input's files, unless one of `recipes` made these pairs of them. The first is today's."""
    prefix = outputs[0]
    stamp = Path(prefix).with_name(f".{Path(prefix).name}.source.json")
    try:
        files = [(path, path.stat()) for path in config.files()]
        source = {
            "files": [[path.name, status.st_size, status.st_mtime_ns] for path, status in files],
            "input": [os.path.relpath(path, Path(prefix).parent) for path in config.input],
        }
        if stamp.is_file() and stamp.read_bytes() in (_describe(source | each, outputs) for each in recipes):
            return
        print(f"tokenizing {' '.join(config.input)} into {prefix}; later starts reuse that", flush=True)
        if stamp.is_file():
            stamp.unlink()
        write([str(path) for path, _ in files])
        stamp.write_bytes(_describe(source | recipes[0], outputs))
    except OSError as error:
        raise DataError(
            f"cannot use {error.filename}: {error.strerror}; fix that, or change {named('--output-prefix')}"
        ) from None


def _describe(source: dict[str, Any], outputs: Sequence[str]) -> bytes:
    """The source, and enough of the output to notice that something else has replaced it."""
    ends = []
    for path in (path_of(prefix) for prefix in outputs for path_of in (get_bin_path, get_idx_path)):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                ends.append([os.path.getsize(path), hashlib.sha256(file.read(2**20)).hexdigest()])
    return json.dumps({**source, "output": ends}, sort_keys=True).encode()


def _file_digest(path: Path, without: Collection[str]) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}; check its permissions") from None
    if without and path.name in _SETTINGS_FILES:
        with contextlib.suppress(ValueError, AttributeError):  # then the tokenizer has not read it
            kept = {key: value for key, value in json.loads(content).items() if key not in without}
            content = json.dumps(kept, sort_keys=True).encode()
    return hashlib.sha256(content).hexdigest()


def fingerprint(tokenizer: MegatronTokenizer, without: Collection[str] = ()) -> dict[str, Any]:
    """Its settings and the contents of its files, wherever those lie, `without` some keys of transformers' settings."""
    contents = []
    for path in map(Path, tokenizer.unique_identifiers["tokenizer_path"]):
        files = sorted(each for each in path.glob("*") if _TOKENIZER_FILE.fullmatch(each.name)) or [path]
        contents += [_file_digest(each, without) if each.is_file() else each.name for each in files]
    return {**tokenizer.unique_identifiers, "tokenizer_path": contents, "size": tokenizer.vocab_size}
