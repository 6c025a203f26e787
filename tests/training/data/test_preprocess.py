import gzip
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.datasets.indexed_dataset import IndexedDataset
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.tools.preprocess import main
from megatron_npu.training.data.preprocessing import records
from megatron_npu.training.tokenizer import TokenizerConfig, build_tokenizer
from tests.core.datasets.corpora import build, random_documents, read_corpus
from tests.training.data.vocabularies import TEXTS, as_flags, hugging_face, sentence_piece, tiktoken_file

NULL = {"tokenizer_type": "NullTokenizer", "vocab_size": 1000}
OBJECTS = [{"text": "1 2 3"}, {"id": 7, "text": "4"}, {"text": "5 6"}]
LINES = "".join(json.dumps(record) + "\n" for record in OBJECTS)
IDS = [[1, 2, 3], [4], [5, 6]]


def run(source, folder, *flags, tokenizer=NULL):
    main(["--input", str(source), "--output-prefix", str(folder / "out" / "c"), *as_flags(tokenizer), *flags])
    return str(folder / "out" / "c_text_document")


def write_texts(folder, texts):
    (folder / "in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return folder / "in.jsonl"


def outputs(folder):
    return {path.name: path.read_bytes() for path in (folder / "out").iterdir()}


@pytest.mark.parametrize("make_tokenizer", [sentence_piece, tiktoken_file, hugging_face])
def test_each_document_ends_with_one_counted_eod(tmp_path, make_tokenizer):
    fields = make_tokenizer(tmp_path)
    tokenizer = build_tokenizer(TokenizerConfig(**fields))
    prefix = run(write_texts(tmp_path, TEXTS), tmp_path, "--append-eod", tokenizer=fields)
    assert read_corpus(prefix) == [[*tokenizer.tokenize(text), tokenizer.eod] for text in TEXTS]
    dataset = IndexedDataset(prefix)
    assert dataset.document_indices.tolist() == [0, 1, 2, 3]
    assert 2 * dataset.sequence_lengths.sum() == Path(f"{prefix}.bin").stat().st_size


def test_added_tokens_past_65535_read_back_unchanged(tmp_path):
    fields = hugging_face(tmp_path, 65000, [f"<a{number}>" for number in range(600)])
    prefix = run(write_texts(tmp_path, ["w1 w64999 <a536> <a598>"]), tmp_path, "--append-eod", tokenizer=fields)
    assert read_corpus(prefix) == [[1, 64999, 65536, 65598, 65599]]
    with pytest.raises(DataError, match="token id 65599, outside the model's vocabulary of 65024"):
        build([prefix], [1, 0, 0], sequence_length=4, vocab_size=65024)[0][0]


def test_vocabulary_of_150000_reads_back_unchanged(tmp_path):
    prefix = run(write_texts(tmp_path, ["The"]), tmp_path, "--append-eod", tokenizer=tiktoken_file(tmp_path, 150_000))
    assert read_corpus(prefix) == [[149_999, 150_000]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.jsonl", LINES.replace("\n", "\r\n \r\n").strip().encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.JSONL.gz", gzip.compress(LINES.encode())),
        ("a.json", LINES.encode()),
        ("a.json", json.dumps(OBJECTS).encode()),
        ("a.json.gz", gzip.compress(json.dumps(OBJECTS, indent=2).encode("utf-8-sig"))),
        ("a.json", b'["1 2 3", "4", "5 6"]'),
        ("part-0001", LINES.encode()),
        ("a.txt", LINES.encode()),
        ("a.txt", "1 2 3\r\n\r\n4\r\n5 6".encode("utf-8-sig")),
        ("a.csv", 'id,text\r\n7,"1 2\r\n3"\r\n\r\n8,4\r\n9,5 6'.encode("utf-8-sig")),
        ("a.csv", b"text;id\n1 2 3;1,5\n4;\n5 6;\n;\n"),
        ("a.csv", b'id, text\n1, "1 2 3"\n2, 4\n3, 5 6'),
        ("a.tsv.gz", gzip.compress(b"text\n1 2 3\n4\n5 6\n")),
        ("a.txt.gz", gzip.compress(b"1 2 3\n4\n5 6\n")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_have_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_corpus(run(tmp_path / name, tmp_path, "--handler-name", "GeneralPretrainHandler")) == IDS


def test_parquet_is_read_and_its_faults_are_named(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path = tmp_path / "a.parquet"
    parquet.write_table(pyarrow.table({"text": ["1 2 3", "4", "5 6"], "gap": ["1", "2", None]}), path, row_group_size=2)
    assert read_corpus(run(path, tmp_path)) == IDS
    with pytest.raises(DataError, match=r"a\.parquet, row 3: 'gap' is None"):
        run(path, tmp_path, "--json-keys", "gap")
    with pytest.raises(DataError, match="no column 'body'"):
        run(path, tmp_path, "--json-keys", "body")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="not an intact parquet"):
        run(path, tmp_path)


@pytest.mark.parametrize("writer", ["new_stream", "new_file"])
def test_a_saved_arrow_dataset_is_read_without_its_bookkeeping(tmp_path, writer):
    pyarrow = pytest.importorskip("pyarrow")
    table, path = pyarrow.table({"id": [1, 2, 3], "text": ["1 2 3", "4", "5 6"]}), tmp_path / "in" / "data-0.arrow"
    path.parent.mkdir()
    with getattr(pyarrow.ipc, writer)(path, table.schema) as file:
        file.write_table(table, max_chunksize=2)
    for name in ("state.json", "dataset_info.json", "cache-1.arrow", "sizes.csv"):
        (path.parent / name).write_text("{}")
    assert read_corpus(run(path.parent, tmp_path)) == IDS
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match="not an intact arrow"):
        run(path, tmp_path)


def test_the_flags_of_both_older_programs_are_honoured_or_named(tmp_path, capsys):
    (tmp_path / "b.txt").write_text("4\n5 6")
    (tmp_path / "a.txt").write_text("1 2 3")
    flags = "--partitions 1 --n-subs 1 --keep-sequential-samples --keep-newlines --dataset-impl mmap --log-interval 5"
    assert read_corpus(run(tmp_path / "*.txt", tmp_path, *flags.split())) == IDS
    assert "no effect: --keep-newlines --dataset-impl" in capsys.readouterr().out
    with pytest.raises(ConfigError, match=r"(?s)--split-sentences is not supported.*--dataset-impl lazy is not"):
        run(tmp_path / "a.txt", tmp_path, "--split-sentences", "--dataset-impl", "lazy")

    out = tmp_path / "out"
    run(tmp_path / "a.txt", tmp_path, "--output-prefix", str(out / "d"))
    run(tmp_path / "b.txt", tmp_path, "--json-keys", "title")
    for _ in range(2):  # the second time, its own output lies among the parts
        main(["--input", str(out), "--output-prefix", str(out / "all"), "--merge-group-keys", "text_document"])
        assert read_corpus(out / "all_text_document") == [*IDS, IDS[0]]


def test_folder_is_read_in_order_of_name(tmp_path, caplog):
    for name, text in {
        "b/a.txt": "4",
        "c.json": '["5 6"]',
        "a.txt": "1 2 3",
        ".git/a.txt": "9",
        "README.md": "9",
        "d.jsonl": "",
    }.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(text)
    assert read_corpus(run(tmp_path / "in", tmp_path)) == IDS
    assert "README.md" in caplog.text
    assert "d.jsonl holds no records" in caplog.text


def test_each_key_gets_its_files_and_documents_stay_aligned(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "", "title": "1"}\n{"text": ["2", "3 4"], "title": "5"}')
    prefix = run(tmp_path / "a.jsonl", tmp_path, "--json-keys", "text", "title", "--append-eod")
    assert read_corpus(prefix) == [[2], [3, 4, 1000]]
    assert IndexedDataset(prefix).document_indices.tolist() == [0, 0, 2]
    assert read_corpus(tmp_path / "out" / "c_title_document") == [[1, 1000], [5, 1000]]


@given(st.lists(st.text(), max_size=5), st.sampled_from([None, 1]), st.booleans(), st.booleans(), st.integers(1, 40))
def test_json_reads_alike_wherever_the_buffer_ends(tmp_path, monkeypatch, texts, indent, as_array, escaped, size):
    monkeypatch.setattr(records, "_READ_CHARACTERS", size)
    values = [{"more": [-1.5e-30, None, False, -np.inf], "text": text} for text in texts]
    dumped = [json.dumps(value, indent=indent, ensure_ascii=escaped) for value in ([values] if as_array else values)]
    (tmp_path / "a.json").write_text("\n".join(dumped), encoding="utf-8")
    found = records.read_records(tmp_path / "a.json", ["text"], lambda position: None)
    assert [record.texts for record in found] == [[[text]] for text in texts]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b'{"text": "1"', "not valid JSON"),
        (b'{"text": "1', "not valid JSON"),
        (b'{"body": "1"}', "no key 'text', only ..body"),
        (b'{"text": null}', "not text"),
        (b"17", "as an object"),
        (b'"7"', "as an object"),
        (b'["7", "8"]', "as an object"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b'{"text": "\\ud800"}', "UTF-8"),
        (b'{"text": "one"}', "NullTokenizer reads ids"),
        (b'{"text": "1001"}', "id 1001"),
        (b'{"text": "-1"}', "id -1"),
        (b'{"text": "' + b"1 " * 60 + b'"}', "over 100 characters"),
    ],
)
def test_bad_record_is_named_and_the_earlier_output_survives(tmp_path, monkeypatch, record, message):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 100)
    run(write_texts(tmp_path, ["9 9"]), tmp_path)
    before = outputs(tmp_path)
    (tmp_path / "bad.jsonl").write_bytes(LINES.encode() + b"\n" + record + b"\n" + LINES.encode())
    with pytest.raises(DataError, match=rf"bad\.jsonl, line 5: .*{message}"):
        run(tmp_path / "bad.jsonl", tmp_path)
    assert outputs(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "does not exist"),
        ("a.jsonl", b"\n", "holds no text"),
        ("a.json", json.dumps(OBJECTS).encode()[:-1], "ends inside an array"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-9], "truncated"),
        ("a.xlsx", b"id,text\n1,2\n", "convert it"),
        ("a.csv", b"id,body\n1,2\n", "no column 'text'"),
        ("a.csv", b'id,text\n1,"2\n3"\n4,5,6\n', "line 4: the record has 3 fields"),
        ("a.csv", b'\nid,text\n1,2\n3,"4\n5,6\n', "line 4: not valid CSV"),
        ("a.txt", "1 2".encode("utf-16-le"), "convert it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_file_is_named_and_nothing_is_written(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        run(tmp_path / name, tmp_path)
    assert not list(tmp_path.glob("out/*"))


def test_workers_write_the_same_bytes(tmp_path):
    source = write_texts(tmp_path, [" ".join(map(str, document)) for document in random_documents(0, 7000)])
    run(source, tmp_path, "--append-eod")
    alone = outputs(tmp_path)
    script = Path(__file__).parents[3] / "tools" / "preprocess_data.py"
    flags = as_flags({"input": source, "output_prefix": tmp_path / "pool" / "out" / "c", "workers": 2, **NULL})
    done = subprocess.run([sys.executable, script, *flags, "--append-eod"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert "100%" in done.stderr
    assert outputs(tmp_path / "pool") == alone


def test_ten_times_the_input_takes_the_same_memory(tmp_path):
    peaks = []
    for count in (40, 400):
        (tmp_path / "a.json").write_text(json.dumps([{"text": "1" + " " * 20_000}] * count))
        tracemalloc.start()
        run(tmp_path / "a.json", tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
