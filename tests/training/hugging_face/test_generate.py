import collections
import shutil

import pytest
import torch

from megatron_npu.tools.convert import find_checkpoint
from megatron_npu.tools.generate import GenerateFlags, choose_token, load_stored
from megatron_npu.training.hugging_face.stored import StoredModel
from tests.training.commands import DENSE, TP, pretrain_on
from tests.training.data import vocabularies
from tests.training.hugging_face.models import command, convert, random_model, refusal

IDS = ("--tokenizer-type", "NullTokenizer", "--vocab-size", 60)


@pytest.mark.parametrize("case", ["llama3", "qwen3_moe"])
def test_greedy_text_equals_that_of_transformers(case, tmp_path):
    vocabularies.hugging_face(tmp_path, size=60)
    model = random_model(case)
    model.generation_config.eos_token_id = 60
    model.save_pretrained(folder := tmp_path / "hf")
    tokens = model.generate(torch.tensor([[5, 9, 3]]), max_new_tokens=12, do_sample=False)[0].tolist()
    expected = " ".join(f"w{token}" for token in tokens if token != 60) + "\n"
    flags = ("--prompt", "w5 w9 w3", "--max-new-tokens", 12, "--greedy")
    assert len(tokens) > 5 and command("generate", "--load", folder, *flags) == expected
    ours = convert(folder, tmp_path / "ours", "megatron")
    shutil.rmtree(folder)
    assert command("generate", "--load", ours, *flags) == expected
    assert command("generate", "--load", ours, *flags, *IDS, "--prompt", "5 9 3") == expected.replace("w", "")


def test_a_model_of_no_family_generates_from_any_layout(tmp_path):
    pretrain_on(2, f"{DENSE} {TP} --train-iters 1 --init-method-std 0.3 --padded-vocab-size 64 --save {tmp_path}")
    tokens = list(map(int, command("generate", "--load", tmp_path, "--prompt", "7 8", "--greedy").split()))
    model = load_stored(StoredModel(find_checkpoint(tmp_path)))
    logits = model(torch.tensor([tokens[:-1]]), torch.arange(len(tokens) - 1)[None], None)
    assert len(tokens) == 17 and logits[0, 1:, :61].argmax(-1).tolist() == tokens[2:]


def test_the_seed_decides_the_draws(saved):
    flags = ("generate", "--load", saved("qwen2"), *IDS, "--prompt", "1 2", "--max-new-tokens", 8, "--temperature", 2)
    assert command(*flags, "--seed", 1) == command(*flags, "--seed", 1) != command(*flags, "--seed", 2)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, 0, 1, [1, 4, 2, 3]),
        (0.5, 9, 1, [1, 16, 4, 9]),
        (1, 3, 1, [0, 4, 2, 3]),
        (1, 0, 0.6, [0, 4, 0, 3]),
        (0, 0, 1, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_filtered_distribution(temperature, top_k, top_p, weights):
    flags, generator = GenerateFlags("", "", 1, temperature, top_k, top_p), torch.Generator().manual_seed(0)
    logits = torch.tensor([1.0, 4, 2, 3]).log()
    counts = collections.Counter(choose_token(logits, flags, generator) for _ in range(6000))
    assert [counts[token] / 6000 for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.03)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--prompt", "1"), "--tokenizer-type"),
        ((*IDS, "--prompt", ""), "no tokens"),
        ((*IDS, "--prompt", "61"), "token 61"),
        ((*IDS, "--prompt", "1", "--top-p", 0), "--top-p"),
        ((*IDS, "--prompt", "1", "--ema"), "--ema"),
    ],
)
def test_mistakes_are_named(flags, named, saved):
    assert named in refusal("generate", "--load", saved("qwen2"), *flags)
