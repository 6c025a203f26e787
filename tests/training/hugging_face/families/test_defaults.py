"""Each family with the defaults of its config class, and only its sizes reduced, through the commands."""

import json

import pytest
import torch

from megatron_npu.errors import ConfigError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training.arguments import parse_args
from megatron_npu.training.hugging_face.config import config_for
from tests.training.commands import pretrain_on
from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.models import TOKENS, convert, flags_for, tensors_in
from tests.training.lora.runs import RUN, assert_near

NARROW = {"moe_intermediate_size": 8}
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 8}
SPARSE = LATENT | NARROW | {"n_routed_experts": 16}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
SHARED = NARROW | {"num_experts": 12, "shared_expert_intermediate_size": 16}
# With two layers, DeepSeek-V3.2 and GLM-5 have no experts, and Qwen3-Next and Qwen3.5 have no softmax attention.
REDUCED = {
    "qwen2_moe": SHARED,
    "glm4_moe": NARROW | {"n_routed_experts": 10},
    "hy_v3": NARROW | {"num_experts": 10},
    "gpt_oss": {"num_local_experts": 6},
    "longcat_flash": LATENT | {"n_routed_experts": 8, "zero_expert_num": 6, "expert_ffn_hidden_size": 8},
    "deepseek_v32": SPARSE,
    "glm_moe_dsa": SPARSE,
    "qwen3_next": LINEAR | SHARED,
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | SHARED | {"intermediate_size": ...},
    "minimax_m2": {"num_local_experts": 10},
    "glm4": {},
    "gemma2": {"pad_token_id": 0},
}


def saved_model(folder, model_type, **changes):
    model = Case(model_type, model_type, REDUCED[model_type] | changes).random_model()
    model.save_pretrained(folder)
    return model


@torch.no_grad()
def assert_loads(folder, model, typed=""):
    logits = load_folder(flags_for(folder, typed))(TOKENS, None, None)
    assert_near(logits, model(TOKENS, use_cache=False).logits, "logits")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", REDUCED)
def test_a_run_that_changes_nothing_exports_what_it_loaded(model_type, tmp_path):
    assert_loads(folder := tmp_path / "model", saved_model(folder, model_type))
    flags = f"{RUN} --train-iters 1 --global-batch-size 1 --lr 0 --moe-router-bias-update-rate 0"
    pretrain_on(1, f"{flags} --max-position-embeddings 16 --load {folder} --save {tmp_path}/run")
    back = convert(tmp_path / "run", tmp_path / "back", "hf")
    torch.testing.assert_close(tensors_in(back), tensors_in(folder), rtol=0, atol=0)
    first, last = (json.loads((each / "config.json").read_text()) for each in (folder, back))
    if "num_nextn_predict_layers" in first:  # transformers declares an MTP layer, and saves none
        first["num_nextn_predict_layers"] = 0
    assert last == first


def test_a_token_may_choose_fewer_experts_than_groups(tmp_path):
    model = saved_model(tmp_path, "glm4_moe", n_group=5, topk_group=4, num_experts_per_tok=2)
    assert_loads(tmp_path, model)


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
def test_the_empty_tensors_of_no_shared_experts_are_passed_over(tmp_path):
    assert_loads(tmp_path, saved_model(tmp_path, "glm4_moe", n_shared_experts=0))


def test_dense_layers_may_stand_anywhere_in_an_export_with_sparse_attention(tmp_path):
    saved_model(tmp_path, "deepseek_v32", mlp_layer_types=["sparse", "dense"])
    assert config_for(flags_for(tmp_path)).config["mlp_layer_types"] == ["sparse", "dense"]


def test_a_short_longest_sequence_leaves_the_factor_of_yarn_alone(tmp_path):
    model = saved_model(folder := tmp_path / "model", "gpt_oss")
    assert_loads(folder, model, "--max-position-embeddings 64")
    args = parse_args(
        argv=f"--max-position-embeddings 64 --load {convert(folder, tmp_path / 'ours', 'megatron')}".split()
    )
    assert args.max_position_embeddings == 32 * 4096 and "stays the model's 131072" in args.parse_notices[-1]
    with pytest.raises(ConfigError, match="--max-position-embeddings 8192 contradicts"):
        flags_for(folder, "--max-position-embeddings 8192")
