"""Tiny random transformers models, and our models of their folders."""

import contextlib
import copy
import io

import pytest
import torch
from safetensors.torch import load_file

from megatron_npu.options import flags_of, options_of
from megatron_npu.tools import cli
from megatron_npu.training import hugging_face
from megatron_npu.training.arguments import OPTION_GROUPS, parse_args

VOCABULARY = 61
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 48, "vocab_size": VOCABULARY, "max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "low_freq_factor": 1.5, "high_freq_factor": 3.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 20.0,
    "factor": 4.0,
    "original_max_position_embeddings": 16,
    "beta_fast": 2.0,
}
DEEPSEEK = {"num_key_value_heads": 4, "q_lora_rank": 10, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "v_head_dim": 6}
DEEPSEEK |= {"qk_rope_head_dim": 8, "first_k_dense_replace": 1, "n_routed_experts": 12, "moe_intermediate_size": 4}
DEEPSEEK |= {"n_group": 4, "topk_group": 2, "num_experts_per_tok": 3, "rms_norm_eps": 1e-2}
CASES = {
    "llama3": ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 56}}),
    "llama_biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", {"head_dim": 16, "rms_norm_eps": 1e-3}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe_mixed": (
        "qwen3_moe",
        EXPERTS | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen2_yarn": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.3}}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK | {"rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.7}}),
    "deepseek_v3_direct": (
        "deepseek_v3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "rope_parameters": YARN, "n_shared_experts": 2},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        DEEPSEEK
        | {"q_lora_rank": None, "topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0}
        | {"rope_parameters": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    ),
}
TOKENS = torch.randint(VOCABULARY - 1, (2, 16), generator=torch.Generator().manual_seed(0))


def random_model(case):
    transformers = pytest.importorskip("transformers")
    model_type, settings = CASES[case]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **SIZES | copy.deepcopy(settings))  # it edits RoPE's
    )
    with torch.no_grad():  # fresh norms and biases are all alike, and would hide a mix-up
        for name, param in model.named_parameters():
            param.normal_(float("norm" in name), 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.uniform_(0, 0.3)
    return model.eval()


def reopened(folder):
    transformers = pytest.importorskip("transformers")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def flags_for(folder, typed=""):
    words = [*typed.split(), "--load", str(folder)]
    args = parse_args(argv=words)
    options = (field for group in OPTION_GROUPS for field, _ in options_of(group))
    hugging_face.apply_model_flags(args, {field.name for field in options if set(flags_of(field)) & set(words)})
    return args


def command(*words):
    """What `megatron-npu` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(list(map(str, words)))
    return output.getvalue()


def refusal(*words):
    with contextlib.redirect_stderr(io.StringIO()) as output, pytest.raises(SystemExit) as stop:
        command(*words)
    assert stop.value.code == 2
    return output.getvalue()


def convert(source, target, to, *more):
    command("convert", "--load-dir", source, "--save-dir", target, "--to", to, *more)
    return target
