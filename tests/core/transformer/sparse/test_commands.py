"""Sparse attention through the commands: training, tuning, published files, `plan` and `verify`."""

import json

import pytest
import torch
from safetensors.torch import save_file

from megatron_npu.core.transformer.indexer import LOSS
from megatron_npu.errors import ConfigError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training.arguments import parse_args, validate_args
from megatron_npu.training.hugging_face.config import ModelConfig
from tests.tools.plan.launches import command, plan, recorded_launch
from tests.training.commands import DENSE, TP, logged_steps, pretrain_on, refusal_on
from tests.training.engines.fsdp2.commands import word_tokenizer
from tests.training.hugging_face.families.test_families import CASES
from tests.training.hugging_face.models import TOKENS, convert, flags_for, tensors_in
from tests.training.lora.runs import RUN, assert_near
from tests.training.tasks import files
from tests.training.tasks.comparison import CP, PER_TOKEN, assert_gradients_equal, launch_step_on

SPARSE = f"""{DENSE} --multi-latent-attention --q-lora-rank 10 --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 8
    --v-head-dim 6 --position-embedding-type rope --disable-bias-linear --enable-dsa-indexer --index-topk 5
    --index-n-heads 2 --index-head-dim 8 --train-iters 2 --num-workers 0 --init-method-std 0.2"""
FUSED = "--use-fused-lightning-indexer --use-fused-lightning-indexer-loss --use-sparse-flash-attn"
slow = pytest.mark.slow


def test_the_loss_is_logged_and_idle_flags_are_named():
    log = pretrain_on(1, f"{SPARSE} {FUSED} --init-norm-weight-in-fp32 --no-use-sparse-c8-indexer")
    assert logged_steps(log)[2][LOSS] > 0
    assert all(flag in log for flag in ("--use-sparse-flash-attn", "--init-norm-weight", "--no-use-sparse-c8-indexer"))
    assert "needs --multi-latent-attention" in refusal_on(1, f"{DENSE} --enable-dsa-indexer")


def test_start_up_says_what_becomes_of_the_flags_of_context_parallelism():
    def notices(flags, ranks):
        validate_args(args := parse_args(argv=f"{SPARSE} {flags}".split()), ranks)
        return "\n".join(args.notices)

    assert "--fix-sub-seq-length cuts attention" in notices("--fix-sub-seq-length 4", 1)
    # Eight ranks for four heads, which Ulysses could not deal out.
    assert "gathers the latents" in notices("--context-parallel-size 8", 8)
    ring = notices(f"{CP} --context-parallel-algo megatron_cp_algo --use-cp-send-recv-overlap", 2)
    assert "has no use for --use-cp-send-recv-overlap" in ring


@slow
@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 0), (0, 0)])
def test_a_run_resumes_with_its_indexer_trained_or_frozen(before, after, tmp_path):
    flags = f"{SPARSE} --use-distributed-optimizer --lr-decay-style constant --override-opt_param-scheduler"
    pretrain_on(1, f"{flags} --indexer-loss-coeff {before} --train-iters 1 --save {tmp_path}")
    resumed = logged_steps(pretrain_on(1, f"{flags} --indexer-loss-coeff {after} --load {tmp_path}"))[2]
    unbroken = logged_steps(pretrain_on(1, f"{flags} --indexer-loss-coeff {before}"))[2]
    assert resumed["lm loss"] == unbroken["lm loss"] and (LOSS in resumed) == bool(after)
    if not before:
        assert "--no-load-optim" in refusal_on(1, f"{flags} --load {tmp_path}")


@slow
@pytest.mark.parametrize("flags", ["--optimizer muon", "--bf16 --fp8-format e4m3 --fp8-recipe mxfp8"])
def test_other_optimizers_and_precisions_train_it(flags):
    steps = logged_steps(pretrain_on(1, f"{SPARSE} {flags}"))
    assert 0 < steps[2][LOSS] != steps[1][LOSS]


@slow
@pytest.mark.parametrize("targets", ["", "linear_kv_up_proj", "linear_kv_up_proj wk wq_b"])
def test_dpo_and_lora_train_the_indexer_alike_on_each_layout(targets, tmp_path):
    CASES["glm52"].random_model().save_pretrained(folder := tmp_path / "model")
    word_tokenizer().save_pretrained(folder)
    files.write_pairs(data := tmp_path / "pairs.jsonl")
    flags = f"{files.RUN} --stage dpo --train-iters 1 --no-shuffle --load {folder} --data-path {data} {PER_TOKEN}"
    flags += f" --lora-target-modules {targets}" * bool(targets)
    alone, spread = launch_step_on(1, flags), launch_step_on(4, f"{flags} {TP} {CP}")
    assert_gradients_equal(spread.gradients, alone.gradients)
    is_trained = any(grad.any() for name, grad in alone.gradients.items() if "indexer" in name)
    assert is_trained == (LOSS in alone.losses) == (LOSS in spread.losses) == (targets != "linear_kv_up_proj")


@torch.no_grad()
def test_deepseeks_fp8_files_with_their_mtp_layer(tmp_path):
    (model := CASES["deepseek_v32"].random_model()).save_pretrained(folder := tmp_path / "model")
    tensors, stored = tensors_in(folder), {}
    mtp = {key.removeprefix("model.layers.1."): -x for key, x in tensors.items() if key.startswith("model.layers.1.")}
    mtp |= {f"{norm}.weight": torch.rand(32) for norm in ("enorm", "hnorm", "shared_head.norm")}
    mtp |= {"embed_tokens.weight": tensors["model.embed_tokens.weight"].clone(), "eh_proj.weight": torch.randn(32, 64)}
    mtp |= {"shared_head.head.weight": tensors["lm_head.weight"].clone()}
    tensors |= {f"model.layers.2.{key}": x for key, x in mtp.items()}
    for name, weight in tensors.items():
        if name.endswith(("wq_b.weight", "wk.weight", "kv_b_proj.weight")):
            scales = 2.0 ** torch.randint(-8, -4, [-(-size // 8) for size in weight.shape])
            spread = scales.repeat_interleave(8, 0).repeat_interleave(8, 1)[: len(weight), : weight.shape[1]]
            stored |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            tensors[name] = stored[name].float() * spread
    save_file(tensors | stored, folder / "model.safetensors")
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [8, 8]}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": fp8}))
    model.load_state_dict(tensors, strict=False)
    args = flags_for(folder)
    assert args.mtp_num_layers == 1
    assert_near(load_folder(args)(TOKENS, None, None), model(TOKENS).logits, "logits")


@slow
def test_an_mtp_layer_after_a_sharing_layer_has_its_own_indexer(tmp_path):
    flags = f"{RUN} --train-iters 1 --global-batch-size 1 --mtp-num-layers 2 --index-share-for-mtp-iteration"
    options = "--num-layers 4 --index-topk-freq 2 --index-skip-topk-offset 1"
    model = "--swiglu --normalization RMSNorm --qk-layernorm --mla-norm-epsilon 1e-6 --apply-rope-no-in-complex"
    pretrain_on(1, f"{SPARSE} {flags} {options} {model} --save {tmp_path}/run")
    back = convert(tmp_path / "run", tmp_path / "back", "hf")
    assert {name.split(".")[2] for name in tensors_in(back) if "indexer" in name} == {"0", "2", "4", "5"}
    config = json.loads((back / "config.json").read_text())
    assert config["indexer_types"] == ["full", "shared"] * 2 and config["index_share_for_mtp_iteration"]


def test_the_layers_of_a_config_that_share_their_choice():
    config = pytest.importorskip("transformers").AutoConfig.for_model(
        "glm_moe_dsa", index_topk_freq=4, index_skip_topk_offset=3
    )
    for keys in (
        config.to_dict(),
        config.to_dict() | {"indexer_types": None},
        config.to_dict() | {"index_topk_freq": 1},
    ):
        layers = ModelConfig(keys, "GLM-5.2").architecture.layers
        assert [layer.mixer.has_indexer for layer in layers] == [kind == "full" for kind in config.indexer_types]
    with pytest.raises(ConfigError, match="indexer_types that begin with full"):
        ModelConfig(config.to_dict() | {"indexer_types": ["shared"] * 78}, "GLM-5.2")


@slow
@pytest.mark.parametrize(("index", "billions"), [(10, 671), (11, 744)])
def test_mindspeeds_launches_are_planned(capsys, index, billions):
    flags, _ = recorded_launch(index, "more-launches.jsonl")
    assert plan(capsys, f"{flags} --mtp-num-layers 0")["parameters"] == pytest.approx(billions * 1e9, rel=0.005)


@slow
@pytest.mark.parametrize("index", [10, 11])
def test_mindspeeds_launches_are_verified(capsys, index):
    status, output, errors = command(capsys, f"verify {recorded_launch(index, 'more-launches.jsonl')[0]}")
    assert status == 0, output + errors
