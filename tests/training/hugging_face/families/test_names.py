"""What a tiny model of transformers lacks: MTP layers, other spellings, published configs and refusals."""

import dataclasses
import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from megatron_npu.errors import ConfigError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training.arguments import parse_args
from megatron_npu.training.flags.layer_spec import custom_layer_spec
from megatron_npu.training.hugging_face import config as configs
from megatron_npu.training.hugging_face.config import ModelConfig, config_for
from megatron_npu.training.hugging_face.families import QWEN3
from megatron_npu.training.hugging_face.tensors import links_of
from tests.training.commands import logged_steps, pretrain_on
from tests.training.hugging_face.families.bailing_moe_case import LING
from tests.training.hugging_face.families.test_families import CASES
from tests.training.hugging_face.models import SIZES, TOKENS, convert, flags_for, reopened, tensors_in
from tests.training.lora.runs import RUN, assert_near

SPECS = "mindspeed_llm.tasks.models.spec"


@pytest.mark.parametrize(
    ("name", "last_norm", "copies"),
    [
        ("glm4_moe", "shared_head.norm", {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}),
        ("hy_v3", "final_layernorm", {}),
        ("bailing_moe", "final_layernorm", {}),
    ],
)
def test_an_mtp_layer_is_trained_and_exported_under_its_published_names(name, last_norm, copies, tmp_path):
    CASES[name].random_model().save_pretrained(folder := tmp_path / "model")
    tensors = tensors_in(folder)
    mtp = {key.removeprefix("model.layers.1."): -x for key, x in tensors.items() if key.startswith("model.layers.1.")}
    mtp |= {f"{norm}.weight": torch.rand(32) for norm in ("enorm", "hnorm", last_norm)}
    mtp |= {f"{copy}.weight": tensors[f"{original}.weight"].clone() for copy, original in copies.items()}
    tensors |= {f"model.layers.2.{key}": x for key, x in (mtp | {"eh_proj.weight": torch.randn(32, 64)}).items()}
    save_file(tensors, folder / "model.safetensors")
    flags = "--train-iters 1 --global-batch-size 1 --lr 0 --moe-router-bias-update-rate 0"
    assert "mtp_1 loss" in logged_steps(pretrain_on(1, f"{RUN} {flags} --load {folder} --save {tmp_path}/run"))[1]
    back = convert(tmp_path / "run", tmp_path / "back", "hf")
    torch.testing.assert_close(tensors_in(back), tensors, rtol=0, atol=0)
    assert json.loads((back / "config.json").read_text())["num_nextn_predict_layers"] == 1


def test_hunyuan_loads_under_the_names_that_it_has_in_memory(tmp_path):
    (model := CASES["hy_v3"].random_model()).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.e_score_correction_bias" in tensors_in(tmp_path)
    assert_near(load_folder(flags_for(tmp_path))(TOKENS, None, None), model(TOKENS).logits, "logits")


def test_ling_from_scratch_is_exported_as_glm_unless_its_name_is_given():
    model = ModelConfig(SIZES | LING | {"model_type": "bailing_moe"}, "Ling")
    for name, expected in ((None, "glm4_moe"), ("bailing_mini", "bailing_moe"), ("mixtral", "glm4_moe")):
        args = parse_args(argv=[])
        vars(args).update(model.options, model_type_hf=name)
        assert config_for(args).family.model_type == expected


def test_the_text_model_inside_a_larger_one_is_read_and_exported(saved, tmp_path, monkeypatch):
    inside = {"wrappers": ("larger",), "other_spellings": ({"renames": {"model": "model.text"}},)}
    monkeypatch.setattr(configs, "FAMILIES", [dataclasses.replace(QWEN3, dropped=("model.eye.",), **inside)])
    folder = shutil.copytree(saved("qwen3"), tmp_path / "model")
    config = {"model_type": "larger", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {key.replace("model.", "model.text."): x for key, x in tensors_in(folder).items()}
    save_file(tensors | {"model.eye.weight": torch.ones(2)}, folder / "model.safetensors")
    with pytest.warns(UserWarning, match=r"model\.eye\.\* in .* are not read"):
        back = convert(convert(folder, tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    assert torch.equal(reopened(back)(TOKENS).logits, reopened(saved("qwen3"))(TOKENS).logits)


@pytest.mark.parametrize(
    ("model_type", "changes", "billions"),
    [
        ("qwen2_moe", {}, 14.3),  # Qwen1.5-MoE-A2.7B
        ("glm4_moe", {"head_dim": 128, "attention_bias": True}, 106.85),  # GLM-4.5-Air, without MTP
        ("hy_v3", {}, 295),
    ],
)
def test_the_configs_of_published_models_give_their_size(model_type, changes, billions):
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type, **changes)
    model = ModelConfig.parse(config.to_json_string().encode(), model_type)
    links = links_of(model.architecture, model.family, model.architecture.slots)
    assert sum(torch.Size(link.shape).numel() for link in links.values()) == pytest.approx(billions * 1e9, rel=0.005)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "phimoe"}, "Phi-MoE is not supported.*fsdp2` trains"),
        ({"model_type": "mamba2"}, "Mamba is not supported.*fsdp2` trains"),
        ({"model_type": "deepseek_v4"}, "DeepSeek-V4 is not supported.*fsdp2` trains"),
        ({"model_type": "plm"}, "PLM is not supported"),
        ({"model_type": "step3p5"}, "Step is not supported"),
        (LING | {"model_type": "bailing_moe", "architectures": ["BailingMoeForCausalLM"]}, "BailingMoeForCausalLM"),
        (LING | {"model_type": "bailing_moe", "partial_rotary_factor": None}, "no partial_rotary_factor"),
        (LING | {"model_type": "bailing_moe", "use_qk_norm": 1}, "invalid use_qk_norm"),
        (LING | {"model_type": "hy_v3", "partial_rotary_factor": 1, "mlp_layer_types": ["sparse"]}, "mlp_layer_types"),
    ],
)
def test_a_config_that_we_cannot_follow_is_refused_by_name(config, named):
    with pytest.raises(ConfigError, match=named):
        ModelConfig(SIZES | config, "config.json")


def test_the_specs_of_mindspeed_are_standard_layers_or_refused_by_name():
    def spec_of(name):
        return custom_layer_spec(parse_args(argv=["--spec", f"{SPECS}.{name}_spec", "layer_spec"]))

    assert spec_of("bailing") is None and spec_of("qwen2_moe") is None
    for name, model in {"phi35_moe": "Phi-MoE", "plm": "PLM", "mamba": "Mamba", "deepseek4": "DeepSeek-V4"}.items():
        with pytest.raises(ConfigError, match=f"{model} is not supported"):
            spec_of(name)
