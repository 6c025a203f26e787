"""What the flags of latent attention, MTP, RoPE scaling and --spec build, and what they refuse."""

import math

import pytest
import torch

from megatron_npu.core import InferenceParams
from megatron_npu.core.models.architecture import flops_per_token
from megatron_npu.core.models.common.embeddings import YarnRotaryEmbedding
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron_npu.core.transformer.multi_token_prediction import roll_tensor
from megatron_npu.core.transformer.rotary_embedding import Llama3Scaling
from megatron_npu.errors import ConfigError
from megatron_npu.training.arguments import core_transformer_config_from_args, parse_args, validate_args
from megatron_npu.training.gpt import build_gpt
from tests import reference
from tests.models import MLA, MTP, VOCABULARY, assert_close, randomize, tiny_config, tiny_gpt
from tests.training.commands import DENSE

ROPE = f"{DENSE} --position-embedding-type rope --padded-vocab-size 61"
LATENT = "--multi-latent-attention --q-lora-rank 10 --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 8"
YARN = "--rope-scaling-type yarn --rope-scaling-original-max-position-embeddings 64"
SPECS = "--spec mindspeed_llm.tasks.models.spec"
unnormed_layer = get_gpt_layer_with_transformer_engine_spec(qk_layernorm=False)


def checked(flags):
    args = parse_args(argv=f"{ROPE} {flags}".split())
    validate_args(args, 1)
    return args


@pytest.mark.parametrize(
    ("flags", "factor", "mscales", "score_mscale"),
    [
        (f"{YARN} --rope-scaling-factor 40", 40, (1, 0), 0),
        (f"{YARN} --rope-scaling-mscale 2 --rope-scaling-mscale-all-dim 0.5", 8, (2, 0.5), 0.5),
        ("--rotary-scaling-factor 5 --max-position-embeddings 64 --mscale 0.3 --mscale-all-dim 2", 5, (0.3, 2), 0.3),
        ("", 1, (1, 1), 1),
    ],
)
def test_each_spelling_of_yarn_keeps_its_own_meaning(flags, factor, mscales, score_mscale):
    model = build_gpt(checked(f"{LATENT} {flags} {SPECS}.deepseek_spec layer_spec --mla-mm-split"))
    frequencies, magnitude = reference.yarn(8, 10000, factor, 64, 32, 1, *mscales)
    attention = model.decoder.layers[0].self_attention
    for rope in (model.rotary_pos_emb, attention.rotary_pos_emb):
        torch.testing.assert_close(rope(2)[1, 0, 0, :4], frequencies.float())
        assert rope.magnitude == pytest.approx(magnitude)
    assert attention.softmax_scale == pytest.approx(reference.gain(factor, score_mscale) ** 2 / math.sqrt(12))


def test_without_latent_attention_the_lengths_give_yarns_factor():
    args = checked(f"{YARN} --rope-scaling-factor 40 --max-position-embeddings 192 {SPECS}.qwen3_spec layer_spec")
    rope, (frequencies, magnitude) = build_gpt(args).rotary_pos_emb, reference.yarn(8, 10000, 3, 64)
    torch.testing.assert_close((rope(2)[1, 0, 0, :4], rope.magnitude), (frequencies.float(), magnitude))
    assert any("factor" in notice and "3" in notice for notice in args.notices)
    megatrons = YarnRotaryEmbedding(8, scaling_factor=3, original_max_position_embeddings=64)
    torch.testing.assert_close(megatrons(2), (rope(2), magnitude))


@pytest.mark.parametrize(
    "flags",
    [
        "--rope-scaling-type llama3 --rope-scaling-factor 32 --original-max-position-embeddings 64",
        "--use-rope-scaling --rope-scaling-factor 32 --original-max-position-embeddings 64",
        f"{YARN} --max-position-embeddings 192",
        "--rotary-seq-len-interpolation-factor 2",
    ],
)
def test_scaling_reaches_a_model_that_is_built_as_megatrons_script_does(flags):
    ours, args = build_gpt(checked(flags)), checked(flags)
    options = {"position_embedding_type": "rope", "rope_scaling": args.use_rope_scaling}
    ported = GPTModel(core_transformer_config_from_args(args), unnormed_layer, 61, 16, **options)
    assert torch.equal(ported.rotary_pos_emb(4), ours.rotary_pos_emb(4))
    assert not torch.equal(ported.rotary_pos_emb(4), build_gpt(checked("")).rotary_pos_emb(4))
    if "32" in flags:
        assert ported.rotary_pos_emb.scaling == Llama3Scaling(32, original_max_position_embeddings=64)


def test_split_matrices_have_mindspeeds_names_and_the_same_initial_values():
    whole, split = (build_gpt(checked(f"{LATENT} {flag}")) for flag in ("", "--mla-mm-split"))
    joined, halves = (model.decoder.layers[1].self_attention for model in (whole, split))
    for name, parts in {"q": ("qk_nope", "qk_rope"), "kv": ("kv_nope", "v")}.items():
        heads = [halves.state_dict()[f"linear_{part}.weight"].unflatten(0, (4, -1)) for part in parts]
        assert torch.equal(torch.cat(heads, 1).flatten(0, 1), getattr(joined, f"linear_{name}_up_proj").weight)


@pytest.mark.parametrize(("original", "divisors", "magnitude"), [(16, [1, 2], 1.1), (4, [3, 4], math.sqrt(2))])
def test_longrope_chooses_by_the_sequence_length(original, divisors, magnitude):
    flags = "--rope-scaling-type longrope --short-factor 1,2 --long-factor 3,4 --short-mscale 1.1"
    rope = build_gpt(
        checked(f"{flags} --partial-rotary-factor 0.5 --rope-scaling-original-max-position-embeddings {original}")
    ).rotary_pos_emb
    torch.testing.assert_close(rope(2)[1, 0, 0, :2], torch.tensor([1, 0.01]) / torch.tensor(divisors))
    assert rope.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (f"{SPECS}.unknown_spec layer_spec", "unknown_spec layer_spec is not supported"),
        (f"{SPECS}.deepseek_spec layer_spec", "needs --multi-latent-attention"),
        ("--spec no_such_module layer_spec", "PYTHONPATH"),
        (f"--spec {__name__} ROPE", "names a str"),
        ("--rope-scaling-type yarn", "needs --rope-scaling-original-max-position-embeddings"),
        (YARN, "factor is 0.25"),
        (f"{LATENT} {YARN} --rotary-scaling-factor 3", "contradicts"),
        (f"{LATENT} --qk-pos-emb-head-dim 3", "make it even"),
        (f"{LATENT} --group-query-attention --num-query-groups 2", "drop --group-query-attention"),
        ("--mtp-num-layers 1 --position-embedding-type learned_absolute", "learned positions"),
    ],
)
def test_mistakes_are_named(flags, named):
    with pytest.raises(ConfigError, match=named):
        build_gpt(checked(flags))


def test_a_spec_of_ones_own_makes_every_layer():
    flags = "--qk-layernorm --mtp-num-layers 1"
    standard, own = (build_gpt(checked(f"{flags} {spec}")) for spec in ("", f"--spec {__name__} unnormed_layer"))
    assert [sum("q_layernorm.weight" in key for key in model.state_dict()) for model in (standard, own)] == [3, 0]


@pytest.mark.parametrize("flags", [LATENT, "--multi-latent-attention --mtp-num-layers 2"])
def test_flops_count_each_use_of_each_matrix(flags):
    with torch.device("meta"):
        model = build_gpt(checked(f"{flags} --untie-embeddings-and-output-weights"))
    config, depths = model.config, model.config.mtp_num_layers or 0
    matrices = sum(param.numel() for param in model.parameters() if param.dim() == 2) + (depths - 1) * 61 * 32
    scores = (2 + depths) * 4 * (config.qk_head_dim + config.qk_pos_emb_head_dim + config.v_head_dim) * 16 / 2
    assert flops_per_token(config, 61, 16) == 6 * (matrices + scores)
    assert flops_per_token(config, 61, 16, is_frozen=True) == 4 * matrices + 6 * scores


@torch.no_grad()
def test_latent_attention_continues_from_a_cache_and_turns_alone():
    model = tiny_gpt(tiny_config(**MLA)).eval()
    weights, cache = randomize([model]), InferenceParams(2, 8)
    tokens, parts = torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(0)), []
    for piece in tokens.split([4, 1, 3], 1):
        parts.append(model(piece, None, None, inference_context=cache))
        cache.sequence_len_offset += piece.shape[1]
    assert_close(torch.cat(parts, 1), model(tokens, None, None), "the logits")

    x, own = model.embedding(tokens, None), reference.under("decoder.layers.0.self_attention.", weights)
    alone, _ = model.decoder.layers[0].self_attention(x, None)
    assert_close(alone, reference.latent_attention(x, own, model.config, None), "the layer alone")


def test_roll_tensor_fills_with_zeros():
    rolled, total = roll_tensor(torch.tensor([[1, 2, 3], [4, 5, 6]]))
    assert (rolled.tolist(), total) == ([[2, 3, 0], [5, 6, 0]], 16)


def test_autocast_leaves_the_fused_losses_as_the_plain_ones():
    tokens, results = torch.randint(VOCABULARY, (2, 8), generator=torch.Generator().manual_seed(0)), []
    for model in (tiny_gpt(tiny_config(**MTP)) for _ in range(2)):
        randomize([model])
        if results:
            model.output_layer.register_forward_hook(lambda *_: None)  # then the logits must be made
        with torch.autocast("cpu", torch.bfloat16):
            losses = model(tokens, None, None, labels=tokens)
        losses.mean().backward()
        results.append((losses, model.output_layer.weight.grad))
    torch.testing.assert_close(*results)
