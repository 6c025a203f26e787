"""Sliding windows from a config to the model and back, and the flags of MindSpeed-LLM's families with further norms."""

import argparse
import json

import pytest
import torch

from megatron_npu.errors import ConfigError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training.checkpointing.stored_flags import check_architecture, plain_args
from megatron_npu.training.flags.model import architecture_of
from megatron_npu.training.hugging_face.config import ModelConfig, config_for
from tests.core.models.test_architecture import checked, resume
from tests.models import assert_close
from tests.training.commands import DENSE, MOE
from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.families.test_families import RECORDS, ROWS, STEP
from tests.training.hugging_face.models import SIZES, convert, flags_for
from tests.training.tasks.comparison import CP, PP, mean_loss, step_on
from tests.training.tasks.records import Rows

SPEC = "--spec mindspeed_llm.tasks.models.spec.{}_spec layer_spec"


def windows(architecture):
    return [layer.mixer.sliding_window for layer in architecture.layers]


@torch.no_grad()
def test_position_8_sees_token_5_and_not_token_4(tmp_path):
    theirs = Case("", "mistral", {"num_hidden_layers": 1, "sliding_window": 4}).random_model()
    theirs.save_pretrained(tmp_path)
    tokens = torch.arange(12).repeat(3, 1)
    tokens[1, 5] = tokens[2, 4] = 20
    logits = load_folder(args := flags_for(tmp_path))(tokens, None, None)
    assert_close(logits, theirs(tokens).logits, "logits")
    assert (logits[1, 8] - logits[0, 8]).abs().max() > 0.01
    assert_close(logits[2, 8], logits[0, 8], "logits")
    assert config_for(args).config["sliding_window"] == 4


def test_alternating_windows_follow_the_models_layers_on_any_stage(tmp_path):
    config = {"num_hidden_layers": 4, "head_dim": 8, "sliding_window": 4}
    theirs = Case("", "ministral", config | {"layer_types": ["sliding_attention", "full_attention"] * 2}).random_model()
    theirs.save_pretrained(tmp_path / "model")
    # The second stage starts at slot 3, which holds the model's layer 2.
    flags = f"--load {tmp_path}/model {STEP} --global-batch-size 4 {PP} {CP} --noop-layers 0,5"
    step = step_on(4, flags, Rows(ROWS["packed"]))
    assert_close(torch.tensor(step.losses["lm loss"]), mean_loss(theirs, RECORDS).detach(), "the loss")
    back = convert(convert(tmp_path / "model", tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    assert windows(ModelConfig.of_folder(back).architecture) == [4, None, 4, None]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "mistral"}, [4096, 4096]),
        ({"model_type": "mistral", "sliding_window": None}, [None, None]),
        ({"model_type": "llama", "sliding_window": 4}, [None, None]),
        ({"model_type": "qwen2", "sliding_window": 4, "max_window_layers": 0}, [None, None]),
        ({"model_type": "qwen2", "sliding_window": 4, "use_sliding_window": True, "max_window_layers": 1}, [None, 4]),
        ({"model_type": "gemma2", "hidden_act": "gelu", "sliding_window_size": 4096}, [4096, None]),
    ],
)
def test_configs_without_layer_types(config, expected):
    assert windows(ModelConfig(SIZES | config, "it").architecture) == expected


def test_minimaxs_published_keys():
    keys = {"model_type": "minimax_m2", "num_local_experts": 16, "head_dim": 128, "rotary_dim": 64, "use_mtp": True}
    keys |= {"sliding_window": None, "qk_norm_type": "per_layer", "shared_intermediate_size": 0, "num_mtp_modules": 3}
    assert ModelConfig(SIZES | keys, "it").options["rotary_percent"] == 0.5
    with pytest.raises(ConfigError, match="qk_norm_type"):
        ModelConfig(SIZES | keys | {"qk_norm_type": "per_head"}, "it")


def test_each_spelling_of_a_window_gives_one_model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "gemma2", "sliding_window": 4}))
    for typed in ("--interleave-sliding-window 4", "--window-size 3,0 --window-attn-skip-freq 2"):
        assert windows(architecture_of(flags_for(tmp_path, typed))) == [4, None]
        assert resume(checked(f"{DENSE} --sliding-window 4 --window-attn-skip-freq [1,0]"), f"{DENSE} {typed}") == []
    with pytest.raises(ConfigError, match="--interleave-sliding-window 5 contradicts"):
        flags_for(tmp_path, "--interleave-sliding-window 5")


@pytest.mark.parametrize(
    "flag",
    [
        *("--sliding-window 4", "--interleave-sliding-window 4", "--use-glm-rope", "--add-rmsnorm-offset"),
        *("--output-logit-softcapping 30", "--attn-logit-softcapping 50", "--query-pre-attn-scalar 3"),
        "--input-embeds-norm",
    ],
)
def test_a_checkpoint_from_before_an_option_opens_only_without_it(flag):
    plain, changed = vars(plain_args(checked(DENSE))), checked(f"{DENSE} {flag}")
    older = argparse.Namespace(**{name: x for name, x in plain.items() if x == getattr(changed, name)})
    assert check_architecture(older, checked(DENSE), "it", True, True) == []
    with pytest.raises(ConfigError, match="but was"):
        check_architecture(older, changed, "it", True, True)


def test_mindspeeds_checkpoints_name_some_switches_otherwise():
    theirs = argparse.Namespace(add_rmsnorm_offset=True, use_glm_rope=True, output_logit_softcapping=0.0)
    assert check_architecture(theirs, checked(f"{DENSE} --add-rmsnorm-offset --use-glm-rope"), "it", False) == []
    with pytest.raises(ConfigError, match="--rotary-interleaved is not given"):
        check_architecture(theirs, checked(DENSE), "it", False)
    with pytest.raises(ConfigError, match="Megatron's order of rows"):
        check_architecture(gated := checked(f"{DENSE} --attention-output-gate"), gated, "it", False)


def test_post_norm_acts_only_with_its_spec():
    assert checked(f"{DENSE} --post-norm {SPEC.format('gemma2')}").norm_after_sublayers
    assert not checked(f"{DENSE} {SPEC.format('gemma2')}").norm_after_sublayers
    alone = checked(f"{DENSE} --post-norm")
    assert not alone.norm_after_sublayers and any("--post-norm does nothing" in line for line in alone.notices)


def test_minimaxs_spec_norms_all_heads_and_adds_no_bias_to_a_softmax():
    flags = f"{MOE} {SPEC.format('minimax')} --moe-router-enable-expert-bias"
    assert checked(flags).qk_norm_over_all_heads and not checked(flags).moe_router_enable_expert_bias
    assert checked(f"{flags} --moe-router-score-function sigmoid").moe_router_enable_expert_bias
