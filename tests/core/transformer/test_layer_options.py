"""Windows, sinks, gates, caps and norms against the plain reference."""

import pytest
import torch

from megatron_npu.core.compat.transformer_engine import TEDotProductAttention, TELayerNormColumnParallelLinear
from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.models.architecture import flops_per_token
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.errors import ConfigError
from tests.core.ops.npu.harness import needs_wheel
from tests.core.ops.npu.test_training import check_step
from tests.core.ops.npu.wheel import VERSIONS
from tests.counting import kept_for_backward
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, MTP, OVERLAP, VOCABULARY, assert_close, randomize, tiny_config, tiny_gpt, use_layout

GATED = {"attention_output_gate": True, "softmax_type": "learnable", "layernorm_zero_centered_gamma": True}
CAPPED = {"attn_logit_softcapping": 1.5, "output_logit_softcapping": 2.0, "query_pre_attn_scalar": 7}
NORMED = {"norm_after_sublayers": True, "qk_norm_over_all_heads": True, "rotary_interleaved": True}
ALL = {**GATED, **CAPPED, **NORMED, "input_embeds_norm": True, "interleave_sliding_window": 3, "kv_channels": 8}
SHIFTED = {"num_layers": 6, "noop_layers": [0, 5]}
PAIRED = {**MOE, **OVERLAP, "moe_fb_overlap": True, "ep": 2}
SAVING = {"recompute_norm": True, "swap_attention": True, "offload_min_bytes": 0, "recompute_num_layers": 1}
CHUNKED = {"loss_compute_mode": "chunk", "loss_chunk_size": 5}
HALF_ROPE = {"model_options": {"rotary_percent": 0.5}}
QUICK = {
    "serial": (1, {**ALL, **MTP, **CHUNKED, "num_layers": 3, "add_bias_linear": True}, HALF_ROPE),
    "tp-pp": (4, {**ALL, **SHIFTED, "tp": 2, "pp": 2}, {"packed": True}),
    "fused-heads": (2, {**GATED, "tp": 2, "window_size": (2, 0), "window_attn_skip_freq": [0, 1]}, {}),
}
WIDE = {
    "level-0": (2, {**ALL, **MTP, "tp": 2, "optimization_level": 0}, {}),
    "whole-sequences": (2, {**ALL, "tp": 2, "sequence_parallel": False}, HALF_ROPE),
    "layer-norm": (1, {**GATED, "normalization": "LayerNorm", "norm_after_sublayers": True, "qk_layernorm": False}, {}),
    "ulysses": (4, {**ALL, "tp": 2, "cp": 2}, {"packed": True}),
    "ring": (2, {**ALL, "cp": 2, "cp_comm_type": "p2p"}, {"packed": True}),
    "all-gather": (2, {**ALL, "cp": 2, "cp_comm_type": "all_gather"}, {}),
    "paired": (4, {**ALL, **PAIRED, **SAVING, "tp": 2, "etp": 1}, {}),
    "every-third": (2, {**SHIFTED, "pp": 2, "vpp": 3, "sliding_window": 2, "window_attn_skip_freq": 3}, {}),
    "dualpipev": (2, {**ALL, "num_layers": 4, "pp": 2, "vpp": 2, "schedules_method": "dualpipev"}, {}),
    "selective": (2, {**ALL, **SAVING, "tp": 2, "recompute_granularity": "selective"}, {}),
    "latent": (1, {**MLA, "layernorm_zero_centered_gamma": True, "norm_after_sublayers": True}, {}),
}


@pytest.mark.parametrize("case", [*QUICK, *(pytest.param(name, marks=pytest.mark.slow) for name in WIDE)])
def test_training_equals_the_reference(case):
    ranks, settings, options = (QUICK | WIDE)[case]
    run_on_ranks(ranks, check_training, settings, steps=1, **options)


@pytest.mark.slow
@needs_wheel
def test_a_step_on_the_simulated_npu_keeps_its_kernels():
    # Ascend has no kernel for capped scores.
    settings = {**ALL, "tp": 2, "ep": 1, "kv_channels": 16, "query_pre_attn_scalar": 24, "attn_logit_softcapping": None}
    for calls in run_on_ranks(2, check_step, VERSIONS[0], {}, model=settings):
        assert {"npu_fusion_attention", "npu_rms_norm", "npu_rotary_mul"} <= set(calls)


def built(**settings):
    use_layout(config := tiny_config(**settings))
    return tiny_gpt(config)


@torch.no_grad()
def check_cache():
    randomize([model := built(**ALL).eval()])
    tokens, cache = torch.arange(24).view(2, 12) % VOCABULARY, InferenceParams(2, 12)
    expected = model(tokens, None, None)
    for start, stop in ((0, 5), (5, 6), (6, 11), (11, 12)):
        cache.sequence_len_offset = start
        assert_close(
            model(tokens[:, start:stop], None, None, inference_context=cache), expected[:, start:stop], "logits"
        )


def test_a_cache_gives_the_logits_of_the_whole_sequence():
    run_on_ranks(1, check_cache)


def check_small_gains():
    model = built(layernorm_zero_centered_gamma=True, params_dtype=torch.bfloat16, bf16=True)
    assert not any(weight.any() for name, weight in model.named_parameters() if "norm" in name)
    norm, x = model.decoder.final_layernorm, torch.randn(64, 16, generator=torch.Generator().manual_seed(0)).bfloat16()
    before = norm(x)
    torch.nn.init.constant_(norm.weight, 0.003)  # 1.003 is 1 in bf16
    assert (norm(x).float().norm() / before.float().norm()).item() == pytest.approx(1.003, abs=5e-4)


def test_a_gain_starts_at_one_and_keeps_a_small_weight_in_bf16():
    run_on_ranks(1, check_small_gains)


def check_engines_layers():
    for kind, norm in {"RMSNorm": torch.rms_norm, "LayerNorm": torch.layer_norm}.items():
        use_layout(config := tiny_config(layernorm_zero_centered_gamma=True, normalization=kind))
        layer = TELayerNormColumnParallelLinear(16, 8, config=config, init_method=config.init_method, bias=False)
        x, weight = torch.randn(4, 1, 16), torch.nn.init.uniform_(layer.layer_norm_weight)
        assert_close(layer(x)[0], norm(x, [16], 1 + weight, eps=1e-5) @ layer.weight.T, kind)
    core = TEDotProductAttention(tiny_config(query_pre_attn_scalar=25), 1, AttnMaskType.causal, k_channels=4)
    assert core.softmax_scale == pytest.approx(1 / 5)


def test_the_layers_under_transformer_engines_names_take_the_gain_and_the_scale():
    run_on_ranks(1, check_engines_layers)


def bytes_kept(length):
    layer = built(num_layers=1, sliding_window=16, softmax_type="learnable").decoder.layers[0]
    with kept_for_backward(layer) as kept:
        layer(torch.ones(length, 1, 16, requires_grad=True))
    return sum(kept.values())


def test_a_windowed_layer_keeps_memory_in_proportion_to_the_length():
    short, long = (run_on_ranks(1, bytes_kept, length)[0] for length in (128, 1280))
    assert 9 * short < long <= 10 * short


def test_flops_count_only_the_keys_in_a_window():
    def attention(length, **window):
        config = tiny_config(num_layers=1, **window)
        return flops_per_token(config, 1, length) - flops_per_token(config, 1, 0)

    pairs = sum(min(query + 0.5, 100) for query in range(1000))  # the triangle counts half of its diagonal
    assert attention(1000, sliding_window=100) / attention(1000) == pytest.approx(pairs / (1000**2 / 2))
    assert attention(1000, sliding_window=2000) == attention(1000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sliding_window": 4, "window_size": (4, 0)}, "different widths"),
        ({"window_size": (4, 4)}, "write w-1,0"),
        ({"window_size": (-1, 0)}, "write w-1,0"),
        ({"window_attn_skip_freq": 2}, "needs --sliding-window"),
        ({"sliding_window": 4, "window_attn_skip_freq": 0}, "a number above 0"),
        ({**SHIFTED, "sliding_window": 4, "window_attn_skip_freq": [1] * 6}, "4 zeros and ones"),
        ({"sliding_window": 4, "interleave_sliding_window": 4, "window_attn_skip_freq": [0, 1]}, "different layers"),
        ({**MLA, "attention_output_gate": True}, "--attention-output-gate cannot be combined with --multi-latent"),
        ({"qk_norm_over_all_heads": True, "qk_layernorm": False}, "needs --qk-layernorm"),
        ({"output_logit_softcapping": -1}, "use 0 or more"),
    ],
)
def test_what_has_no_meaning_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config(**settings)
