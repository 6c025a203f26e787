"""A raw file as --data-path is tokenized once, at start-up."""

import json
import os
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

from megatron_npu.tools import preprocess
from megatron_npu.training.data.preprocessing.corpus import PreprocessConfig
from megatron_npu.training.data.preprocessing.start_up import indexed_prefixes
from megatron_npu.training.tokenizer import TokenizerConfig, build_tokenizer
from megatron_npu.training.tokenizer.tokenizer import NullTokenizer
from tests.core.datasets.corpora import read_corpus
from tests.launcher import run_on_ranks
from tests.training.commands import BASE, figures, pretrain_on, refusal_on
from tests.training.data.vocabularies import hugging_face


def write_raw(path, first=0):
    path.parent.mkdir(exist_ok=True)
    texts = (" ".join(str((first + row * column) % 60) for column in range(40)) for row in range(20))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_a_blend_of_raw_data_trains_as_its_pairs_do_and_is_tokenized_once(tmp_path):
    file, folder = write_raw(tmp_path / "a.jsonl"), write_raw(tmp_path / "b" / "part.jsonl", 7).parent
    for source in (file, folder):
        flags = f"--input {source} --output-prefix {source}_pair --tokenizer-type NullTokenizer --vocab-size 60"
        preprocess.main([*flags.split(), "--append-eod"])
    base = f"{BASE} --train-iters 2 --split 1 --append-eod --handler-name GeneralPretrainHandler --data-path"
    expected = figures(pretrain_on(2, f"{base} 1 {file}_pair_text_document 2 {folder}_pair_text_document"))

    def tokenizings(extra=""):
        return pretrain_on(2, f"{base} 1 {file} 2 {folder} --train-iters 0 {extra}").count("tokenizing ")

    first = pretrain_on(2, f"{base} 1 {file} 2 {folder}")
    assert figures(first) == expected and first.count("tokenizing ") == 2
    assert tokenizings() == 0
    write_raw(folder / "more.jsonl")
    assert tokenizings() == 1
    assert tokenizings("--vocab-size 70") == 2


def test_what_training_leaves_beside_a_file_is_no_part_of_its_folder(tmp_path):
    flags = f"{BASE} --train-iters 1 --split 1 --data-path"
    expected = figures(pretrain_on(1, f"{flags} {write_raw(tmp_path / 'in' / 'a.jsonl')}"))
    (tmp_path / "in" / "README.txt").write_text("9 9 9")
    for source in ("in", "in/*", "in/*"):  # the second time, the pattern matches its own tokens too
        assert figures(pretrain_on(1, f"{flags} {tmp_path / source}")) == expected


def test_a_bad_record_stops_every_rank_and_leaves_nothing(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "1"}\n{"text": 2}\n')
    assert "a.jsonl, line 2" in refusal_on(2, f"{BASE} --split 1 --data-path {path}")
    assert "--handler-name is 'Alpaca'" in refusal_on(2, f"{BASE} --split 1 --data-path {path} --handler-name Alpaca")
    assert os.listdir(tmp_path) == ["a.jsonl"]


def test_a_changed_tokenizer_file_or_output_is_noticed(tmp_path, capsys):
    (tmp_path / "a.txt").write_text("w1 w2\n")
    config, fields = PreprocessConfig([str(tmp_path / "a.txt")], str(tmp_path / "out")), hugging_face(tmp_path, 10)
    tokenizer = build_tokenizer(TokenizerConfig(**fields))

    def is_tokenized():
        assert read_corpus(indexed_prefixes([config], tokenizer)[0]) == [[1, 2]]
        return "tokenizing" in capsys.readouterr().out

    assert is_tokenized() and not is_tokenized()
    (tmp_path / "out_text_document.bin").write_bytes(bytes(4))
    assert is_tokenized()
    (path,) = tmp_path.rglob("tokenizer.json")
    path.write_text(path.read_text() + "\n")
    assert is_tokenized() and not is_tokenized()


class SlowTokenizer(NullTokenizer):
    def tokenize(self, text):
        time.sleep(self.seconds)
        return super().tokenize(text)


def tokenize_on_own_node(root, on_each_node, seconds=0):
    """Each rank stands for a node, with a folder of its own."""
    folder, tokenizer = root / str(dist.get_rank()), SlowTokenizer(9)
    folder.mkdir(exist_ok=True)
    (folder / "a.txt").write_text("1 2")
    tokenizer.seconds, local_rank, os.environ["LOCAL_RANK"] = seconds, os.environ["LOCAL_RANK"], "0"
    try:
        config = PreprocessConfig([str(folder / "a.txt")], str(folder / "out"))
        return read_corpus(indexed_prefixes([config], tokenizer, on_each_node)[0])
    finally:
        os.environ["LOCAL_RANK"] = local_rank


def test_nodes_that_share_no_folder_each_get_their_tokens(tmp_path):
    for on_each_node in (False, True):
        assert run_on_ranks(2, tokenize_on_own_node, tmp_path, on_each_node) == [[[1, 2]]] * 2


def tokenize_for_longer_than_the_time_out(root):
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=3))
    try:
        return tokenize_on_own_node(root, True, seconds=5 * (dist.get_rank() == 0))
    finally:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=240))


@pytest.mark.slow
def test_waiting_ranks_do_not_time_out(tmp_path):
    assert run_on_ranks(2, tokenize_for_longer_than_the_time_out, tmp_path) == [[[1, 2]]] * 2
