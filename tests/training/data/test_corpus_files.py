"""A corpus is read as its owner means it, each record once, or refused with the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_npu.errors import DataError
from megatron_npu.tools.preprocess import main
from megatron_npu.training.arguments import parse_args
from megatron_npu.training.data.file_source import find_source
from megatron_npu.training.data.preprocessing.corpus import PreprocessConfig, preprocess
from megatron_npu.training.data.preprocessing.files import find_files
from megatron_npu.training.data.preprocessing.records import read_records
from megatron_npu.training.data.preprocessing.start_up import indexed_prefixes, with_indexed_data
from megatron_npu.training.flags.config_file import read_settings
from megatron_npu.training.tokenizer.tokenizer import NullTokenizer
from tests.core.datasets.corpora import read_corpus

NULL = ["--tokenizer-type", "NullTokenizer", "--vocab-size", "99"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(*texts, key="text"):
    return "".join(json.dumps({key: text}) + "\n" for text in texts)


def write(files):
    for name, content in files.items():
        (path := Path("in", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def texts(*inputs, key="text"):
    files = find_files(inputs, [key])
    return [record.texts[0][0] for path in files for record in read_records(path, [key], lambda position: None)]


def zipped(content, *names):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names or ["a.jsonl"]:
            archive.writestr(name, content)
    return stream.getvalue()


def by_arrow(codec):
    return lambda content: pytest.importorskip("pyarrow").compress(content, codec, asbytes=True)


PACKERS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "lzma": lambda content: lzma.compress(content, lzma.FORMAT_ALONE),
    "zst": by_arrow("zstd"),
    "lz4": by_arrow("lz4"),
    "br": by_arrow("brotli"),
    "zip": zipped,
}
NOTES = {
    **dict.fromkeys(["README.txt", "docs/ReadMe_zh.TXT", "LICENSE", "LICENSE-MIT.txt", "notes.txt", "README.md"], "no"),
    **dict.fromkeys(["SHA256SUMS.txt", "a.md5.txt", "CHANGELOG.txt", "dataset_card.txt"], "no"),
    "shards.txt": f"{'0f' * 16}  a.jsonl\n",
    "metadata.json": '{"rows": 2}',
    "checksums.csv": "file,sum\na,1\n",
}


@pytest.mark.parametrize("source", ["in", "in/*", "in/**"])
@pytest.mark.parametrize(
    "data", [{"a.jsonl": lines("x", "y")}, {"a.csv": "text\nx\ny\n"}, {"a.txt": "x", "license_plates.txt": "y"}]
)
def test_notes_beside_the_data_are_not_data(data, source, caplog):
    write({name.replace("docs/", "") if source == "in/*" else name: text for name, text in NOTES.items()} | data)
    assert texts(source) == ["x", "y"]
    assert "leaving out 13 files" in caplog.text


def test_licences_under_their_own_names_are_not_data():
    write(dict.fromkeys(["LICENSES/MIT.txt", "CC-BY-SA-4.0.txt", "Apache-2.0.txt", "readme (1).txt"], "no"))
    write({"mit.txt": "x", "old/b.txt": "y"})
    assert (texts("in"), texts("in/LICENSES")) == (["x", "y"], ["no"])


def test_what_only_stands_for_the_data_is_named():
    write({"a.txt": f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0f' * 32}\nsize 12\n"})
    write({"b.tar.gz": gzip.compress(bytes(512))})
    for name, advice in {"in": "git lfs pull", "in/b.tar.gz": "unpack it"}.items():
        with pytest.raises(DataError, match=advice):
            texts(name)


def test_a_note_that_is_named_or_alone_may_be_the_corpus():
    write({"README.txt": "x", "notes.txt": "y"})
    assert (texts("in/README.txt"), texts("in")) == (["x"], ["y"])


def test_notes_that_a_shell_has_named_with_the_data_are_left_out():
    write(dict.fromkeys(["README.md", "LICENSE", "NOTICE"], "7") | {"a.txt": "1", "authors.txt": "2"})
    write({"sums": f"{'0f' * 16}  a.txt\n"})
    names = sorted(map(str, Path("in").iterdir()))
    assert texts(*names) == ["1", "2"]
    args = parse_args(argv=["--data-path", *names])
    assert list(map(read_corpus, with_indexed_data(args, NullTokenizer(9)).data_path)) == [[[1]], [[2]]]


def test_a_pattern_leaves_out_the_notes_beside_its_folders():
    write({"notes.txt": "no", "metadata.json": '{"rows": 1}', "train/a.txt": "x"})
    assert texts("in/*") == ["x"]


def test_a_name_that_a_corpus_may_have_too_is_judged_by_the_contents():
    long = "y" * 2**20
    write({"citations.json": lines("x"), "notices.txt": long, "urls.txt": long, "files.json": '["a.jsonl"]'})
    write({"authors.txt": "no", "manifest.json": '{"rows": 2}'})
    assert [path.name for path in find_files(["in"])] == ["citations.json", "notices.txt"]


@pytest.mark.parametrize(
    "files",
    [
        {"a.jsonl": lines("x", "y"), "a.csv": "text\nx\ny\n"},
        {"a.jsonl": lines("x", "y"), "a.jsonl.xz": lzma.compress(lines("x", "y").encode())},
        {"a.jsonl": lines("x"), "b.jsonl.bz2": bz2.compress(lines("y").encode())},
        {"a.jsonl": lines("x", "y"), "lengths.csv": "n\n1\n", "widths.csv": "n\n1\n"},
        {"a.jsonl": lines("x"), "b.txt": "y"},
        {"a.json": lines("x"), "index.json": lines("y")},
    ],
)
def test_a_folder_of_several_kinds_gives_each_record_once(files):
    write(files)
    assert texts("in") == ["x", "y"]


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"a.jsonl": lines("x", "y"), "a.jsonl.gz": gzip.compress(lines("x", "y").encode())}, "the same records"),
        ({"all.txt": "x\ny", "json/part-0.jsonl": lines("x")}, "the same records"),
        ({"a.jsonl": lines("x"), "a (1).jsonl": lines("x")}, "the same records"),
        ({"a.jsonl": lines("x"), "backup/a.jsonl": lines("x")}, "the same records"),
        ({"all.jsonl": lines("x", "y"), "train.jsonl": lines("x"), "test.jsonl": lines("y")}, "the same records"),
        ({"a.jsonl": lines("x"), "b.csv": "text\ny\n"}, "has records in b.csv"),
        ({"a.csv": "text\nx\n", "whence.txt": "no"}, "has records in a.csv"),
        ({"a.jsonl": lines("x"), "cleaning_notes.txt": "no"}, "may be data or a note"),
        ({"a.jsonl": lines("x" * 999), "whence.txt": "no"}, "may be data or a note"),
        ({"a.xlsx": bytes(999), "whence.txt": "no"}, "far more in a.xlsx"),
        ({"a.jsonl": lines("x"), "b.jsonl.part": lines("y")}, "cannot be read"),
        ({"README.txt": "no", "a.xlsx": ""}, "holds no corpus"),
    ],
)
def test_a_folder_that_would_be_misread_is_refused_with_its_files(files, problem):
    write(files)
    with pytest.raises(DataError, match=problem) as caught:
        texts("in")
    assert set(str(caught.value).partition("Its files are: ")[2].split(", ")) == set(files)


def test_a_file_counts_once_however_it_is_reached():
    write({"a.jsonl": lines("x"), "sub/deep/b.jsonl": lines("y")})
    for link, target in {"in/latest.jsonl": "a.jsonl", "in/sub/up": "..", "in/sub/other": "deep"}.items():
        os.symlink(target, link)
    assert texts("in") == texts("in/a.jsonl", "in", "./in/a.jsonl", "in/a.jsonl") == ["x", "y"]
    os.unlink("in/sub/up")
    assert texts("in/**/*.jsonl") == ["x", "y"]


def test_fsdp2_finds_the_same_files_and_keeps_a_name_that_is_listed_twice():
    write({"a.csv": "Prompt,Response\nx,y\n", "README.txt": "no"})

    def files(*names):
        keys = ["--model.model_name_or_path", "m", "--training.output_dir", "o", "--data.dataset", *names]
        return [path.name for path in find_source(read_settings(keys)).files]

    assert files("in") == files("in", "in/a.csv") == ["a.csv"]
    assert files("in/a.csv", "in/a.csv") == ["a.csv"] * 2


@pytest.mark.parametrize("packing", PACKERS)
def test_compressed_files_are_read_and_their_truncation_is_named(packing):
    many = [f"text {number}" for number in range(2000)]
    write({f"a.jsonl.{packing}": (content := PACKERS[packing](lines(*many).encode()))})
    assert texts("in") == many
    write({f"a.jsonl.{packing}": content[: len(content) // 2]})
    with pytest.raises(DataError, match=rf"a\.jsonl\.{packing} is truncated or damaged"):
        texts("in")


def test_a_tsv_is_read_twice_from_a_stream_that_cannot_go_back():
    write({"a.tsv.zst": PACKERS["zst"](b'id\ttext\n1\t"x" y\n'), "b.zip": zipped("x", "a.txt", "b.txt")})
    assert texts("in/a.tsv.zst") == ['"x" y']
    with pytest.raises(DataError, match=r"holds 2 files.*unpack it"):
        texts("in/b.zip")


@pytest.mark.parametrize(
    "rows",
    [
        ['"red plum', "green", 'blue elm"', "tree"],
        ['"red" plum'],
        ['"never closed', "green"],
        ['"A whole quotation"', "green"],
        ['"Yes, sir"', "red, green"],
        ['"Yes, sir"', 'a 5" disk'],
        ['"', '"'],
    ],
)
def test_a_quote_in_a_plain_tsv_is_text(rows):
    write({"a.tsv": "id\ttext\n" + "".join(f"{number}\t{row}\n" for number, row in enumerate(rows))})
    assert texts("in/a.tsv") == rows


@settings(max_examples=150)
@given(
    st.lists(st.text('a ,"\t\n', min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=4),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
)
def test_a_tsv_that_a_csv_writer_has_quoted_reads_back(rows, quoting):
    writer = csv.writer(stream := io.StringIO(), delimiter="\t", quoting=quoting)
    writer.writerows([("id", "text", "n"), *((number, row, 1) for number, row in enumerate(rows))])
    write({"a.tsv": stream.getvalue()})
    assert texts("in/a.tsv") == rows


def test_other_plainly_quoted_tsv_files_and_one_that_is_not_plain():
    write({"excel.tsv": 'id\ttext\n1\t"x, y"\n2\tz\n', "all.tsv": 'id\ttext\n1\t"x y"\n2\t"z"\n'})
    assert (texts("in/excel.tsv"), texts("in/all.tsv")) == (["x, y", "z"], ["x y", "z"])
    write({"a.tsv": 'text\n"x\ny"\nz\n', "b.tsv": 'id\ttext\n1\t"x" y\n2\tz\tz\n'})
    with pytest.raises(DataError, match="line 2: a quote opens here"):
        texts("in/a.tsv")
    with pytest.raises(DataError, match="line 3: the record has 3 fields"):
        texts("in/b.tsv")


def test_names_match_in_any_case_and_an_exact_one_wins():
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    write(
        {"a.csv": "ID,Text\n1,x\n", "b.jsonl": '{"TEXT": "x"}\n{"Text": "no", "text": "y"}', "c.csv": "Text,TEXT\nx,y"}
    )
    parquet.write_table(pyarrow.table({"Text": ["x"]}), "in/d.parquet")
    assert texts("in/a.csv", "in/b.jsonl", "in/d.parquet") == ["x", "x", "y", "x"]
    assert texts("in/c.csv", key="TEXT") == ["y"]
    with pytest.raises(DataError, match=r"c\.csv: 'Text' and 'TEXT' could both be 'text'"):
        texts("in/c.csv")


def test_tables_as_excel_and_cat_leave_them():
    write({"a.csv": "sep=|\nid|text\n1|x, y\n", "b.csv": "id,text\n1,x\n\ufeffid,text\n2,y\n", "c.txt": "x\n\ufeffy"})
    assert texts("in/a.csv", "in/b.csv", "in/c.txt") == ["x, y", "x", "y", "x", "y"]


@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("a.csv", "正文\n词语\n".encode("gbk"), "正文"),
        ("a.jsonl", '{"正文": "x"}'.encode("gbk"), "正文"),
        ("a.jsonl", '{"text": "表"}'.encode("shift_jis"), "text"),  # its second byte is a backslash
        ("a.txt", "café".encode("cp1252"), "text"),
        ("a.jsonl", lines("x").encode("utf-16-be"), "text"),
        ("a.txt", "x\n".encode("utf-16") + b"y", "text"),
    ],
)
def test_a_wrong_encoding_is_named_as_such(name, content, key):
    write({name: content})
    with pytest.raises(DataError, match=r"(not valid UTF-8|UTF-16).*; .*UTF-8"):
        texts("in", key=key)


class Wrapping(NullTokenizer):
    def __init__(self, before, after):
        super().__init__(9)
        self.before, self.after = before, after

    def tokenize(self, text):
        return self.before + super().tokenize(text) + self.after


@pytest.mark.parametrize(("before", "after"), [([], []), ([8], []), ([], [9]), ([8], [9])])
def test_a_document_has_one_end_token_and_an_empty_one_has_none(before, after):
    write({"a.jsonl": lines("", "1 2", " ", "3 9", ["4", "", "5"])})
    (corpus,) = preprocess(PreprocessConfig(["in"], "out", append_eod=True), Wrapping(before, after))
    assert read_corpus(corpus.prefix) == [before + ids for ids in ([1, 2, 9], [3, 9], [4], [5, 9])]
    assert (corpus.documents, corpus.empty_documents) == (5, 2)


def test_only_a_resumed_run_keeps_the_tokens_of_an_earlier_reader(capsys):
    write({"a.txt": "1 2"})

    def is_tokenized(is_resumed):
        indexed_prefixes([PreprocessConfig(["in"], "out")], NullTokenizer(9), is_resumed=is_resumed)
        return "tokenizing" in capsys.readouterr().out

    assert is_tokenized(False) and not is_tokenized(False)
    stamp = Path(".out_text_document.source.json")
    stamp.write_text(stamp.read_text().replace('"reader": 2, ', ""))
    assert not is_tokenized(True) and is_tokenized(False)


def test_a_key_never_leads_out_of_the_output_s_folder():
    write({"a.jsonl": lines("1", key="/../../x")})
    os.makedirs("top/out/c_")
    main(["--input", "in", "--output-prefix", "top/out/c", "--json-keys", "/../../x", *NULL])
    assert os.listdir("top") == ["out"] and read_corpus("top/out/c_%2F..%2F..%2Fx_document") == [[1]]


def test_a_raw_file_that_shrinks_while_it_is_read_is_named():
    write({"a.txt": "1 2 3\n" * 10_000})
    records = read_records(Path("in/a.txt"), ["text"], lambda position: None)
    next(records)
    os.truncate("in/a.txt", 30_000)
    with pytest.raises(DataError, match=r"a\.txt shrank from 60000 to 30000 bytes"):
        list(records)
