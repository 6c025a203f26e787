"""config.json fills the model flags, and typed flags may agree with it but not contradict it."""

import json

import pytest

from megatron_npu.errors import ConfigError
from megatron_npu.training import hugging_face
from megatron_npu.training.arguments import parse_args
from tests.training.commands import DENSE, MOE
from tests.training.hugging_face.models import EXPERTS, SIZES, flags_for


@pytest.fixture
def folder(tmp_path):
    def with_config(model_type="qwen3_moe", **changes):
        config = {"model_type": model_type, **SIZES, **EXPERTS, "norm_topk_prob": True, **changes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return with_config


def test_flags_that_agree_stay(folder):
    typed = """--num-layers 4 --noop-layers 0,3 --hidden-size 32 --group-query-attention --num-query-groups 2 --swiglu
        --disable-bias-linear --use-rotary-position-embeddings --moe-layer-freq -1 --first-k-dense-replace -1
        --norm-topk-prob --moe-router-pre-softmax --norm-epsilon 1e-6 --max-position-embeddings 32 --ffn-hidden-size 7
        --make-vocab-size-divisible-by 128 --hidden-dropout 0.2"""
    args = flags_for(folder(attention_dropout=0.3), typed)
    assert (args.num_layers, args.max_position_embeddings, args.padded_vocab_size) == (4, 32, 61)
    assert (args.hidden_dropout, args.attention_dropout, args.tokenizer_type) == (0.2, 0.3, None)


def test_all_contradictions_come_in_one_error(folder):
    typed = ["--num-layers 3", "--add-qkv-bias", "--rotary-base 5.0", "--moe-router-pre-softmax", "--num-experts 8"]
    typed += ["--padded-vocab-size 128", "--n-shared-experts 1", "--norm-epsilon 0.1", "--rope-scaling-type llama3"]
    with pytest.raises(ConfigError) as error:
        flags_for(folder(), " ".join(typed))
    assert sorted(problem.partition(" contradicts")[0] for problem in error.value.problems) == sorted(typed)


def test_the_width_of_mixtrals_experts_is_the_ffn_size(folder):
    with pytest.raises(ConfigError, match="--ffn-hidden-size 40 contradicts"):
        flags_for(folder("mixtral", num_local_experts=4), "--ffn-hidden-size 40")


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"use_sliding_window": True, "sliding_window": "8"}, "sliding_window"),
        ({"model_type": "qwen2", "layer_types": ["full_attention", "sliding_attention"]}, "sliding_window"),
        ({"model_type": "mixtral", "num_local_experts": 4, "sliding_window": 0}, "sliding_window"),
        ({"model_type": "llama", "attention_bias": True}, "attention_bias and mlp_bias"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "no low_freq_factor"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"bits": 4}}, "quantized"),
        ({"num_experts_per_tok": 1}, "only expert"),
        ({"vocab_size": None}, "no vocab_size"),
        ({"hidden_size": "32"}, "wrong kind"),
    ],
)
def test_what_we_lack_is_named(config, named, folder):
    with pytest.raises(ConfigError, match=named):
        flags_for(folder(**config))


def test_a_window_that_is_switched_off_is_no_obstacle(folder):
    assert flags_for(folder("qwen2", use_sliding_window=False, sliding_window=8, max_window_layers=0)).add_qkv_bias


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (DENSE, "--normalization"),
        (f"{MOE} --n-shared-experts 1", "--moe-shared-expert-intermediate-size"),
        (f"{MOE} --moe-router-score-function sigmoid", "--moe-router-score-function"),
        (f"{MOE} --rotary-percent 0.5", "--rotary-percent"),
    ],
)
def test_a_model_of_no_family_is_refused_before_it_trains(flags, named):
    hugging_face.check_exportable(parse_args(argv=f"{MOE} --ffn-hidden-size 8".split()))
    with pytest.raises(ConfigError, match=named):
        hugging_face.check_exportable(parse_args(argv=f"{flags} --ffn-hidden-size 8".split()))
