"""Finds out what kind of data the keys name, and deals its samples out in micro-batches."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from megatron_npu.core.agreement import fail_together
from megatron_npu.core.datasets.blended_megatron_dataset_config import parse_and_normalize_split
from megatron_npu.core.datasets.gpt_dataset import GPTDatasetConfig
from megatron_npu.core.datasets.indexed_dataset import IndexedDataset
from megatron_npu.core.datasets.utils import Blend, get_blend_from_list
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.options import misspelt
from megatron_npu.training.fsdp2.examples import COLUMNS, Encoder
from megatron_npu.training.fsdp2.record_samples import RecordSamples, pack, tokenize_records
from megatron_npu.training.fsdp2.settings import DataSettings, Settings
from megatron_npu.training.fsdp2.stream_samples import StreamSamples
from megatron_npu.training.preprocessing.corpus import PreprocessConfig
from megatron_npu.training.preprocessing.files import find_files
from megatron_npu.training.preprocessing.start_up import indexed_prefixes
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer

NO_LOSS = -100
_DATASET_KEYS = ("file_name", "columns", "formatting")

Samples = RecordSamples | StreamSamples


@dataclasses.dataclass(frozen=True)
class Source:
    """Either `blend` or `files`. With `is_joined`, documents are joined and cut to one length."""

    blend: Blend | None
    files: list[Path]
    columns: dict[str, str]
    is_joined: bool
    without_effect: list[str]


def _unknown(name: str, where: str, known: Sequence[str]) -> ConfigError:
    meant = misspelt(name, known)
    fix = f"the nearest valid one is {where}.{meant}" if meant else f"the valid ones are {', '.join(known)}"
    return ConfigError(f"unknown key {where}.{name}; {fix}")


def _paths_and_columns(dataset: Any) -> tuple[list[str], dict[str, str]]:
    if not isinstance(dataset, dict):
        return dataset, {}
    if unknown := [key for key in dataset if key not in _DATASET_KEYS]:
        raise _unknown(str(unknown[0]), "data.dataset", _DATASET_KEYS)
    names, columns = dataset.get("file_name"), dataset.get("columns") or {}
    paths: list[Any] = names if isinstance(names, list) else [names]
    if not paths or not all(isinstance(path, str) for path in paths):
        raise ConfigError(f"data.dataset.file_name is {names!r:.60}; give a path, or a list of them")
    if not isinstance(columns, dict) or not all(isinstance(name, str) for name in columns.values()):
        raise ConfigError(f"data.dataset.columns is {columns!r:.60}; map parts to the records' keys, as in text: body")
    if unknown := [key for key in columns if key not in COLUMNS]:
        raise _unknown(str(unknown[0]), "data.dataset.columns", list(COLUMNS))
    return paths, {"text": columns["prompt"]} if set(columns) == {"prompt"} else columns


def find_source(settings: Settings) -> Source:
    data, is_pretraining = settings.data, settings.training.stage == "pt"
    words, columns = _paths_and_columns(data.dataset)
    paths, weights = get_blend_from_list(words) or ([], None)
    prefixes = [path[:-4] if path.endswith((".bin", ".idx")) else path for path in paths]
    is_indexed = [any(os.path.exists(f"{prefix}.{end}") for end in ("bin", "idx")) for prefix in prefixes]
    keys = [columns.get("text", "text")] if is_pretraining else [*columns.values(), *itertools.chain(*COLUMNS.values())]
    raw = [path for path, found in zip(paths, is_indexed, strict=True) if not found]
    files = find_files(raw, keys, may_repeat=True)
    if files and (weights or any(is_indexed)):
        raise ConfigError(
            f"data.dataset blends {files[0]} by weight or with .bin/.idx files; run `megatron-npu preprocess` on it"
        )
    is_joined = not files or (is_pretraining and data.packing is not False)
    idle = {
        "data.split: Beyond the first share, nothing is read.": any(parse_and_normalize_split(data.split)[1:]),
        "data.dataset.formatting: It follows from each record.": isinstance(data.dataset, dict)
        and "formatting" in data.dataset,
        "data.dataset.columns: Indexed files have none.": columns and not files,
        "data.packing: Indexed documents are always joined.": data.packing is False and not files,
        "data.template: Plain text has none.": data.template and (is_pretraining or not files),
        "data.preprocessing_num_workers: Only stage pt's text needs them.": data.preprocessing_num_workers
        and not (files and is_joined),
    }
    blend = None if files else (prefixes, weights)
    return Source(blend, files, columns, is_joined, [note for note, holds in idle.items() if holds])


def _kept(data: DataSettings, count: int) -> int:
    return min(round(parse_and_normalize_split(data.split)[0] * count), data.max_samples or count)


def _template(name: str | None, tokenizer: Any) -> str | None:
    if name is None:
        return tokenizer.get_chat_template() if tokenizer.chat_template else None
    if name == "empty":
        return None
    try:
        return Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"data.template is {name!r}, which is no readable Jinja file ({error}). There are no named templates: "
            "remove the key to use the tokenizer's own, or give `empty` for none"
        ) from None


def _record_samples(settings: Settings, source: Source, tokenizer: Any, vocabulary: int, batch: int) -> RecordSamples:
    data, training = settings.data, settings.training
    with fail_together():
        template = None if training.stage == "pt" else _template(data.template, tokenizer)
    encoder = Encoder(tokenizer, template, source.columns, text_only=training.stage == "pt")
    examples = tokenize_records(source.files, lambda count: _kept(data, count), encoder, data.cutoff_len, vocabulary)
    rows = pack(examples, data.cutoff_len) if data.packing else [[example] for example in examples]
    per_epoch = len(rows) - (len(rows) % batch if training.dataloader_drop_last else 0)
    if not per_epoch:
        raise DataError(f"{len(rows)} samples do not fill a batch of {batch}; unset training.dataloader_drop_last")
    return RecordSamples(rows, per_epoch, None if training.disable_shuffling else training.seed)


def _stream_samples(settings: Settings, blend: Blend, vocabulary: int) -> StreamSamples:
    data, training, split = settings.data, settings.training, settings.data.split
    if blend[1] and training.max_steps < 0:
        raise ConfigError("a weighted blend in data.dataset has no epochs; set training.max_steps")
    if data.max_samples:
        if len(blend[0]) > 1:
            raise ConfigError("data.max_samples cannot shorten a blend; remove it, and use training.max_steps")
        with fail_together():
            count = len(IndexedDataset(blend[0][0]))
        split = f"{_kept(data, count)},{count - _kept(data, count)}"
    config = GPTDatasetConfig(
        random_seed=training.seed,
        sequence_length=data.cutoff_len,
        blend=blend,
        split=split,
        path_to_cache=os.path.join(training.output_dir, "cache"),
        vocab_size=vocabulary,
        create_attention_mask=False,
    )
    return StreamSamples(config, is_shuffled=not training.disable_shuffling)


def build_samples(
    settings: Settings, source: Source, tokenizer: HuggingFaceTokenizer | None, vocabulary: int, batch: int
) -> Samples:
    """`batch` is the global one. All ranks must call it."""
    if source.blend is not None:
        return _stream_samples(settings, source.blend, vocabulary)
    assert tokenizer is not None
    if not source.is_joined:
        return _record_samples(settings, source, tokenizer.tokenizer, vocabulary, batch)
    config = PreprocessConfig(
        input=list(map(str, source.files)),
        output_prefix=os.path.join(settings.training.output_dir, "cache", "text"),
        json_keys=[source.columns.get("text", "text")],
        append_eod=True,
        workers=settings.data.preprocessing_num_workers or 1,
        may_repeat=True,
    )
    return _stream_samples(settings, (indexed_prefixes([config], tokenizer), None), vocabulary)


def collate(samples: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Pads on the right, where causal attention hides it without a mask. The labels are already shifted."""

    def padded(rows: list[Tensor], filler: int = 0) -> Tensor:
        return pad_sequence(rows, batch_first=True, padding_value=filler)

    tokens = padded([sample["tokens"] for sample in samples])
    positions = [sample["position_ids"] for sample in samples]
    return {
        "input_ids": tokens,
        "labels": padded(
            [sample["labels"].masked_fill(sample["loss_mask"] == 0, NO_LOSS) for sample in samples], NO_LOSS
        ),
        "position_ids": torch.stack(
            [torch.cat([row, row[-1] + 1 + torch.arange(tokens.shape[1] - len(row))]) for row in positions]
        ),
        "attention_mask": padded([torch.ones_like(row) for row in positions]),
    }
