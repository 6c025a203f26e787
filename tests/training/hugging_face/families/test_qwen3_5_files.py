"""Qwen3-Next and Qwen3.5 as they are published: with an MTP layer, and beside a vision tower."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from megatron_npu.errors import ConfigError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training.hugging_face.config import ModelConfig
from megatron_npu.training.hugging_face.loading import FolderWeights
from tests.training.commands import pretrain_on
from tests.training.hugging_face.families.qwen3_next_case import QWEN3_5_MOE, QWEN3_NEXT
from tests.training.hugging_face.models import TOKENS, convert, flags_for, reopened, tensors_in
from tests.training.lora.runs import RUN, assert_near

AROUND_MTP = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden", "final_layernorm": "norm"}


def mtp_tensors(tensors):
    """A layer like the last, with other values."""
    layer = {
        name.replace("model.layers.1.", "mtp.layers.0."): x / 2 for name, x in tensors.items() if ".layers.1." in name
    }
    return (
        layer
        | {f"mtp.{name}.weight": torch.randn(32) for name in AROUND_MTP.values()}
        | {"mtp.fc.weight": torch.randn(32, 64)}
    )


def test_qwen3_5_is_read_out_of_a_multimodal_folder(tmp_path):
    (model := QWEN3_5_MOE.random_model()).save_pretrained(text := tmp_path / "text")
    listed, folder = tensors_in(text), shutil.copytree(text, tmp_path / "published")
    mtp, vision = mtp_tensors(listed), {"model.visual.pos_embed.weight": torch.ones(2, 2)}
    stacked = {name.replace("model.", "model.language_model."): x for name, x in model.state_dict().items()}
    save_file(stacked | mtp | vision, folder / "model.safetensors")
    inner = json.loads((text / "config.json").read_text()) | {"mtp_num_hidden_layers": 1, "attn_output_gate": True}
    inner["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 0]}
    outer = {"model_type": "qwen3_5_moe", "text_config": inner, "vision_config": {}, "tie_word_embeddings": False}
    (folder / "config.json").write_text(json.dumps(outer))

    with pytest.warns(UserWarning, match=r"model\.visual\.\* in .* are not read"):
        assert_near(load_folder(flags_for(folder))(TOKENS, None, None), model(TOKENS).logits, "logits")
        weights = FolderWeights(folder, flags_for(folder))
    for ours, theirs in AROUND_MTP.items():
        assert torch.equal(weights.read(f"mtp.layers.0.{ours}.weight", torch.float32), mtp[f"mtp.{theirs}.weight"])
    back = convert(convert(folder, tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    torch.testing.assert_close(tensors_in(back), listed | mtp, rtol=0, atol=0)
    assert_near(reopened(back)(TOKENS).logits, model(TOKENS).logits, "logits")


@pytest.mark.slow
def test_qwen3_next_trains_its_mtp_layer_and_exports_only_one(tmp_path):
    QWEN3_NEXT.random_model().save_pretrained(folder := tmp_path / "model")
    tensors = tensors_in(folder) | mtp_tensors(tensors_in(folder))
    save_file(tensors, folder / "model.safetensors")
    pretrain_on(1, f"{RUN} --load {folder} --train-iters 1 --mtp-num-layers 2 --lr 1e-3 --save {tmp_path}/run")
    trained = tensors_in(convert(tmp_path / "run", tmp_path / "back", "hf"))
    assert trained.keys() == tensors.keys()
    assert 0 < (trained["mtp.fc.weight"] - tensors["mtp.fc.weight"]).abs().max() < 0.01


def test_a_config_may_give_an_interval_instead_of_layer_types():
    config = {"model_type": "qwen3_next", "num_hidden_layers": 6, "hidden_size": 2048, "intermediate_size": 5120}
    config |= {"num_attention_heads": 16, "num_key_value_heads": 2, "vocab_size": 151936, "num_experts": 512}
    config |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "rope_scaling": None}
    config |= {"full_attention_interval": 3, "use_sliding_window": False, "partial_rotary_factor": 0.25}
    assert ModelConfig(config, "it").options["linear_attention_freq"] == [1, 1, 0, 1, 1, 0]
    with pytest.raises(ConfigError, match="layer_types that are not 6"):
        ModelConfig(config | {"layer_types": ["sliding_attention"] * 6}, "it")
