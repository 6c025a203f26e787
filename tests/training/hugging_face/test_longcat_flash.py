"""LongCat-Flash as it is published, and from MindSpeed-LLM's flags to an export."""

import json

import pytest
import torch
from safetensors.torch import save_file

from megatron_npu.errors import ConfigError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training.hugging_face.config import ModelConfig
from tests.tools.plan.launches import command, plan, recorded_launch
from tests.training.commands import EP, LONGCAT, figures, pretrain_on
from tests.training.hugging_face.families.longcat_flash_case import CASES
from tests.training.hugging_face.models import TOKENS, convert, flags_for, reopened, tensors_in
from tests.training.lora.runs import assert_near

PUBLISHED = {"architectures": ["LongcatFlashForCausalLM"], "attention_bias": False, "vocab_size": 131072}
PUBLISHED |= {"hidden_size": 6144, "ffn_hidden_size": 12288, "expert_ffn_hidden_size": 2048, "num_layers": 28}
PUBLISHED |= {"num_attention_heads": 64, "kv_lora_rank": 512, "q_lora_rank": 1536, "n_routed_experts": 512}
PUBLISHED |= {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "attention_method": "MLA", "moe_topk": 12}
PUBLISHED |= {"zero_expert_num": 256, "zero_expert_type": "identity", "routed_scaling_factor": 6.0}


def test_a_config_without_a_model_type_is_read_and_later_models_are_refused():
    model = ModelConfig(PUBLISHED, "config.json")
    assert len(model.architecture.layers) == 28 and model.options["num_zero_experts"] == 256
    for key, value in {"ngram_vocab_size_ratio": 78, "mla_scale_q_lora": False, "router_bias": True}.items():
        with pytest.raises(ConfigError, match=key):
            ModelConfig(PUBLISHED | {key: value}, "config.json")


@torch.no_grad()
def test_the_published_mtp_layer_is_skipped(tmp_path):
    (model := CASES[0].random_model()).save_pretrained(tmp_path)
    names = ("embed_tokens", "layers.0.enorm.m", "layers.0.eh_proj", "layers.0.transformer_layer.mlp.up_proj")
    extra = {f"model.mtp.{name}.weight": torch.ones(3, 3) for name in names}
    save_file(tensors_in(tmp_path) | extra, tmp_path / "model.safetensors")
    with pytest.warns(UserWarning, match=r"model\.mtp\.\* .* are not read"):
        assert_near(load_folder(flags_for(tmp_path))(TOKENS, None, None), model(TOKENS).logits, "logits")


@pytest.mark.slow
def test_a_model_from_flags_is_exported_with_its_mtp_layer(tmp_path):
    log = pretrain_on(2, f"{LONGCAT} {EP} --mtp-num-layers 1 --train-iters 2 --save {tmp_path}/run")
    assert "zero experts (%)" in log and "mtp_1 loss" in log and "top-3 of 4 experts and 2 zero experts" in log
    folder = convert(tmp_path / "run", tmp_path / "hf", "hf")
    assert json.loads((folder / "config.json").read_text())["model_type"] == "longcat_flash"
    assert "model.mtp.layers.0.shortcut_layer.mlps.1.up_proj.weight" in tensors_in(folder)
    with torch.no_grad():
        assert_near(load_folder(flags_for(folder))(TOKENS, None, None), reopened(folder)(TOKENS).logits, "logits")
    back = convert(convert(folder, tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    torch.testing.assert_close(tensors_in(back), tensors_in(folder), rtol=0, atol=0)


@pytest.mark.slow
def test_a_run_resumes_on_another_layout_and_recompute_draws_the_same_dropout(tmp_path):
    flags = f"{LONGCAT} --train-iters 3"
    unbroken = figures(pretrain_on(1, flags))
    stored = f"{flags} --save {tmp_path} --load {tmp_path}"
    log = pretrain_on(2, f"{stored} {EP} --exit-interval 2") + pretrain_on(
        2, f"{stored} --pipeline-model-parallel-size 2"
    )
    assert figures(log) == pytest.approx(unbroken, rel=1e-4)
    noisy = f"{flags} {EP} --hidden-dropout 0.2 --moe-input-jitter-eps 0.1"
    recompute = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    assert figures(pretrain_on(2, f"{noisy} {recompute}")) == pytest.approx(figures(pretrain_on(2, noisy)), rel=1e-5)


@pytest.mark.slow
def test_plan_counts_the_published_parameters(capsys):
    report = plan(capsys, recorded_launch(3, "more-launches.jsonl")[0])
    assert report["parameters"] == pytest.approx(560e9, rel=0.005)
    assert report["active_parameters"] == pytest.approx(27e9, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("index", [3, 4], ids=["560B", "MXFP8 with context parallelism"])
def test_the_recorded_launches_pass(capsys, index):
    flags, _ = recorded_launch(index, "more-launches.jsonl")
    assert plan(capsys, flags)["peak_bytes_per_rank"]
    status, output, errors = command(capsys, f"verify {flags}")
    assert status == 0, output + errors
