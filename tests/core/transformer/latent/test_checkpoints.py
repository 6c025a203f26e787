"""A DeepSeek-style run resumes on another layout, loads from rank files, and leaves for Hugging Face."""

import argparse
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file

from megatron_npu.core import dist_checkpointing
from megatron_npu.errors import CheckpointError
from megatron_npu.tools.convert import find_checkpoint
from megatron_npu.tools.generate import load_folder, load_stored
from megatron_npu.training import hugging_face
from megatron_npu.training.arguments import validate_args
from megatron_npu.training.gpt import build_gpt
from megatron_npu.training.hugging_face.stored import StoredModel
from tests.core.transformer.latent.test_flags import LATENT, YARN
from tests.training.commands import MOE, TP, figures, logged_steps, pretrain_on, refusal_on
from tests.training.hugging_face.models import TOKENS, command, convert, flags_for, refusal, tensors_in
from tests.training.hugging_face.test_convert import altered
from tests.training.hugging_face.test_loading import RUN

MODEL = f"""{MOE} {LATENT} --v-head-dim 6 --num-query-groups 4 {YARN} --rope-scaling-mscale-all-dim 0.5
    --norm-epsilon 1e-6 --mtp-num-layers 1 --first-k-dense-replace 1 --n-shared-experts 1
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-bias-update-rate 0.05 --vocab-size 63 --init-method-std 0.2
    --global-batch-size 4 --train-iters 3"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two steps on a pipeline whose last stage ends with a no-op layer."""
    root = tmp_path_factory.mktemp("run")
    layout = "--pipeline-model-parallel-size 2 --num-layers 4 --noop-layers 0,3 --first-k-dense-replace 2"
    pretrain_on(2, f"{MODEL} {layout} --mla-mm-split --save {root} --exit-interval 2")
    return root


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    return convert(run, tmp_path_factory.mktemp("exported"), "hf")


def test_a_run_resumes_on_another_layout(tmp_path):
    whole = pretrain_on(1, MODEL)
    pretrain_on(2, f"{MODEL} --pipeline-model-parallel-size 2 --save {tmp_path} --exit-interval 2")
    resumed = pretrain_on(2, f"{MODEL} {TP} --use-distributed-optimizer --mla-mm-split --load {tmp_path}")
    assert figures(resumed) == pytest.approx(figures(whole, after=2), rel=1e-4)
    assert logged_steps(resumed)[3]["mtp_1 loss"] == pytest.approx(logged_steps(whole)[3]["mtp_1 loss"], rel=1e-4)
    message = refusal_on(1, f"{MODEL} --load {tmp_path} --no-mla-rope-interleave --beta-fast 8")
    assert "--no-mla-rope-interleave" in message and "--beta-fast" in message


def test_the_loss_scale_reaches_mtp_and_the_routers():
    flags = f"{MODEL} --train-iters 1 --mtp-loss-scaling-factor 5 --moe-aux-loss-coeff 5 --loss-scale"
    plain, scaled = (logged_steps(pretrain_on(1, f"{flags} {scale} --fp16"))[1] for scale in (1, 64))
    assert scaled["loss scale"] == 64
    assert scaled["grad norm"] == pytest.approx(plain["grad norm"], rel=1e-2)


def test_mtp_takes_the_published_layout_and_comes_back(run, exported, tmp_path):
    theirs, ours = tensors_in(exported), StoredModel(find_checkpoint(run))
    config = json.loads((exported / "config.json").read_text())
    assert (config["model_type"], config["num_hidden_layers"], config["num_nextn_predict_layers"]) == (
        "deepseek_v3",
        2,
        1,
    )
    for name, key in {
        "eh_proj.weight": "mtp.layers.0.eh_proj.weight",
        "enorm.weight": "mtp.layers.0.enorm.weight",
        "shared_head.norm.weight": "mtp.layers.0.final_layernorm.weight",
        "shared_head.head.weight": "output_layer.weight",
        "embed_tokens.weight": "embedding.word_embeddings.weight",
        "mlp.gate.e_score_correction_bias": "mtp.layers.0.transformer_layer.mlp.router.expert_bias",
    }.items():
        assert torch.equal(theirs[f"model.layers.2.{name}"], ours.read(key))
    back = convert(convert(exported, tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    torch.testing.assert_close(tensors_in(back), theirs, rtol=0, atol=0)

    validate_args(args := flags_for(exported, f"{RUN} --mtp-num-layers 2"), 1)
    model = build_gpt(args)
    with pytest.warns(UserWarning, match="1 MTP layers of 2"):
        hugging_face.load_weights([model], exported, args)
    assert torch.equal(model.mtp.layers[0].eh_proj.weight, theirs["model.layers.2.eh_proj.weight"])


def test_transformers_and_generate_compute_what_was_trained(run, exported):
    transformers = pytest.importorskip("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(exported)
    logits = load_stored(StoredModel(find_checkpoint(run)))(TOKENS, None, None)
    assert (theirs(TOKENS).logits - logits).abs().max() <= 1e-4 * logits.abs().max()
    text = command("generate", "--load", run, "--prompt", "1 2 3", "--greedy", "--max-new-tokens", 4)
    tokens = [int(word) for word in text.split()]
    assert len(tokens) > 3
    assert theirs(torch.tensor([tokens[:-1]])).logits[0, 2:].argmax(-1).tolist() == tokens[3:]


def test_a_checkpoint_does_not_choose_the_code_that_runs(run, tmp_path):
    custom = altered(run, tmp_path / "custom", spec=["some_module", "layer_spec"])
    assert "give it too" in refusal("generate", "--load", custom, "--prompt", "1")
    assert "--spec some_module" in refusal(
        "convert", "--load-dir", custom, "--save-dir", tmp_path / "out", "--to", "hf"
    )


def test_fp8_blocks_are_dequantised(exported, tmp_path):
    name, tensors = "model.layers.0.self_attn.kv_b_proj.weight", tensors_in(exported)
    narrow, scales = (tensors[name] * 50).to(torch.float8_e4m3fn), torch.rand(3, 2)
    config = json.loads((exported / "config.json").read_text())
    folder = shutil.copytree(exported, tmp_path / "fp8")
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 4]}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors | {name: narrow, f"{name}_scale_inv": scales}, folder / "model.safetensors")
    expected = narrow.float() * torch.kron(scales, torch.ones(16, 4))[:40, :6]
    assert torch.equal(
        load_folder(flags_for(folder)).decoder.layers[0].self_attention.linear_kv_up_proj.weight, expected
    )
    back = convert(convert(folder, tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    assert torch.equal(tensors_in(back)[name], expected.bfloat16())
    assert "quantization_config" not in (back / "config.json").read_text()
    save_file(tensors | {name: narrow, f"{name}_scale_inv": scales[:2]}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match="for each block"):
        load_folder(flags_for(folder))


@pytest.mark.parametrize("style", ["megatron", "mindspeed", "mindspeed, split"])
def test_rank_files_give_the_whole_matrices(style, tmp_path):
    shapes = {"q_down": (10, 8), "kv_down": (14, 8), "q_up": (4 * 12, 10), "kv_up": (4 * 10, 6)}
    ours = {f"linear_{name}_proj": torch.randn(shape) for name, shape in shapes.items()} | {
        "kv_layernorm": torch.randn(6)
    }
    theirs = dict(ours)
    if style != "megatron":
        theirs["linear_qkv"] = torch.cat([theirs.pop("linear_q_down_proj"), theirs.pop("linear_kv_down_proj")])
        theirs["k_layernorm"] = theirs.pop("kv_layernorm")
    for whole, halves in {"q": ("qk_nope", "qk_rope"), "kv": ("kv_nope", "v")}.items() if "split" in style else ():
        parts = theirs.pop(f"linear_{whole}_up_proj").unflatten(0, (4, -1)).tensor_split([4], 1)
        theirs |= {f"linear_{name}": part.flatten(0, 1) for name, part in zip(halves, parts, strict=True)}
    sizes = {"q_lora_rank": 10, "kv_lora_rank": 6, "qk_head_dim": 4, "qk_pos_emb_head_dim": 8, "v_head_dim": 6}
    args = argparse.Namespace(multi_latent_attention=True, num_attention_heads=4, tensor_model_parallel_size=2, **sizes)
    key = "decoder.layers.0.self_attention.{}.weight".format
    for rank in range(2):
        model = {key(n): t if re.search("qkv|norm", n) else t.chunk(2)[rank].clone() for n, t in theirs.items()}
        (folder := tmp_path / f"mp_rank_0{rank}").mkdir()
        torch.save({"args": args, "model": model}, folder / "model_optim_rng.pt")
    loaded = dist_checkpointing.load_plain_tensors(tmp_path)
    torch.testing.assert_close({name: loaded[key(name)] for name in ours}, ours, rtol=0, atol=0)
