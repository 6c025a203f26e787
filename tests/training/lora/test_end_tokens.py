"""LoRA on a base that was never trained on the token which ends an answer."""

import pytest
import torch

from tests.training.commands import pretrain_on
from tests.training.data.chats import letter_tokenizer, write_lines
from tests.training.hugging_face.models import SIZES
from tests.training.lora.runs import LORA, PP

transformers = pytest.importorskip("transformers")
WARNING = "warning: <|im_end|> ends an answer, and the model seems not to have been trained on it"


def start_up(folder, ranks, flags, is_tied=False):
    tokenizer, sizes = letter_tokenizer(None), SIZES | {"vocab_size": 127, "tie_word_embeddings": is_tied}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    rows = model.lm_head.weight.data
    rows[[40, 125, 126]] = rows[tokenizer.convert_tokens_to_ids("<|im_end|>")] + 2e-4 * torch.randn(3, rows.shape[1])
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    data = write_lines(folder / "chats.jsonl", [{"instruction": "Q", "output": "ab"}])
    run = "--stage sft --seq-length 64 --micro-batch-size 1 --train-iters 1 --lr 1e-3 --split 100,0,0"
    return pretrain_on(ranks, f"{run} --load {folder}/base --save {folder}/run --data-path {data} {flags}")


@pytest.mark.parametrize(("layout", "is_tied"), [("--tensor-model-parallel-size 2", False), (PP, True)])
def test_an_untrained_end_token_is_named_once(tmp_path, layout, is_tied):
    log = start_up(tmp_path, 2, f"{LORA} --prompt-type qwen {layout}", is_tied)
    assert log.count(WARNING) == 1 and "nearly that of 3 other tokens" in log


@pytest.mark.parametrize("flags", [f"{LORA} --prompt-type deepseek2", "--prompt-type qwen"], ids=["trained", "no-lora"])
def test_an_end_token_that_can_be_learned_gets_no_warning(tmp_path, flags):
    assert "ends an answer" not in start_up(tmp_path, 1, flags)
