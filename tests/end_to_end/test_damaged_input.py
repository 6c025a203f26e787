"""Our readers, fed damaged files, give the right result or an error that names the file: no traceback, no hang."""

import csv
import gzip
import io
import json
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import ShardedObject, ShardedTensor, directory
from megatron_npu.errors import CheckpointError, ConfigError, DataError
from megatron_npu.training.data.examples import Encoder
from megatron_npu.training.data.preprocessing import records
from megatron_npu.training.flags.config_file import read_settings
from tests.core.datasets.corpora import build, random_documents, read_corpus, windows, write_corpus

TEXTS = ['He said "no"', "naïve 词语", "a\\b\tc", "last, of all"]


def damage_to(content, pieces=()):
    """Up to three bytes changed, runs lost or repeated, or `pieces` put in; or the end cut off."""

    def apply(edits):
        data = content
        for kind, start, length, piece in edits:
            before, run, after = data[:start], data[start : start + length], data[start + length :]
            data = {
                "change": before + piece[:1] + data[start + 1 :],
                "overwrite": before + piece + data[start + len(piece) :],
                "lose": before + after,
                "repeat": before + run + run + after,
                "insert": before + piece + run + after,
                "cut": before,
            }[kind]
        return data

    kinds = st.sampled_from(["change", "overwrite", "change", "lose", "repeat", "insert", "cut"])
    piece = st.binary(min_size=1, max_size=4) | st.sampled_from([b"\0", b"\xff" * 8, *pieces])
    edit = st.tuples(kinds, st.sampled_from(range(len(content))), st.integers(1, 30), piece)
    return st.lists(edit, min_size=1, max_size=3).map(apply)


def texts_of(path, content):
    """None if the file is refused."""
    path.write_bytes(content)
    try:
        return [record.texts for record in records.read_records(path, ["text"], lambda position: None)]
    except DataError as error:
        assert path.name in str(error)
        return None


JSON_PIECES = [b'"', b"{", b"}", b"[", b"]", b",", b"\\", b"\n", b"\\ud800", b"[" * 5000, b"9" * 5000, b"\xff\xfe"]
LINES = "".join(json.dumps({"id": [1.5, None], "text": text}, ensure_ascii=False) + "\n" for text in TEXTS).encode()
ARRAY = json.dumps([{"text": text} for text in TEXTS], indent=1).encode()


def plain_texts(content):
    """What the standard library makes of the whole file at once, or None."""
    try:
        rest, values = content.decode("utf-8-sig", "surrogateescape").replace("\r", "\n").strip(), []
        while rest:
            value, end = json.JSONDecoder().raw_decode(rest)
            values += value if isinstance(value, list) else [value]
            rest = rest[end:].lstrip()
        texts = [value if isinstance(value, str) else value["text"] for value in values]
        "".join(texts).encode()
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    return [[[text]] for text in texts] if len(set(map(type, values))) < 2 else None


@settings(max_examples=400)
@given(damage_to(LINES, JSON_PIECES) | damage_to(ARRAY, JSON_PIECES), st.integers(1, 99))
@example(b'{"text": ' + b"[" * 50_000, 99)
@example(b'{"id": ' + b"9" * 5000 + b"}", 99)
def test_json_records(tmp_path, monkeypatch, content, buffer):
    monkeypatch.setattr(records, "_READ_CHARACTERS", buffer)
    found, expected = texts_of(tmp_path / "a.json", content), plain_texts(content)
    if expected is not None:
        assert found == expected
    elif found is not None:  # we allow a comma before the bracket, a key in another case, and a list of texts
        assert plain_texts(content.lower().replace(b",\n]", b"]")) is not None or b'"text": [' in content


@settings(max_examples=100)
@given(damage_to(gzip.compress(LINES, mtime=0)))
def test_compressed_records(tmp_path, content):
    whole = [[[text]] for text in TEXTS] if len(content) > 1 else []  # without its signature it is an empty file
    assert texts_of(tmp_path / "a.jsonl.gz", content) in (None, whole)


def table(delimiter):
    csv.writer(stream := io.StringIO(), delimiter=delimiter).writerows([("id", "text"), *enumerate(TEXTS)])
    return stream.getvalue().encode()


@settings(max_examples=200)
@given(st.sampled_from(",\t").flatmap(lambda mark: damage_to(table(mark), [b'"', b"\t", b",", b"\n", b"\r", b"sep="])))
def test_tables(tmp_path, content):
    found = texts_of(tmp_path / "a.tsv", content)
    written = content.decode(errors="replace").replace('"', "").replace("\r\n", "\n").replace("\r", "\n")
    assert all(text.replace('"', "") in written for ((text,),) in found or ())


class Words:
    """As much of a tokenizer as an Encoder needs."""

    eos_token_id = 0

    def __call__(self, text, **options):
        return {"input_ids": list(map(ord, text)), "offset_mapping": [(at, at + 1) for at in range(len(text))]}

    def apply_chat_template(self, messages, tools, **options):
        return "".join(message["content"] for message in messages)


KEYS = st.sampled_from(
    ["text", "Text", "messages", "prompt", "output", "input", "history", "system", "role", "content"]
)
VALUES = st.recursive(
    st.sampled_from([None, True, 1, "", "x", "user", "assistant"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=200)
@given(st.dictionaries(KEYS, VALUES, max_size=4) | VALUES)
def test_records_of_any_shape(record):
    try:
        examples = Encoder(Words(), "template", {}).examples("a.json, line 1", record)
    except DataError as error:
        assert str(error).startswith("a.json, line 1: ")
    else:
        assert examples and all(each.ids.shape == each.is_target.shape for each in examples)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    prefix = write_corpus(tmp_path_factory.mktemp("pair") / "a", random_documents(1, 6))
    return prefix, Path(f"{prefix}.idx").read_bytes(), windows(build([prefix], [4, 0, 0])[0])


@settings(max_examples=300)
@given(st.data())
def test_index_files(pair, data):
    prefix, index, samples = pair
    types = st.integers(0, 9).map(lambda code: index[:17] + bytes([code]) + index[18:])
    Path(f"{prefix}.idx").write_bytes(data.draw(types | damage_to(index, [struct.pack("<q", 2**62), b"\1", b"\7"])))
    try:
        assert windows(build([prefix], [4, 0, 0])[0]) == samples
        assert read_corpus(prefix) == random_documents(1, 6)
    except DataError as error:
        assert prefix in str(error)


WEIGHT = torch.arange(24.0).view(4, 6)


def state(weight):
    rows = [ShardedTensor.from_rank_offsets("decoder.layers.w", weight[2 * n :][:2], (0, n, 2)) for n in range(2)]
    return {"rows": rows, "note": ShardedObject("note", "kept", (1,), (0,))}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Ours, and the same without its checksums, as Megatron writes one."""
    ours, upstream = (tmp_path_factory.mktemp("checkpoints") / name for name in ("ours", "upstream"))
    dist_checkpointing.save(state(WEIGHT) | {"iteration": 3, "random": np.arange(3)}, ours)
    shutil.copytree(ours, upstream)
    marker = json.loads((ours / "metadata.json").read_text())
    (upstream / "metadata.json").write_text(json.dumps({key: marker[key] for key in marker if "backend" in key}))
    return [{path: path.read_bytes() for path in folder.iterdir()} for folder in (ours, upstream)]


PICKLE_PIECES = [
    pickle.LONG_BINPUT + b"\xff\xff\xff\x7f",
    pickle.BINBYTES8 + struct.pack("<q", 2**40),
    b"J\xff\xff\xff\x7f",
]


@settings(max_examples=400)
@given(st.booleans(), st.sampled_from([".metadata", ".metadata", "metadata.json", "common.pt"]), st.data())
def test_checkpoint_metadata(checkpoints, is_upstream, name, data):
    files = checkpoints[is_upstream]
    (path,) = (path for path in files if path.name == name)
    path.write_bytes(data.draw(damage_to(files[path], [*PICKLE_PIECES, b"[" * 5000])))
    try:
        loaded = dist_checkpointing.load(state(torch.zeros(4, 6)), path.parent)
        assert torch.equal(torch.cat(loaded["rows"]), WEIGHT)
        assert (loaded["note"], loaded["iteration"], loaded["random"].tolist()) == ("kept", 3, [0, 1, 2])
    except CheckpointError as error:
        assert str(path.parent) in str(error)
    finally:
        path.write_bytes(files[path])


def test_an_index_without_a_checksum_cannot_ask_for_absurd_sizes(checkpoints):
    ((path, index),) = (pair for pair in checkpoints[1].items() if pair[0].name == ".metadata")
    stacked = pickle.loads(index)
    stacked.state_dict_metadata["decoder.layers.w"].size = torch.Size([2**20, 6])
    numbered = index[:-1] + pickle.LONG_BINPUT + struct.pack("<I", 2**20) + pickle.STOP
    try:
        for content, cause in (
            (pickle.dumps(stacked), r"chunks that end at \[4, 6\]"),
            (numbered, "numbers an object"),
        ):
            path.write_bytes(content)
            with pytest.raises(CheckpointError, match=cause):
                dist_checkpointing.load(state(torch.zeros(4, 6)), path.parent)
    finally:
        path.write_bytes(index)


def test_a_marker_that_is_nested_without_end_is_no_checkpoint(tmp_path):
    (tmp_path / "metadata.json").write_text("[" * 100_000)
    assert not directory.is_ours(tmp_path)


YAML = b"""model: &model
  model_name_or_path: "folder"
data:
  dataset: {file_name: [a.jsonl, 'b.jsonl'], columns: {text: body}}
training:  # the run
  output_dir: out
  lr: 2e-5
  <<: {max_steps: 10}
  disable_shuffling: true
"""
YAML_PIECES = [
    *(b"*model ", b"&a ", b"*a ", b"? ", b"- ", b": ", b"\t", b"\n", b"---\n", b"<<: ", b"[" * 5000, b"9" * 5000),
    *(b"!!bool ", b"!!int ", b"!!timestamp ", b"!!binary ", b"!!set ", b"!!map ", b"!!null ", b"!!merge "),
    *(b"\\UFFFFFFFF", b"\\0", b"\\ud800", b"%YAML 9.9\n", b"$", b"~", b"=", b"|", b"1e999"),
]


@settings(max_examples=400)
@given(damage_to(YAML, YAML_PIECES))
def test_yaml(tmp_path, content):
    (path := tmp_path / "run.yaml").write_bytes(content)
    try:
        found = read_settings([str(path)]).training
    except ConfigError as error:
        assert all("; " in problem for problem in error.problems)
        return
    if b"\n  output_dir: out\n  lr: 2e-5\n  <<: {max_steps: 10}\n" in content:
        assert (found.output_dir, found.lr, found.max_steps) == ("out", 2e-5, 10)
    assert (type(found.output_dir), type(found.lr), type(found.max_steps)) == (str, float, int)
