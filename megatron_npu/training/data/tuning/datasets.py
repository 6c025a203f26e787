"""The records or pairs that the flags of a fine-tuning run describe, in the order in which it reads them."""

import argparse
import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from megatron_npu.core.datasets.blended_megatron_dataset_config import (
    BlendedMegatronDatasetConfig,
    parse_and_normalize_split,
)
from megatron_npu.core.datasets.megatron_tokenizer import MegatronTokenizer
from megatron_npu.core.datasets.utils import Blend
from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.training.data.provenance import Corpus
from megatron_npu.training.data.samples import SPLITS
from megatron_npu.training.data.tally import shown_rows
from megatron_npu.training.data.tuning.cuts import kept_places
from megatron_npu.training.data.tuning.mock import MockRecords
from megatron_npu.training.data.tuning.order import Epochs, WeightedEpochs, split_ranges
from megatron_npu.training.data.tuning.reading import PackedFiles
from megatron_npu.training.data.tuning.rows import NO_LABEL, Row
from megatron_npu.training.data.tuning.sources import packed_sources, without_glob_extras
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer
from megatron_npu.training.utils import get_blend_and_blend_per_split, print_rank_0


@dataclasses.dataclass(frozen=True)
class _Part:
    name: str
    source: PackedFiles | MockRecords
    numbers: range
    weight: float | None = None


class Records(Sequence[dict[str, Any]]):
    """Each record, packed row or pair of one split once, as a sample."""

    def __init__(self, parts: Sequence[_Part], args: argparse.Namespace) -> None:
        self._parts, self._starts = parts, [0, *itertools.accumulate(len(part.numbers) for part in parts)]
        self._length, self._cuts_at_end = args.seq_length, args.cut_max_seqlen
        self._isolates, self._restarts_positions = _isolates(args), args.reset_position_ids

    def __len__(self) -> int:
        return self._starts[-1]

    def locate(self, index: int) -> tuple[_Part, int]:
        """A sample's part, and its number in that part's files."""
        part = self._parts[at := bisect.bisect_right(self._starts, index) - 1]
        return part, part.numbers[index - self._starts[at]]

    def rows(self, index: int) -> list[Row]:
        part, number = self.locate(index)
        rows = part.source[number]
        kept = kept_places([row.labels != NO_LABEL for row in rows], self._length, self._cuts_at_end)
        rows = [row.keeping(places) for row, places in zip(rows, kept, strict=True)]
        return rows if self._isolates else [dataclasses.replace(row, segments=np.ones_like(row.ids)) for row in rows]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index := range(len(self))[index], range):
            return [self[each] for each in index]
        samples = [row.sample(self._restarts_positions) for row in self.rows(index)]
        return samples[0] if len(samples) == 1 else {"chosen": samples[0], "rejected": samples[1]}


class RecordDataset:
    """At least `count` samples, in whole epochs. Sample n is the same whatever the count."""

    def __init__(self, parts: Sequence[_Part], args: argparse.Namespace, count: int | None) -> None:
        self._records, seed = Records(parts, args), None if args.no_shuffle else args.seed
        self._corpora = [Corpus(part.name, Records([part], args), part.weight or len(part.numbers)) for part in parts]
        self._order: Epochs | WeightedEpochs
        weights = [part.weight for part in parts if part.weight]
        self.is_weighted = len(weights) > 1
        if self.is_weighted:
            sizes = [len(part.numbers) for part in parts]
            self._order = WeightedEpochs(sizes, weights, seed, count or len(self._records))
        else:
            self._order = Epochs(len(self._records), seed, args.global_batch_size if args.padded_samples else 1)
        self._count = -(-(count or 1) // self._order.length) * self._order.length

    def __len__(self) -> int:
        return self._count

    def index_of(self, number: int) -> int:
        return self._order[range(self._count)[number]]

    def __getitem__(self, number: int) -> dict[str, Any]:
        return self._records[self.index_of(number)]

    def distinct(self) -> Records:
        """Each sample once, in the order of the files."""
        return self._records

    def corpora(self) -> list[Corpus]:
        found: dict[str, Corpus] = {}
        for corpus in self._corpora:  # a blend may name one twice
            earlier = found.get(corpus.name)
            found[corpus.name] = corpus._replace(weight=corpus.weight + (earlier.weight if earlier else 0))
        return list(found.values())

    def documents_of(self, number: int) -> tuple[str, list[int]]:
        part, place = self._records.locate(self.index_of(number))
        return part.name, [place]


def record_datasets(
    args: argparse.Namespace, tokenizer: MegatronTokenizer | None, sample_counts: Sequence[int | None], pairs: bool
) -> list[RecordDataset | None]:
    """For training, validation and test; None for a split without data. Every rank must call it.

    A count of None asks for one epoch, and a count of 0 for no held-out data. A sample is a dict of unpadded int64
    tensors of at most --seq-length: `tokens`, shifted `labels`, `loss_mask`, `position_ids` and `segment_ids`.
    With `pairs` it is a dict of two such, `chosen` and `rejected`.
    """
    size = getattr(args, "data_vocab_size", None) or args.padded_vocab_size
    vocabulary = size or (tokenizer.vocab_size if tokenizer else args.vocab_size)
    if args.mock_data:
        if not vocabulary:
            raise ConfigError("--mock-data needs the size of the vocabulary; give --vocab-size")
        packs = args.pack or _isolates(args)
        mocks = [MockRecords(args.seed, split, args.seq_length, vocabulary, pairs, packs) for split in range(3)]
        splits = [[_Part("mock data", mock, range(len(mock)))] for mock in mocks]
    else:
        splits = _stored_parts(args, tokenizer, vocabulary, pairs)
    datasets = list[RecordDataset | None]()
    with fail_together():
        for split, parts, count in zip(SPLITS, splits, sample_counts, strict=True):
            filled, is_wanted = [part for part in parts if part.numbers], count != 0 or split == "train"
            if parts and not filled and split == "train":
                raise DataError(f"--split {args.split} leaves no record for training; raise its first share")
            if is_wanted and len(filled) < len(parts):
                print_rank_0(f"warning: {len(parts) - len(filled)} datasets are too small for a {split} share")
            datasets.append(RecordDataset(filled, args, count) if filled and is_wanted else None)
        for line in _describe(datasets, args, None if args.mock_data else tokenizer):
            print_rank_0(line)
    return datasets


def _isolates(args: argparse.Namespace) -> bool:
    return args.neat_pack or args.reset_attention_mask


def _stored_parts(
    args: argparse.Namespace, tokenizer: MegatronTokenizer | None, vocabulary: int | None, pairs: bool
) -> list[list[_Part]]:
    with fail_together():
        blend, per_split = get_blend_and_blend_per_split(args)
        BlendedMegatronDatasetConfig(args.seed, args.seq_length, blend, per_split, args.split)  # checks the flags
        blends = [each and _without_glob_extras(each) for each in per_split or [blend]]
    paths = [path for each in blends if each for path in each[0]]
    prefixes, raw = packed_sources(paths, args, tokenizer, pairs)
    special = set(tokenizer.tokenizer.added_tokens_decoder) if isinstance(tokenizer, HuggingFaceTokenizer) else None
    with fail_together():
        files = {path: PackedFiles(prefix, pairs, vocabulary, special) for path, prefix in prefixes.items()}
        for path, each in files.items():
            if not len(each):
                raise DataError(f"the files of {each.prefix} hold no records; preprocess them again")
            if path not in raw:
                _check_prepared(each, args)
    if len(set(ranks.gather_on_all(tuple(len(files[path]) for path in paths)))) > 1:
        raise DataError("the ranks find different numbers of records in the data; give every node the same files")

    def parts(blend: Blend | None, shares: Sequence[float], split: int) -> list[_Part]:
        if blend is None or not shares[split]:
            return []
        weighted = itertools.zip_longest(blend[0], blend[1] or ())
        return [
            _Part(path, files[path], split_ranges(len(files[path]), shares)[split], weight) for path, weight in weighted
        ]

    if per_split:
        return [parts(each, [1.0], 0) for each in blends]
    return [parts(blends[0], parse_and_normalize_split(args.split), split) for split in range(len(SPLITS))]


def _without_glob_extras(blend: Blend) -> Blend:
    """A list with weights cannot come from a shell pattern, so it stays as it is."""
    return blend if blend[1] else (without_glob_extras(blend[0]), None)


def _check_prepared(files: PackedFiles, args: argparse.Namespace) -> None:
    if _isolates(args) and files.is_plainly_packed:
        raise DataError(
            f"{files.prefix} was packed without --neat-pack, so nothing says where its records end; preprocess it "
            "again with that flag, or drop --neat-pack and --reset-attention-mask to let them see each other"
        )
    if ranks.rank() == 0:
        cut = files.count_longer(args.seq_length)
        print_rank_0(f"{files.prefix}: {len(files)} records, 0 skipped, {cut} cut to --seq-length {args.seq_length}")
    if files.is_numbered and not _isolates(args):
        print_rank_0(f"warning: the records packed in {files.prefix} see each other; --neat-pack keeps them apart")
    if args.neat_pack and not files.is_numbered:
        print_rank_0(f"--neat-pack does not pack prepared files, and each row of {files.prefix} holds one record")


def _describe(
    datasets: Sequence[RecordDataset | None], args: argparse.Namespace, tokenizer: MegatronTokenizer | None
) -> Iterator[str]:
    present = [(split, each.distinct()) for split, each in zip(SPLITS, datasets, strict=True) if each]
    yield "samples in an epoch: " + ", ".join(f"{split} {len(records)}" for split, records in present)
    if args.dataloader_type == "cyclic":
        yield "--dataloader-type cyclic reads the same seeded order as single, which no layout changes"
    if args.reset_position_ids and not _isolates(args):
        yield "--reset-position-ids has no effect without --neat-pack or --reset-attention-mask"
    if args.padded_samples and any(each and each.is_weighted for each in datasets):
        yield "--padded-samples has no effect on a weighted blend, which has no epochs"
    decode = tokenizer.detokenize if isinstance(tokenizer, HuggingFaceTokenizer) else None
    for _, records in present[:1]:
        yield from shown_rows(records.rows(0), decode)
