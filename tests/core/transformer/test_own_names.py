"""A program that built one of our newer blocks itself, under the same name, computes what it always did."""

import dataclasses

import pytest
import torch

from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron_npu.core.transformer.activation_options import ActivationOptions
from megatron_npu.core.transformer.layer_options import LayerOptions
from megatron_npu.core.transformer.moe.router import TopKRouter
from megatron_npu.core.transformer.transformer_block import TransformerBlock
from megatron_npu.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig
from megatron_npu.core.transformer.transformer_layer import TransformerLayer
from megatron_npu.errors import ConfigError
from megatron_npu.options import fields_by_name
from megatron_npu.training.arguments import core_transformer_config_from_args
from tests.launcher import run_on_ranks
from tests.models import DENSE, MLA, MOE, randomize, tiny_config, tiny_gpt, use_layout
from tests.training import commands
from tests.training.flags.test_flag_tables import checked

ALWAYS_OURS = {"window_size", "rotary_interleaved", "layernorm_zero_centered_gamma"}


def config_class(base=TransformerConfig, **defaults):
    fields = [(name, object, value) for name, value in defaults.items()]
    return dataclasses.make_dataclass("Mine", fields, bases=(base,))


def check_own_fields():
    own = dict.fromkeys(fields_by_name(ActivationOptions, LayerOptions).keys() - ALWAYS_OURS, 2)
    with pytest.warns(UserWarning, match="only your own code reads that"):
        mine = config_class(**own | {"softmax_type": "learnable"})(**DENSE)
    use_layout(plain := TransformerConfig(**DENSE))
    assert mine.sliding_window == 2 and Architecture.of(mine) == Architecture.of(plain)
    models, tokens = (tiny_gpt(mine), tiny_gpt(plain)), torch.arange(16).view(2, 8)
    randomize(models[:1]), randomize(models[1:])
    for labels in (None, tokens):
        assert torch.equal(*(model(tokens, None, None, labels=labels) for model in models))


def test_our_layers_read_no_field_that_a_subclass_declares():
    run_on_ranks(1, check_own_fields)


def check_own_blocks():
    own = {"full_attention_interval": 2, "linear_attention_freq": 3, "linear_attention_type": "mine"}
    own |= {"moe_shortcut": True, "num_zero_experts": 2, "enable_dsa_indexer": True}
    settings, tokens = DENSE | MOE | MLA | {"moe_expert_capacity_factor": 0.5}, torch.arange(16).view(2, 8)
    use_layout(plain := MLATransformerConfig(**settings))
    for name, value in own.items():
        with pytest.warns(UserWarning, match=f"declares {name}"):
            mine = config_class(MLATransformerConfig, **{name: value})(**settings)
        assert getattr(mine, name) == value and Architecture.of(mine) == Architecture.of(plain)
        models = tiny_gpt(mine), tiny_gpt(plain)
        randomize(models[:1]), randomize(models[1:])
        assert torch.equal(*(model(tokens, None, None) for model in models)), name
        TransformerBlock(mine, get_gpt_layer_local_spec(4, multi_latent_attention=True))  # one spec for all layers


def test_a_subclasss_field_turns_on_none_of_our_blocks():
    run_on_ranks(1, check_own_blocks)


def test_a_subclass_gives_megatrons_own_fields_new_defaults():
    assert Architecture.of(config_class(window_size=(3, 0))(**DENSE)).layers[0].mixer.sliding_window == 4


@pytest.mark.filterwarnings("ignore:Mine declares")
def test_a_programs_field_takes_its_own_flag_and_never_ours():
    mine, flags = config_class(sliding_window=9), f"{commands.DENSE} --sliding-window 4"
    args = checked(flags, extra_args_provider=lambda parser: parser.add_argument("--sliding-window", type=int))
    assert core_transformer_config_from_args(args, mine).sliding_window == 4
    assert core_transformer_config_from_args(args).sliding_window is None
    assert core_transformer_config_from_args(checked(commands.DENSE), mine).sliding_window == 9
    with pytest.raises(ConfigError, match="--sliding-window would not reach the standard layers"):
        core_transformer_config_from_args(checked(flags), mine)


def check_own_attributes():
    use_layout(config := tiny_config(**MOE))
    layer, router = TransformerLayer(config, get_gpt_layer_local_spec().submodules), TopKRouter(config)
    x = torch.randn(8, 2, 16)
    before = layer(x)[0], router.gating(x)
    layer.post_attn_norm, layer.post_mlp_layernorm = torch.nn.LayerNorm(16), torch.nn.LayerNorm(16)
    router.register_buffer("bias", torch.ones(4))
    assert all(map(torch.equal, (layer(x)[0], router.gating(x)), before))


def test_we_apply_no_norm_or_bias_that_a_subclass_adds():
    run_on_ranks(1, check_own_attributes)


def check_own_names(names, settings):
    use_layout(config := tiny_config(**settings))
    model, tokens = tiny_gpt(config), torch.arange(16).view(2, 8)
    randomize([model])
    before = model(tokens, None, None)
    for module in list(model.decoder.modules()):
        for name in names:
            setattr(module, name, torch.nn.Parameter(torch.ones(3)))
    assert torch.equal(model(tokens, None, None), before)


@pytest.mark.parametrize("settings", [DENSE, MOE | MLA | {"moe_grouped_gemm": True, "add_bias_linear": False}])
def test_a_subclass_may_take_common_names(settings):
    names = "activations sinks window cap method expansion bias1 bias2 gain"
    run_on_ranks(1, check_own_names, names.split(), settings)
