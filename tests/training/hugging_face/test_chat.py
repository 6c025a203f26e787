"""`generate --chat`, against a conversation that transformers holds."""

import io
import json
import shutil

import pytest
import torch

from tests.training.engines.fsdp2.commands import word_tokenizer, write_model
from tests.training.hugging_face.models import command, refusal, reopened


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("chat"), "qwen3_moe", eos_token_id=0)


@pytest.fixture
def typing(monkeypatch):
    return lambda data: monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="\n"))


def replies_of_transformers(folder, system, turns, most, end=0):
    model, tokenizer, replies = reopened(folder), word_tokenizer(), []
    messages = [{"role": "system", "content": system}]
    for turn in turns:
        messages.append({"role": "user", "content": turn})
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        new = model.generate(torch.tensor([prompt]), max_new_tokens=most, eos_token_id=[0, end])[0, len(prompt) :]
        replies.append(tokenizer.decode([token for token in new.tolist() if token != end], skip_special_tokens=True))
        messages.append({"role": "assistant", "content": replies[-1]})
    return replies


def test_each_reply_follows_from_the_whole_conversation(folder, typing, capsys, tmp_path):
    folder, turns = shutil.copytree(folder, tmp_path / "hf"), ["w1 w2", "w3", "w4 w5"]
    end = word_tokenizer().vocab[replies_of_transformers(folder, "w9", turns, 8)[-1].split()[-1]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    expected = replies_of_transformers(folder, "w9", turns, 8, end)
    flags = ("generate", "--load", folder, "--chat", "--greedy", "--system", "w9", "--max-new-tokens", 8)
    typing(b"\xef\xbb\xbfw1 w2\r\n\r\nw3\r\nw4 w5")
    assert command(*flags).splitlines() == expected
    assert capsys.readouterr().err.count("cut off by --max-new-tokens 8") < 3, "one at least meets the end token"
    typing(b"w3\nw4 w5\n")
    assert command(*flags, "--prompt", "w1 w2").splitlines() == expected


def test_a_full_context_is_named(folder, typing, capsys):
    typing(b"w1 " * 59)
    assert len(command("generate", "--load", folder, "--chat", "--greedy").split()) == 1
    assert "cut off by the model's context of 64" in capsys.readouterr().err
    typing(b"w1 " * 60)
    assert "context of 64 is full" in refusal("generate", "--load", folder, "--chat")


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--chat --tokenizer-type NullTokenizer --vocab-size 60", "needs a chat template"),
        ("--chat", "not utf-8 text"),
        ("--prompt w1 --system w2", "add --chat"),
        ("", "--prompt is required"),
    ],
)
def test_mistakes_are_named(flags, named, folder, typing):
    typing("w1".encode("utf-16"))
    assert named in refusal("generate", "--load", folder, *flags.split())
