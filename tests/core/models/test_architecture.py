"""One Architecture decides what a checkpoint must agree on, and what an export must express."""

import argparse
import dataclasses
import functools
import shutil
import sys

import pytest

from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron_npu.core.transformer import TransformerConfig
from megatron_npu.errors import ConfigError
from megatron_npu.training.arguments import core_transformer_config_from_args, parse_args, validate_args
from megatron_npu.training.checkpointing.stored_flags import check_architecture, plain_args
from megatron_npu.training.flags.model import architecture_of
from tests.training.commands import DENSE, MOE, ROOT, launch

LATENT = f"{MOE} --num-query-groups 4 --multi-latent-attention --q-lora-rank 8"
GROUPS = f"{MOE} --num-experts 8 --moe-router-num-groups 2 --moe-router-group-topk 1 --n-shared-experts 1"
SIGMOID = f"{MOE} --moe-router-score-function sigmoid --moe-router-topk 1"
# For each model, flags that make another one of it, and the option that then differs.
CHANGES = {
    DENSE: {
        "--num-layers 3": "num_layers",
        "--hidden-size 64": "hidden_size",
        "--padded-vocab-size 64": "padded_vocab_size",
        "--untie-embeddings-and-output-weights": "untie_embeddings_and_output_weights",
        "--use-rotary-position-embeddings": "position_embedding_type",
        "--normalization RMSNorm": "normalization",
        "--norm-epsilon 0.1": "layernorm_epsilon",
        "--num-attention-heads 2": "num_attention_heads",
        "--group-query-attention": "num_query_groups",
        "--kv-channels 4": "kv_channels",
        "--qk-layernorm": "qk_layernorm",
        "--disable-bias-linear": "add_bias_linear",
        "--ffn-hidden-size 8": "ffn_hidden_size",
        "--swiglu": "swiglu",
        "--gelu-tanh": "gelu_tanh",
        "--geglu": "geglu",
        "--quick-geglu": "quick_geglu",
        "--squared-relu": "squared_relu",
    },
    MOE: {
        "--mtp-num-layers 1": "mtp_num_layers",
        "--add-qkv-bias": "add_qkv_bias",
        "--glu-linear-offset 1": "glu_linear_offset",
        "--swiglu-limit 7": "activation_func_clamp_value",
        "--rotary-base 5": "rotary_base",
        "--partial-rotary-factor 0.5": "rotary_percent",
        "--use-rope-scaling": "rope_scaling_type",
        "--num-query-groups 4 --multi-latent-attention": "multi_latent_attention",
        "--first-k-dense-replace 1": "moe_layer_freq",
        "--num-experts 8": "num_moe_experts",
        "--moe-ffn-hidden-size 8": "moe_ffn_hidden_size",
        "--moe-router-topk 3": "moe_router_topk",
        "--moe-router-score-function sigmoid": "moe_router_score_function",
        "--moe-router-load-balancing-type softmax_topk": "moe_router_pre_softmax",
        "--moe-router-topk-scaling-factor 2": "moe_router_topk_scaling_factor",
        "--n-shared-experts 1": "moe_shared_expert_intermediate_size",
    },
    GROUPS: {
        "--moe-router-num-groups 4": "moe_router_num_groups",
        "--moe-router-num-groups 4 --moe-router-group-topk 2": "moe_router_group_topk",
        "--moe-router-group-score-topk 1": "moe_router_group_score_topk",
        "--shared-expert-gate": "shared_expert_gate",
    },
    f"{DENSE} --full-attention-interval 2": {
        "--linear-num-key-heads 8": "linear_num_key_heads",
        "--linear-num-value-heads 16": "linear_num_value_heads",
        "--linear-key-head-dim 8": "linear_key_head_dim",
        "--linear-value-head-dim 8": "linear_value_head_dim",
        "--mamba-d-conv 2": "linear_conv_kernel_dim",
    },
    SIGMOID: {
        "--moe-router-enable-expert-bias": "moe_router_enable_expert_bias",
        "--moe-apply-probs-on-input": "moe_apply_probs_on_input",
    },
    LATENT: {
        "--q-lora-rank 4": "q_lora_rank",
        "--kv-lora-rank 4": "kv_lora_rank",
        "--qk-head-dim 4": "qk_head_dim",
        "--qk-pos-emb-head-dim 4": "qk_pos_emb_head_dim",
        "--v-head-dim 4": "v_head_dim",
        "--no-mla-rope-interleave": "mla_rope_interleave",
        "--mla-norm-epsilon 0.1": "mla_norm_epsilon",
        "--enable-mla-scale-q-lora": "enable_mla_scale_q_lora",
        "--enable-mla-scale-kv-lora": "enable_mla_scale_kv_lora",
    },
}
ROPE = ("rotary_base", "rotary_percent", "rope_scaling_type")
SAME_FUNCTION = """--tensor-model-parallel-size 2 --sequence-parallel --pipeline-model-parallel-size 2 --num-layers 4
    --noop-layers 0,3 --expert-model-parallel-size 2 --context-parallel-size 2 --expert-tensor-parallel-size 1 --bf16
    --micro-batch-size 1 --seq-length 32 --lr 1 --hidden-dropout 0.2 --attention-dropout 0.2 --init-method-std 1
    --calculate-per-token-loss --recompute-granularity full --recompute-method block --recompute-num-layers 1
    --moe-grouped-gemm --moe-alltoall-overlap-comm --moe-router-dtype fp32 --moe-router-load-balancing-type none
    --seq-aux --moe-aux-loss-coeff 1 --moe-z-loss-coeff 1 --moe-input-jitter-eps 0.1 --moe-expert-capacity-factor 2
    --moe-token-drop-policy position --moe-router-bias-update-rate 1 --mtp-loss-scaling-factor 1 --mla-mm-split
    --optimization-level 1 --use-flash-attn --loss-chunk-size 8 --o2-optimizer --optimizer-selection fused_ema_adamw
    --ffn-hidden-size 8 --kv-channels 2 --beta-fast 8 --moe-router-pre-softmax --norm-topk-prob
    --moe-router-load-balancing-type aux_loss --moe-router-topk-scaling-factor 1 --mtp-num-layers 0 --log-interval 9"""


@functools.cache
def checked(flags, world_size=1):
    validate_args(args := parse_args(argv=f"--padded-vocab-size 61 {flags}".split()), world_size)
    return args


def resume(stored, flags, world_size=1):
    return check_architecture(plain_args(stored), checked(flags, world_size), "it", is_same_run=True, is_ours=True)


@pytest.mark.parametrize(
    ("model", "change", "name"),
    [pytest.param(model, *pair, id=pair[1]) for model, changes in CHANGES.items() for pair in changes.items()],
)
def test_each_field_tells_two_models_apart(model, change, name):
    before, after = (architecture_of(checked(flags)) for flags in (model, f"{model} {change}"))
    assert before != after and before.settings()[name] != after.settings()[name]
    assert (name in after.other_options) == (name in ROPE)
    with pytest.raises(ConfigError, match="but was"):
        resume(checked(model), f"{model} {change}")


def test_how_a_model_is_run_may_change():
    assert resume(checked(LATENT), f"{LATENT} {SAME_FUNCTION}", world_size=8) == []


def test_a_config_has_the_layers_of_its_flags():
    args = checked(f"{LATENT} --num-layers 5 --noop-layers 1,4 --moe-layer-freq [0,1,1,0,1] --n-shared-experts 1")
    model = Architecture.of(core_transformer_config_from_args(args))
    assert (model.layers, model.hidden_size) == (architecture_of(args).layers, 32)
    kinds = [(kind := model.layer_at(index)) and type(kind.mlp).__name__ for index in range(5)]
    assert kinds == ["DenseMLP", None, "MoE", "DenseMLP", None] and model.mtp_layer == model.layers[-1]


def test_a_subclass_of_the_config_may_give_options_new_defaults():
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "qk_layernorm": True}
    fields = [(name, type(value), value) for name, value in sizes.items()]
    config = dataclasses.make_dataclass("SmallConfig", fields, bases=(TransformerConfig,))()
    assert Architecture.of(config) == Architecture.of(TransformerConfig(**sizes))
    assert len(get_gpt_decoder_block_spec(config).layer_specs) == 2


def test_a_programs_own_flags_and_options_that_a_checkpoint_lacks_are_not_compared():
    older = {name: value for name, value in vars(checked(MOE)).items() if name != "moe_router_topk"}
    given = argparse.Namespace(**vars(checked(f"{MOE} --moe-router-topk 3")), gate_init=0.1)
    assert check_architecture(argparse.Namespace(**older, gate_init=0.5), given, "it", True, True) == []


def test_an_option_that_a_fork_adds_is_kept_to_on_resuming_and_stops_an_export(tmp_path):
    fork = shutil.copytree(ROOT / "megatron_npu", tmp_path / "megatron_npu")
    features, anchor = fork / "core/features.py", "    shared_expert_gate: bool"
    declaration = '    router_temperature: float = option(1.0, "Divides the logits of the router.")\n'
    features.write_text(features.read_text().replace(anchor, declaration + anchor))
    run, tempered = f"pretrain {MOE} --train-iters 1 --save {tmp_path}", "--router-temperature 2"
    commands = [
        f"{run}/run {tempered}",
        f"{run}/run --train-iters 2",
        f"{run}/run --train-iters 2 {tempered}",
        f"convert --load-dir {tmp_path}/run --save-dir {tmp_path}/refused --to hf",
        f"{run}/plain",
        f"convert --load-dir {tmp_path}/plain --save-dir {tmp_path}/exported --to hf",
    ]
    program = f"""
import sys
sys.path.insert(0, {str(tmp_path)!r})
from megatron_npu.tools import cli
for command in {commands!r}:
    print("COMMAND", flush=True)
    try:
        cli.main(command.split())
    except SystemExit as stop:
        print("status", stop.code)
"""
    status, output = launch([sys.executable, "-c", program])
    _, _, without, resumed, export, _, _ = output.split("COMMAND")
    assert status == 0 and output.count("status 2") == 2, output
    assert "--router-temperature is 1.0, but was 2.0" in without and "resumed from" in resumed
    assert "--router-temperature" in export and not (tmp_path / "refused").exists()
    assert (tmp_path / "exported/model.safetensors").exists()
