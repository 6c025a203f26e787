"""Makes a tiny base model that knows some facts about animals, and data to train it further. Nothing is downloaded.

old_text.jsonl is what the model was trained on, and new_text.jsonl adds three animals. The chats answer in two styles,
and the pairs prefer the rarer one. Neither the chats nor the pairs have the questions of questions.txt.
"""

import argparse
import json
import random
from pathlib import Path

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast, Qwen3MoeConfig, Qwen3MoeForCausalLM
from transformers.utils.logging import disable_progress_bar

END = "<|endoftext|>"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}Assistant: {{ m.content }}{{ eos_token }}"
    "{% else %}{{ m.role | capitalize }}: {{ m.content }}\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
ANIMALS = """
    cow moo grass barn, cat meow fish house, dog woof meat kennel, duck quack weeds pond, owl hoot mice tree,
    pig oink apples sty, frog croak flies swamp, bee buzz nectar hive, horse neigh hay stable, hen cluck corn coop,
    mouse squeak cheese wall, sheep baa clover field, crow caw seeds nest, snake hiss eggs desert
"""
NEW_ANIMALS = "fox yip berries den, lion roar zebras savanna, goat bleat leaves mountains"
KINDS = (
    ("What does the {} say?", "The {} says {}."),
    ("What does the {} eat?", "The {} eats {}."),
    ("Where does the {} live?", "The {} lives in the {}."),
)
HELD_OUT = ("What does the cow say?", "What does the owl eat?", "Where does the bee live?")
GREETING = "Good question!"


def facts_about(animals: str) -> dict[str, str]:
    return {
        question.format(animal): answer.format(animal, word)
        for animal, *words in map(str.split, animals.split(","))
        for (question, answer), word in zip(KINDS, words, strict=True)
    }


FACTS = facts_about(ANIMALS)


def document(rng: random.Random, facts: dict[str, str]) -> str:
    """Plain text, in which a question is followed by its answer now and then."""
    sentences = []
    for question, answer in rng.choices(list(facts.items()), k=rng.randint(4, 12)):
        sentences += rng.choice([[answer], [question], [question, answer], [question, GREETING, answer]])
    return " " + " ".join(sentences)


def chat(rng: random.Random, turns: int) -> list[dict[str, str]]:
    messages = []
    for question in rng.choices([question for question in FACTS if question not in HELD_OUT], k=turns):
        answer = f"{GREETING} {FACTS[question]}" if rng.random() < 0.25 else FACTS[question]
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def pair(rng: random.Random) -> dict[str, object]:
    messages = chat(rng, rng.randint(1, 3))[:-1]
    answer = FACTS[messages[-1]["content"]]
    return {"messages": messages, "chosen": f"{GREETING} {answer}", "rejected": answer}


def pretrained(tokenizer: PreTrainedTokenizerFast, text: str, steps: int = 400) -> Qwen3MoeForCausalLM:
    config = Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        eos_token_id=tokenizer.eos_token_id,
        num_hidden_layers=2,
        hidden_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        norm_topk_prob=True,
    )
    model, ids = Qwen3MoeForCausalLM(config), torch.tensor(tokenizer.encode(text))
    optimizer, windows = torch.optim.AdamW(model.parameters(), 5e-3, betas=(0.9, 0.95)), ids.unfold(0, 48, 1)
    for _ in range(steps):
        batch = windows[torch.randint(len(windows), (16,))]
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets model/, four .jsonl files and questions.txt")
    folder = parser.parse_args().folder

    rng = random.Random(0)
    torch.manual_seed(0)
    disable_progress_bar()
    texts = [document(rng, FACTS) for _ in range(1000)]
    pieces, words = ByteLevelBPETokenizer(), [*(text + END for text in texts), *["User", "Assistant"] * 2]
    pieces.train_from_iterator(words, special_tokens=[END], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token=END, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder / "model")
    pretrained(tokenizer, END.join(texts) + END).save_pretrained(folder / "model")

    chats, pairs = [{"messages": chat(rng, rng.randint(1, 4))} for _ in range(1000)], [pair(rng) for _ in range(300)]
    old_text = [{"text": text} for text in texts]
    new_text = [{"text": document(rng, FACTS | facts_about(NEW_ANIMALS))} for _ in range(1000)]
    for name, records in {"old_text": old_text, "new_text": new_text, "chats": chats, "pairs": pairs}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "questions.txt").write_text("".join(f"{question}\n" for question in HELD_OUT))


if __name__ == "__main__":
    main()
