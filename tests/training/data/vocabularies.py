"""Real tokenizer files, made on the spot. Each function gives the fields of a TokenizerConfig."""

import base64
import itertools
import json

import pytest
import sentencepiece

TEXTS = ["The quick brown fox jumps over the lazy dog.", "Experts route tokens, 8 at a time!", "naïve café 词语"]


def sentence_piece(folder, kind="GPTSentencePieceTokenizer", **options):
    with (folder / "sp.model").open("wb") as model:
        options |= {"vocab_size": 50, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), model_writer=model, **options)
    return {"tokenizer_type": kind, "tokenizer_model": str(folder / "sp.model")}


def tiktoken_file(folder, size=300, as_json=False):
    """All bytes, then filler, and last of all "he" and "The"."""
    filler = map(bytes, itertools.islice(itertools.product(range(1, 256), repeat=3), size - 258))
    tokens = [base64.b64encode(token).decode() for token in (*(bytes([b]) for b in range(256)), *filler, b"he", b"The")]
    if as_json:
        content = json.dumps([{"rank": rank, "token_bytes": token} for rank, token in enumerate(tokens)])
    else:
        content = "".join(f"{token} {rank}\n" for rank, token in enumerate(tokens))
    (folder / "vocabulary").write_text(content)
    return {"tokenizer_type": "TikTokenizer", "tokenizer_model": str(folder / "vocabulary")}


def tekken_file(folder):
    tiktoken_file(folder, as_json=True)
    config = {"pattern": r" ?\p{L}+|\p{N}|[^\p{L}\p{N}]", "default_vocab_size": 309, "default_num_special_tokens": 10}
    specials = [{"rank": rank, "token_str": name} for rank, name in enumerate(["<unk>", "<s>", "</s>", "[INST]"])]
    content = {"config": config, "vocab": json.loads((folder / "vocabulary").read_text()), "special_tokens": specials}
    (folder / "tekken.json").write_text(json.dumps(content))
    return {"tokenizer_type": "MagistralTokenizer", "tokenizer_model": str(folder / "tekken.json")}


def hugging_face(folder, size=100, added=("<eos>",)):
    """The words w0, w1, ..., then the added tokens, of which the last ends a document."""
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(size)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_tokens(list(added))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=added[-1]).save_pretrained(folder / "hf")
    return {"tokenizer_type": "PretrainedFromHF", "tokenizer_name_or_path": str(folder / "hf")}


def as_flags(fields):
    return [word for name, value in fields.items() for word in (f"--{name.replace('_', '-')}", str(value))]
