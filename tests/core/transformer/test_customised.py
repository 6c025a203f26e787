"""A fused path skips calls that a user may have hooked or overridden. Then it must step aside, and change no result."""

import functools
import operator

import pytest
import torch

from tests.equivalence import micro_batches
from tests.launcher import run_on_ranks
from tests.models import MOE, OVERLAP, assert_close, randomize, tiny_config, tiny_gpt, use_layout

SETTINGS = {**MOE, "ep": 2, "num_layers": 1, "qk_layernorm": True}
HOOKED = ["mlp.router", "mlp.experts", "pre_mlp_layernorm", "self_attention.q_layernorm"]
REPLACED = [
    *("mlp.router.forward", "mlp.router.routing", "mlp.router.gating", "mlp.experts.forward"),
    *("mlp.token_dispatcher.token_permutation", "mlp.token_dispatcher.token_unpermutation"),
    *("pre_mlp_layernorm.forward", "self_attention.k_layernorm.forward", "self_attention.get_query_key_value_tensors"),
]


def hook(layer, path, results):
    operator.attrgetter(path)(layer).register_forward_hook(lambda module, inputs, result: results.append(result))


def replace(layer, path, results):
    owner, _, name = path.rpartition(".")

    @functools.wraps(original := operator.attrgetter(path)(layer))
    def wrapper(*args, **kwargs):
        assert all(torch.is_tensor(x) or x is None for x in args)
        results.append(original(*args, **kwargs))
        return results[-1]

    setattr(operator.attrgetter(owner)(layer), name, wrapper)


def a_pass(config, customise=lambda layer: None):
    randomize([model := tiny_gpt(config)])
    customise(model.decoder.layers[0])
    batch = micro_batches(2, seed=0)[torch.distributed.get_rank()]
    (losses := model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])).sum().backward()
    return {"the losses": losses.detach(), **{name: param.grad for name, param in model.named_parameters()}}


def check(settings, customise, paths):
    use_layout(config := tiny_config(**{**SETTINGS, **settings}))
    expected = a_pass(config)
    for path in paths:
        actual = a_pass(config, functools.partial(customise, path=path, results=(results := [])))
        assert len(results) == 1, f"{path} was called {len(results)} times"
        for name in expected:
            assert_close(actual[name], expected[name], f"{name}, with {path}")
        if path in ("mlp.router", "mlp.router.forward", "mlp.router.routing"):
            ((probs, routing_map),) = results
            assert routing_map.shape[1] == config.num_moe_experts and not probs[~routing_map].any()


@pytest.mark.parametrize(
    ("settings", "customise", "paths"),
    [
        ({}, hook, HOOKED),
        ({}, replace, REPLACED),
        ({"moe_token_dispatcher_type": "allgather"}, hook, HOOKED[:2]),
        ({"moe_expert_capacity_factor": 0.7, "moe_pad_expert_input_to_capacity": True}, hook, HOOKED[:1]),
        (OVERLAP, hook, HOOKED[:1]),
    ],
    ids=["hooks", "overrides", "allgather", "padded", "overlap"],
)
def test_what_a_user_has_customised_is_called(settings, customise, paths):
    run_on_ranks(2, check, settings, customise, paths)
