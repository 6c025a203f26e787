"""Writes the config and the tokenizer of a small Qwen3-MoE, and a corpus for it. Nothing is downloaded."""

import argparse
import json
import random
from pathlib import Path

from stdlib_corpus import documents
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig

END = "<|endoftext|>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets corpus.jsonl and model/")
    folder = parser.parse_args().folder

    texts = [text for text in documents() if text]
    random.Random(0).shuffle(texts)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts[:1000]))
    pairs = ByteLevelBPETokenizer()
    pairs.train_from_iterator(texts[:400], vocab_size=2048, special_tokens=[END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pairs, eos_token=END)
    tokenizer.save_pretrained(folder / "model")
    Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        num_hidden_layers=2,
        hidden_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        norm_topk_prob=True,
        output_router_logits=True,  # which turns on the router's load-balancing loss
        router_aux_loss_coef=0.01,
    ).save_pretrained(folder / "model")


if __name__ == "__main__":
    main()
