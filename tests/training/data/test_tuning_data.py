"""`_packed_` files as `preprocess` writes them and as users have them, and the samples that training reads."""

import argparse
import contextlib
import glob
import io
import random
import tracemalloc

import numpy as np
import pytest
import torch

from megatron_npu.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron_npu.errors import ConfigError, DataError, UserError
from megatron_npu.options import FlagParser
from megatron_npu.tools.preprocess import main
from megatron_npu.training.arguments import OPTION_GROUPS
from megatron_npu.training.data.chats.chat import Example
from megatron_npu.training.data.chats.formats import ChatFormat
from megatron_npu.training.data.tuning.cuts import kept_places
from megatron_npu.training.data.tuning.datasets import record_datasets
from megatron_npu.training.data.tuning.order import split_ranges
from megatron_npu.training.data.tuning.packing import Packer
from megatron_npu.training.data.tuning.rows import packed_prefixes
from megatron_npu.training.flags.records import RecordFlags
from megatron_npu.training.hugging_face import assets
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer
from tests.launcher import run_on_ranks
from tests.training.data.chats import OWN, saved_tokenizer, text_of, turns, write_lines

ALPACA = "--handler-name AlpacaStyleInstructionHandler"
PARSER = FlagParser()
for group in (*OPTION_GROUPS, RecordFlags):
    PARSER.add_options(group, "")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return saved_tokenizer(tmp_path_factory.mktemp("tokenizer"))


def alpaca(path, *answers):
    """Under deepseek3, a record has 5 tokens and those of its answer."""
    return write_lines(path, [{"instruction": "Q", "output": answer} for answer in answers])


def preprocess(tokenizer, source, flags, pairs=False):
    prefix, folder = source.with_name("out"), tokenizer.tokenizer.name_or_path
    flags += f" --tokenizer-type PretrainedFromHF --tokenizer-model {folder}"
    main(f"--input {source} --output-prefix {prefix} {flags}".split())
    files = [IndexedDataset(each) for each in packed_prefixes(str(prefix), pairs)]
    assert all(file.index.dtype == np.int32 for file in files)
    return [[row.tolist() for row in file[:]] for file in files]


def stored(prefix, *columns):
    """As MindSpeed-LLM writes them. An empty row is a dropped record."""
    for name, rows in zip(packed_prefixes(str(prefix), len(columns) == 4), columns, strict=True):
        builder = IndexedDatasetBuilder(f"{name}.bin")
        for row in rows:
            builder.add_document(np.array(row, np.int32), [len(row)] if row else [])
        builder.finalize(f"{name}.idx")
    return prefix


def numbered(prefix, numbers):
    ids = [[0, number] for number in numbers]
    return stored(prefix, ids, [[1, 1]] * len(ids), [[-100, number] for number in numbers])


def flags_of(text) -> argparse.Namespace:
    split = "" if "--train-data-path" in text else "--split 100,0,0"
    return PARSER.parse_flags(f"--seq-length 32 --global-batch-size 4 --seed 5 {split} {text}".split())


def datasets(text, tokenizer=None, counts=(None, None, None), pairs=False):
    return record_datasets(flags_of(text), tokenizer, counts, pairs)


def lists(sample):
    assert all(each.dtype == torch.int64 and each.shape == sample["tokens"].shape for each in sample.values())
    return {name: each.tolist() for name, each in sample.items()}


def order(dataset):
    return [int(sample["tokens"][1]) for sample in dataset]


def texts(tokenizer, samples):
    return [text_of(tokenizer.tokenizer, each["tokens"], each["loss_mask"].roll(1)) for each in samples]


def test_preprocess_stores_unshifted_labels_and_tells_what_it_left(tmp_path, tokenizer, capsys):
    records = [
        {"instruction": "Q", "output": "ab", "id": 1},
        {"instruction": "Q"},
        {"instruction": "Q", "output": "abc"},
    ]
    source = write_lines(tmp_path / "a.jsonl", records)
    ids, masks, labels = preprocess(tokenizer, source, f"{ALPACA} --prompt-type deepseek3 --seq-length 9 --append-eod")
    answer = tokenizer.tokenize("ab</s></s>")
    assert (ids[0][4:], masks, labels) == (answer, [[1] * 8], [[-100] * 4 + answer])
    assert IndexedDataset(f"{tmp_path}/out_packed_labels_document").document_indices.tolist() == [0, 1, 1]
    log = capsys.readouterr().out
    for part in ("3 records, 2 skipped, 0 cut", "malformed, first", "line 2", "too long", "'id'", "[[ab</s></s>]]"):
        assert part in log


def test_only_the_first_record_of_a_packed_row_is_shown(tmp_path, tokenizer, capsys):
    source = alpaca(tmp_path / "a.jsonl", "abc", "ab")
    ids, _, _ = preprocess(tokenizer, source, f"{ALPACA} --prompt-type deepseek3 --seq-length 32 --neat-pack")
    assert len(ids) == 1 and "[[abc</s>]]\n" in capsys.readouterr().out


def test_a_record_is_shown_on_a_terminal_that_lacks_its_characters(tmp_path, tokenizer):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as terminal:
        preprocess(tokenizer, alpaca(tmp_path / "a.jsonl", "用"), ALPACA)
    terminal.seek(0)
    assert r"[[\u7528<end>]]" in terminal.read()


def test_qwen3_and_the_own_template_cut_where_the_others_drop(tmp_path, tokenizer, capsys):
    source = alpaca(tmp_path / "a.jsonl", "a" * 100, "b")
    for flags, lengths in {"--prompt-type qwen3": [63, 27], "": [64, 8], "--prompt-type deepseek3": [6]}.items():
        assert list(map(len, preprocess(tokenizer, source, f"{ALPACA} --seq-length 64 {flags}")[0])) == lengths
    assert len(preprocess(tokenizer, source, f"{ALPACA} --seq-length 64 --prompt-type empty")[0][0]) == 64
    assert capsys.readouterr().out.count("2 records, 0 skipped, 1 cut") == 3


def test_packed_rows(tmp_path, tokenizer):
    source, flags = alpaca(tmp_path / "a.jsonl", "a", "bbbb", "c", "d" * 11), f"{ALPACA} --prompt-type deepseek3"
    ids, masks, labels = preprocess(tokenizer, source, f"{flags} --seq-length 16 --pack")
    answers = [tokenizer.detokenize([label for label in row if label >= 0]) for row in labels]
    assert (answers, masks) == (["bbbb</s>c</s>", "a</s>"], [[1] * 16] * 2)
    assert ids[1][6:] == [tokenizer.eod] * 10
    read = f"--data-path {tmp_path}/out --no-shuffle"
    assert [lists(each)["segment_ids"] for each in datasets(read, tokenizer)[0]] == [[1] * 15, [1] * 6]
    with pytest.raises(DataError, match="packed without --neat-pack"):
        datasets(f"{read} --reset-attention-mask", tokenizer)
    _, masks, _ = preprocess(tokenizer, source, f"{flags} --seq-length 16 --pack --neat-pack")
    assert masks == [[1] * 15 + [0], [1] * 9 + [2] * 6 + [0], [1] * 6 + [0] * 10]


def test_packing_equals_the_greedy_rule(tmp_path):
    draw = random.Random(0)
    for capacity in (2, 7, 30):
        waiting = [np.full(draw.randint(1, capacity), number, np.int32) for number in range(200)]
        with (tmp_path / "spill").open("w+b") as file:
            packer = Packer(file)
            for ids in waiting:
                packer.add(Example(ids, ids % 2 == 0))
            for row in packer.rows(capacity):
                room = capacity
                for example in row:
                    best = max((ids for ids in waiting if len(ids) <= room), key=lambda ids: (len(ids), ids[0]))
                    assert np.array_equal(example.ids, best) and np.array_equal(example.is_target, best % 2 == 0)
                    waiting, room = [ids for ids in waiting if ids is not best], room - len(best)
                assert all(len(ids) > room for ids in waiting)
        assert not waiting


@pytest.mark.parametrize(
    ("sides", "room", "kept"),
    [
        (["ppppppppppaa"], 8, ["012345ab"]),
        (["ppaaaaaaaaaa"], 8, ["01234567"]),
        (["ppppppppaaaa"], 6, ["012389"]),
        (["paapppppaaaa"], 9, ["012345689"]),
        (["ppaa", "ppa"], 4, ["0123", "012"]),
        (["ppppppa", "ppppppaaaaaa"], 8, ["01236", "01236789"]),
    ],
)
def test_cuts_go_turn_by_turn(sides, room, kept):
    places = kept_places([np.array(list(side)) == "a" for side in sides], room)
    assert ["".join(f"{place:x}" for place in each) for each in places] == kept


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--pack --neat-pack --seq-length 256"])
def test_ten_times_the_records_take_the_same_memory(tmp_path, tokenizer, flags):
    peaks, folder = [], tokenizer.tokenizer.name_or_path
    for count in (3_000, 30_000):
        source = alpaca(tmp_path / "a.jsonl", *("a" * (number % 90) for number in range(count)))
        tracemalloc.start()
        main(
            f"--input {source} --output-prefix {tmp_path}/out --tokenizer-type PretrainedFromHF --tokenizer-model "
            f"{folder} {ALPACA} --prompt-type deepseek3 {flags}".split()
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 2**20


@pytest.mark.slow
def test_the_files_do_not_depend_on_the_workers(tmp_path, tokenizer):
    source = alpaca(tmp_path / "a.jsonl", *("a" * (number % 9) for number in range(2100)))
    one, two = (preprocess(tokenizer, source, f"{ALPACA} --pack --seq-length 64 --workers {n}") for n in (1, 2))
    assert one == two


def test_parquet_gives_the_tokens_of_json(tmp_path, tokenizer):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    calls = [{"function": {"name": "f", "arguments": each}} for each in ({"a": 1}, {"b": "x"}, {"a": None})]
    records = [{"messages": [*turns("Q"), {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    parquet.write_table(pyarrow.Table.from_pylist(records[:2]), tmp_path / "a.parquet")
    flags = "--handler-name OpenAIInstructionHandler"
    expected = preprocess(tokenizer, write_lines(tmp_path / "a.jsonl", records), flags)[0]
    assert preprocess(tokenizer, tmp_path / "a.parquet", flags)[0] == expected[:2]
    assert '{"a": null}' in tokenizer.detokenize(expected[2])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--pack", "add a --handler-name"),
        (f"{ALPACA} --pack", "need --seq-length"),
        (f"{ALPACA} --prompt-type vicuna", "neither one of qwen3"),
        pytest.param(f"{ALPACA} --prompt-type {'{{x}}' * 60}", "neither one of qwen3", id="the template's text"),
        ("--handler-name AlpacaStylePairwiseHandler --pack --seq-length 8", "pairs cannot be packed"),
        ("--handler-name SharegptStyleInstructionHandler", "no record to train on.*needs conversations"),
    ],
)
def test_mistakes_in_preprocess_leave_no_files(tmp_path, tokenizer, flags, message):
    with pytest.raises(UserError, match=message):
        preprocess(tokenizer, alpaca(tmp_path / "a.jsonl", "a"), flags)
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_stored_labels_are_shifted_and_used_as_they_are(tmp_path):
    prefix = stored(tmp_path / "a", [[], [1, 2, 3, 4, 5]], [[], [1] * 5], [[], [-100, -100, 3, 9, -100]])
    (sample,) = datasets(f"--data-path {prefix} --handler-name Any --prompt-type any --pack", None)[0]
    assert lists(sample) == {
        "tokens": [1, 2, 3, 4],
        "labels": [2, 3, 9, 0],
        "loss_mask": [0, 1, 1, 0],
        "position_ids": [0, 1, 2, 3],
        "segment_ids": [1] * 4,
    }


def test_a_neat_row_keeps_its_records_apart(tmp_path):
    prefix = stored(tmp_path / "a", [[1, 2, 3, 4, 5, 0]], [[1, 1, 2, 2, 2, 0]], [[1, 2, 3, 4, 5, -100]])
    for flag in ("--neat-pack", "--reset-attention-mask"):
        sample = lists(datasets(f"--data-path {prefix} {flag} --reset-position-ids")[0][0])
        assert sample["loss_mask"] == [1, 0, 1, 1, 0] and sample["labels"] == [2, 0, 4, 5, 0]
        assert sample["segment_ids"] == [1, 1, 2, 2, 2] and sample["position_ids"] == [0, 1, 0, 1, 2]
    assert lists(datasets(f"--data-path {prefix} --neat-pack")[0][0])["position_ids"] == [0, 1, 2, 3, 4]
    assert lists(datasets(f"--data-path {prefix}")[0][0])["segment_ids"] == [1] * 5


def test_training_cuts_long_stored_records(tmp_path, capsys):
    ids = list(range(12))
    read = f"--data-path {stored(tmp_path / 'a', [ids], [[1] * 12], [[-100] * 10 + ids[10:]])} --seq-length 8"
    assert lists(datasets(read)[0][0])["tokens"] == [0, 1, 2, 3, 4, 5, 10, 11]
    assert "1 cut" in capsys.readouterr().out
    assert lists(datasets(f"{read} --cut-max-seqlen")[0][0])["tokens"] == ids[:8]


def test_the_order_is_one_stream_of_shuffles_over_each_split(tmp_path):
    read = f"--data-path {numbered(tmp_path / 'a', range(10))} --split 65,25,10"
    train, valid, test = datasets(read, counts=[20, 3, 0])
    for dataset, records, epochs in ((train, range(7), 3), (valid, range(7, 9), 2)):
        stream, expected = np.random.RandomState(5), []
        for _ in range(epochs):
            stream.shuffle(epoch := np.array(records, np.int64))
            expected += epoch.tolist()
        assert order(dataset) == expected
        assert order(dataset[number] for number in reversed(range(len(dataset)))) == expected[::-1]
    assert test is None
    train, valid, test = datasets(f"{read} --no-shuffle --padded-samples", counts=[9, None, None])
    assert (order(train), order(valid), order(test)) == ([*range(7), 0] * 2, [7, 8, 7, 8], [9] * 4)
    assert split_ranges(3, [0, 0.5, 0.5]) == [range(0), range(1), range(1, 3)]


def test_blends(tmp_path):
    a, b = numbered(tmp_path / "a", range(4)), numbered(tmp_path / "b", range(10, 18))
    train, valid, _ = datasets(f"--data-path {a} {b} --split 3,1")
    assert (sorted(order(train)), sorted(order(valid))) == ([0, 1, 2, *range(10, 16)], [3, 16, 17])
    short, long = (order(datasets(f"--data-path 3 {a} 1 {b}", counts=[count, 0, 0])[0]) for count in (10, 32))
    assert short == long[:10] and sorted(long) == sorted([*range(4)] * 6 + [*range(10, 18)])
    train, valid, test = datasets(f"--train-data-path {a} --valid-data-path {b} --no-shuffle")
    assert (order(train), order(valid), test) == ([*range(4)], [*range(10, 18)], None)


def test_files_that_do_not_fit_are_refused(tmp_path):
    prefix = numbered(tmp_path / "a", [1, 70])
    with pytest.raises(DataError, match="the token id 70, outside the model's vocabulary of 64"):
        order(datasets(f"--data-path {prefix} --padded-vocab-size 64")[0])
    with pytest.raises(DataError, match="hold single records"):
        datasets(f"--data-path {prefix}", pairs=True)
    with pytest.raises(DataError, match=r"neither .*/b nor .*/b_packed_input_ids_document.idx exists"):
        datasets(f"--data-path {tmp_path}/b")
    with pytest.raises(DataError, match="differ in number or length"):
        datasets(f"--data-path {stored(tmp_path / 'c', [[1, 2]], [[1, 1]], [[2]])}")
    (tmp_path / "a_packed_labels_document.bin").unlink()
    with pytest.raises(DataError, match=r"labels_document.bin or .idx is missing"):
        datasets(f"--data-path {prefix}")


def test_raw_records_are_tokenized_once_for_each_setting(tmp_path, tokenizer, capsys):
    source = alpaca(tmp_path / "a.jsonl", "a", "bb")
    read = f"--data-path {source} {ALPACA} --no-shuffle"
    expected = ["<user>Q<end>\n<assistant>¦a<end>¦\n", "<user>Q<end>\n<assistant>¦bb<end>¦\n"]
    for tokenizes in (True, False):
        assert texts(tokenizer, datasets(read, tokenizer)[0]) == expected
        log = capsys.readouterr().out
        assert ("tokenizing" in log) == tokenizes and "2 records, 0 skipped" in log and "[[a<end>]]" in log
    for flags, count in {"--pack": 1, "--neat-pack": 2, "--pack --reset-attention-mask": 2}.items():
        (row,) = datasets(f"{read} {flags}", tokenizer)[0]
        assert texts(tokenizer, [row]) == ["".join(expected[::-1])] and row["segment_ids"].max() == count
    for text in ("<s>", "</s>"):
        (tmp_path / "t.jinja").write_text(text + "{% for m in messages %}{{ m.content }}<end>{% endfor %}")
        dataset = datasets(f"{read} --prompt-type {tmp_path}/t.jinja", tokenizer)[0]
        assert texts(tokenizer, dataset)[0] == f"{text}Q<end>¦a<end>¦"
    with pytest.raises(ConfigError, match="does not read pairs"):
        datasets(read, tokenizer, pairs=True)


@pytest.mark.parametrize("template", [OWN, OWN + "\n", None], ids=["own", "with a line break", "base"])
def test_the_tokens_are_found_again_with_the_tokenizer_that_a_checkpoint_carries(tmp_path, template, capsys):
    first = saved_tokenizer(tmp_path / "first", template)
    files = assets.read_tokenizer(tmp_path / "first")
    (tmp_path / "carried").mkdir()
    assets.write_assets(
        assets.with_chat_format(files, ChatFormat.choose(first.tokenizer, "qwen3")), tmp_path / "carried"
    )
    read = f"--data-path {alpaca(tmp_path / 'a.jsonl', 'a')} --prompt-type qwen3"
    for each in (first, HuggingFaceTokenizer(str(tmp_path / "carried"))):
        datasets(read, each)
    assert capsys.readouterr().out.count("tokenizing") == 1


def test_a_pattern_that_the_shell_has_expanded_reads_each_record_once(tmp_path, tokenizer):
    alpaca(tmp_path / "a.jsonl", "a", "b")
    numbered(tmp_path / "prepared", [7])
    for _ in range(2):  # the first start leaves its tokens among the files
        paths = " ".join(sorted(glob.glob(f"{tmp_path}/*")))
        assert len(datasets(f"--data-path {paths}", tokenizer)[0]) == 3


def test_pairs_say_which_they_are(tmp_path, tokenizer):
    def pairs(*answers):
        records = [{"instruction": "Q", "chosen": answer, "rejected": "no"} for answer in answers]
        flags = f"--data-path {write_lines(tmp_path / 'a.jsonl', records)} --prompt-type deepseek2"
        return datasets(flags, tokenizer, [9, 0, 0], pairs=True)[0]

    dataset = pairs("a", "x" * 40, "b", "c")
    assert sorted(map(dataset.index_of, range(9))) == [0, 0, 0, 1, 1, 1, 2, 2, 2]
    for index, pair in [*((dataset.index_of(n), dataset[n]) for n in range(9)), *enumerate(dataset.distinct())]:
        expected = [f"<s>User: Q\n\nAssistant:¦{answer}</s>¦" for answer in ("abc"[index], "no")]
        assert texts(tokenizer, [pair["chosen"], pair["rejected"]]) == expected


@pytest.mark.parametrize("length", [2, 16])
def test_mock_data_is_uneven_and_needs_no_tokenizer(length):
    mock = f"--mock-data --vocab-size 50 --seq-length {length}"
    records, packed = (datasets(f"{mock} {flags}")[0] for flags in ("", "--neat-pack"))
    pairs = datasets(mock, pairs=True)[1]
    for samples in (records, packed, [pair[side] for pair in pairs for side in ("chosen", "rejected")]):
        samples = list(map(lists, samples))
        assert all(len(each["tokens"]) <= length and max(each["tokens"]) < 50 for each in samples)
        assert all(any(each["loss_mask"]) for each in samples)
        assert length == 2 or len({len(each["tokens"]) for each in samples}) > 4
    assert length == 2 or all(each["segment_ids"].max() > 1 for each in packed)
    assert lists(records[3]) == lists(datasets(mock, counts=[999, 0, 0])[0][3])


def _read_on_rank(flags, folder):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            return list(map(lists, datasets(flags, HuggingFaceTokenizer(folder))[0])), output.getvalue()
        except UserError as error:
            return str(error), output.getvalue()


def test_one_rank_tokenizes_and_all_read_or_fail_alike(tmp_path, tokenizer):
    flags, folder = f"--data-path {alpaca(tmp_path / 'a.jsonl', 'a', 'b')}", tokenizer.tokenizer.name_or_path
    (first, log), (second, silence) = run_on_ranks(2, _read_on_rank, flags, folder)
    assert first == second and len(first) == 2 and "tokenizing" in log and not silence
    (tmp_path / "a.jsonl").write_text("{")
    (first, _), (second, _) = run_on_ranks(2, _read_on_rank, flags, folder)
    assert first == second and "not valid JSON" in first
