import json
import pickle
import sys
from argparse import Namespace

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.errors import ConfigError, DataError, UserError
from megatron_npu.training.tokenizer import TokenizerConfig, build_tokenizer
from tests.training.data.vocabularies import TEXTS, hugging_face, sentence_piece, tekken_file, tiktoken_file


def load(**fields):
    """Through a pickle, as workers get it."""
    tokenizer = pickle.loads(pickle.dumps(build_tokenizer(TokenizerConfig(**fields))))
    assert tokenizer.unique_identifiers["class"] == type(tokenizer).__name__
    return tokenizer


def test_null_tokenizer_adds_one_id_to_end_documents():
    tokenizer = build_tokenizer(Namespace(tokenizer_type="NullTokenizer", vocab_size=100, unrelated=1))
    assert (tokenizer.eod, tokenizer.vocab_size) == (100, 101)
    assert tokenizer.tokenize(" 3  14 15\n") == [3, 14, 15]
    assert tokenizer.detokenize([3, 14]) == "3 14"


def test_sentencepiece_types_differ_in_their_special_tokens(tmp_path):
    path = sentence_piece(tmp_path)["tokenizer_model"]
    model = sentencepiece.SentencePieceProcessor(model_file=path)
    ids, size = model.encode(TEXTS[0]), len(model)
    for kind, expected in {
        "GPTSentencePieceTokenizer": (ids, model.eos_id(), size),
        "Llama2Tokenizer": ([model.bos_id(), *ids], model.eos_id(), size),
        "SentencePieceTokenizer": (ids, size + 2, size + 5),
    }.items():
        tokenizer = load(tokenizer_type=kind, tokenizer_model=path)
        assert (tokenizer.tokenize(TEXTS[0]), tokenizer.eod, tokenizer.vocab_size) == expected
        assert tokenizer.detokenize(expected[0]) == TEXTS[0]
    assert tokenizer.tokenize(TEXTS[0] + "<EOD>") == [*ids, tokenizer.eod]
    assert tokenizer.detokenize([*ids, tokenizer.eod]) == TEXTS[0] + " <EOD>"


@pytest.mark.parametrize("pattern", ["v1", "v2"])
@pytest.mark.parametrize(("as_json", "shift", "eod", "size"), [(False, 0, 300, 301), (True, 1000, 2, 1300)])
def test_tiktoken_places_special_tokens_by_the_form_of_the_file(tmp_path, pattern, as_json, shift, eod, size):
    tokenizer = load(**tiktoken_file(tmp_path, as_json=as_json), tiktoken_pattern=pattern)
    assert (tokenizer.eod, tokenizer.vocab_size) == (eod, size)
    assert tokenizer.tokenize("The a") == [shift + rank for rank in (299, ord(" "), ord("a"))]
    text = " ".join([*TEXTS, "<|endoftext|></s>"])
    assert eod not in tokenizer.tokenize(text)
    assert tokenizer.detokenize(tokenizer.tokenize(text)) == text


def test_json_vocabulary_is_cut_to_the_size_given(tmp_path):
    tokenizer = load(**tiktoken_file(tmp_path, as_json=True), vocab_size=302, tiktoken_num_special_tokens=3)
    assert (tokenizer.vocab_size, tokenizer.tokenize("The")) == (302, [3 + ord("T"), 3 + 298])


def test_a_tekken_file_gives_the_ids_of_transformers(tmp_path):
    tokenizer = load(**(fields := tekken_file(tmp_path)))
    assert (tokenizer.eod, tokenizer.vocab_size) == (2, 309)
    assert tokenizer.tokenize("The") == [1, 10 + ord("T"), 10 + 298]  # the last rank is cut off
    assert tokenizer.detokenize([1, 3, 9, *tokenizer.tokenize("</s> é")]) == "[INST]<SPECIAL_9></s> é"
    converter = pytest.importorskip("transformers.integrations.mistral.tokenizer").MistralConverter
    reference = converter(fields["tokenizer_model"]).converted()
    for text in TEXTS:
        assert tokenizer.tokenize(text)[1:] == reference.encode(text, add_special_tokens=False).ids

    old = json.loads((path := tmp_path / "tekken.json").read_text()) | {"special_tokens": None}
    path.write_text(json.dumps(old))
    assert load(**fields).tokenize(TEXTS[0]) == tokenizer.tokenize(TEXTS[0])
    for change in ({"pattern": "("}, {"default_vocab_size": 400}):
        path.write_text(json.dumps(old | {"config": old["config"] | change}))
        with pytest.raises(DataError, match=next(iter(change))):
            load(**fields)


def test_gpt2_files_give_the_ids_of_the_tokenizers_library(tmp_path):
    reference = pytest.importorskip("tokenizers").ByteLevelBPETokenizer()
    reference.train_from_iterator(TEXTS, 330, min_frequency=1, show_progress=False, special_tokens=["<|endoftext|>"])
    vocab_file, merge_file = reference.save_model(str(tmp_path))
    tokenizer = load(tokenizer_type="GPT2BPETokenizer", vocab_file=vocab_file, merge_file=merge_file)
    assert (tokenizer.eod, tokenizer.vocab_size) == (0, reference.get_vocab_size())

    @given(st.lists(st.sampled_from([*" ".join(TEXTS).split(), " ", "  ", "\n", "'s", "\xad\xa0"])).map("".join))
    def check(text):
        assert tokenizer.tokenize(text) == reference.encode(text).ids
        assert tokenizer.detokenize(tokenizer.tokenize(text)) == text

    check()


def test_hugging_face_size_counts_added_tokens(tmp_path):
    folder = hugging_face(tmp_path, 100, ["<a>", "<eos>"])["tokenizer_name_or_path"]
    tokenizer = load(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=folder)
    assert (tokenizer.tokenize("w7 <a>"), tokenizer.eod, tokenizer.vocab_size) == ([7, 100], 101, 102)
    assert tokenizer.detokenize([7, 8]) == "w7 w8"


def test_model_folder_without_tokenizer_files_is_refused(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(DataError, match=r"tokenizer\.json"):
        load(tokenizer_type="PretrainedFromHF", tokenizer_name_or_path=str(tmp_path))


def test_missing_transformers_is_explained(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match="pip install"):
        load(tokenizer_type="PretrainedFromHF", tokenizer_name_or_path=str(tmp_path))


@pytest.mark.parametrize("content", [None, b"", b"[1]", b"\xff not a tokenizer"])
@pytest.mark.parametrize(
    "kind", ["SentencePieceTokenizer", "TikTokenizer", "MagistralTokenizer", "GPT2BPETokenizer", "HuggingFaceTokenizer"]
)
def test_missing_or_wrong_file_is_named(tmp_path, kind, content):
    path = tmp_path / "wrong"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=f"{path}|pip install"):
        load(tokenizer_type=kind, tokenizer_model=str(path), vocab_file=str(path), merge_file=str(path))


@pytest.mark.parametrize(
    ("fields", "flag"),
    [
        ({"tokenizer_type": None}, "--tokenizer-type"),
        ({"tokenizer_type": "Bert"}, "--tokenizer-type"),
        ({"tokenizer_type": "NullTokenizer"}, "--vocab-size"),
        ({"tokenizer_type": "GPT2BPETokenizer"}, "--merge-file"),
        ({"tokenizer_model": None}, "--tokenizer-model"),
        ({"tiktoken_pattern": "v3"}, "--tiktoken-pattern"),
        ({"tiktoken_pattern": "("}, "--tiktoken-pattern"),
        ({"tiktoken_special_tokens": ["<a>"]}, "--tiktoken-special-tokens"),
    ],
)
def test_bad_setting_is_named(tmp_path, fields, flag):
    with pytest.raises(ConfigError, match=flag):
        load(**tiktoken_file(tmp_path) | fields)
