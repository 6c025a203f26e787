"""Tiny Hugging Face folders and corpora, and running `megatron-npu fsdp2` on them on pooled ranks."""

import contextlib
import io
import json
import random
import shlex

import pytest
import torch

from megatron_npu.errors import UserError
from tests.launcher import run_on_ranks
from tests.training.hugging_face.models import SIZES, VOCABULARY

SPECIALS = ["<end>", "<s>", "<user>", "<assistant>", "<system>"]
WORDS = [f"w{number}" for number in range(VOCABULARY - len(SPECIALS))]
TEMPLATE = (
    "<s>{% for m in messages %} <{{ m.role }}> {{ m.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}"
)
FAMILIES = {
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "router_aux_loss_coef": 0.1},
    "mixtral": {"num_local_experts": 4},
    "llama": {"tie_word_embeddings": True},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 4},
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "n_shared_experts": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
}
# With a tiny epsilon, AdamW turns the rounding of a gradient near zero into a whole step; see test_rounding.py.
ADAM_EPSILON = 1e-5
BASE = f"""--data.cutoff_len 24 --parallel.param_dtype fp32 --training.lr 1e-2 --training.max_steps 4
    --training.warmup_ratio 0 --training.per_device_train_batch_size 2 --training.adam_epsilon {ADAM_EPSILON}"""


def word_tokenizer():
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    vocabulary = {word: number for number, word in enumerate(SPECIALS + WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)


def write_model(folder, family, **settings):
    word_tokenizer().save_pretrained(folder)
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SIZES | {"initializer_range": 0.2} | FAMILIES[family] | settings
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def write_records(path, count=21, seed=0):
    """Each has a text, and a prompt with its response, of uneven lengths."""
    draw = random.Random(seed)
    records = [
        {key: " ".join(draw.choices(WORDS, k=draw.randint(1, most))) for key, most in limits.items()}
        for limits in [{"text": 40, "prompt": 5, "response": 6}] * count
    ]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return records


def _train(flags):
    from megatron_npu.training.engines.fsdp2.training import train
    from megatron_npu.training.flags.config_file import read_settings

    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            train(read_settings(shlex.split(flags)))
        except UserError as error:
            return error
    return output.getvalue()


def fsdp2_on(world_size, model, data, out, flags="", **options):
    """What all ranks printed. An error must be the same on all of them."""
    paths = f"--model.model_name_or_path {model} --data.dataset {data} --training.output_dir {out}"
    outputs = run_on_ranks(world_size, _train, f"{BASE} {paths} {flags}", **options)
    if any(isinstance(output, UserError) for output in outputs):
        assert len(set(map(str, outputs))) == 1, outputs
        raise outputs[0]
    return "".join(outputs)
