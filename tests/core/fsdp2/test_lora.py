"""LoRA through the library's engine: targets, first values, frozen weights, and lists of experts."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from megatron_npu.core.fsdp2 import FSDPPlanConfig, ParallelEngine
from megatron_npu.core.fsdp2.lora import adapters_of
from megatron_npu.core.fsdp2.lora_targets import targeted_sites
from megatron_npu.core.fsdp2.sharding import CAN_MIX_TYPES
from megatron_npu.core.fsdp2.tensors import local, local_region
from megatron_npu.core.lora import LoraConfig, adapters_off, lora_config_of
from megatron_npu.errors import ConfigError
from tests.core.fsdp2.engine_cases import assert_close, engine_config, micro_batch, tiny_model
from tests.launcher import run_on_ranks

pytest.importorskip("transformers")
LORA = LoraConfig(["all-linear"], 3, 5)


def test_targets():
    model = tiny_model("qwen3_moe", "meta")

    def ends(*targets):
        return {site.name.rpartition(".")[2] for site in targeted_sites(model, LoraConfig(list(targets)))}

    assert ends("linear_qkv") == {"q_proj", "k_proj", "v_proj"}
    assert ends("gate_proj", "up_proj") == ends("experts.linear_fc1") == ends("w1", "w3") == {"gate_up_proj"}
    assert (
        ends("all-linear") == ends("linear_qkv", "linear_proj", "linear_fc1", "linear_fc2")
        and len(ends("all-linear")) == 6
    )
    assert len(targeted_sites(model, LoraConfig(["layers.1.self_attn.o_proj"]))) == 1
    refusals = {"up_proj": "only half", "gate": "router", "lm_head": "output layer", "embed_tokens": "Embedding"}
    for target, message in (refusals | {"proj": "end of no linear"}).items():
        with pytest.raises(ConfigError, match=message):
            ends(target)


def _first_values_and_types():
    values = []
    for layout, place in (({}, "cpu"), ({"fsdp": 2, "ep": 2}, "meta"), ({"tp": 2, "efsdp": 2}, "cpu")):
        config = engine_config(**layout, lora_plan=LORA, fsdp_plan=FSDPPlanConfig(param_dtype="bf16"))
        engine = ParallelEngine(config, tiny_model("qwen3_moe", place), place)
        assert lora_config_of(engine) == lora_config_of(engine.model) == LORA
        with adapters_off(engine):
            base = engine(**micro_batch("plain", 0)).loss
        (loss := engine(**micro_batch("plain", 0)).loss).backward()
        assert_close(loss, base, "the loss", 1e-2)
        for name, parameter in engine.named_parameters():
            assert parameter.requires_grad == (parameter.grad is not None) == ("lora." in name), name
            is_narrow = "lora." not in name and (CAN_MIX_TYPES or ("ep" in layout and ".experts." in name))
            assert parameter.dtype == (torch.bfloat16 if is_narrow else torch.float32), name
        values.append({site.name: factors.a.full_tensor() for site, factors in adapters_of(engine.model)})
    torch.testing.assert_close(values[1:], values[:1] * 2, rtol=0, atol=0)
    matrices = [matrix for a in values[0].values() for matrix in a.view(-1, *a.shape[-2:])]
    assert len({float(matrix[0, 0]) for matrix in matrices}) == len(matrices)
    assert all(0.7 < matrix.abs().max() * matrix.shape[1] ** 0.5 <= 1 for matrix in matrices)


def test_factors_start_alike_on_every_layout_and_frozen_weights_have_no_master_or_gradient():
    run_on_ranks(2, _first_values_and_types)


class Listed(nn.Module):
    """Runs only the expert that it is told to."""

    def __init__(self, width=8):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))

    def forward(self, hidden, expert):
        return self.experts[expert](hidden)


class OneLayer(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layers = nn.ModuleList([layer])

    def forward(self, *inputs):
        return self.layers[0](*inputs)


def _listed_experts():
    torch.manual_seed(0)
    serial, inputs = OneLayer(Listed()), torch.randn(2, 5, 8)
    engine = ParallelEngine(engine_config(fsdp=2, lora_plan=LORA), copy.deepcopy(serial))
    factors, expected = [own for _, own in adapters_of(engine.model)], []
    for own in factors:
        local(own.b.detach()).copy_(torch.randn(8, 3)[local_region(own.b)])
        expected.append([x.detach().full_tensor().requires_grad_() for x in own[:2]])
    for rank, (a, b) in enumerate(expected[:2]):
        ((serial(inputs[rank], rank) + 5 / 3 * inputs[rank] @ a.T @ b.T).square().sum() / 2).backward()
    with FlopCounterMode(display=False) as counter:
        engine(inputs[engine.data_rank], engine.data_rank).square().sum().backward()
    assert counter.get_total_flops() < 2 * 5 * (2 * 8 * 8 + 5 * 8 * 3)  # with a gradient of the weight it is no less
    for own, pair in zip(factors, expected, strict=True):
        for found, plain in zip(own[:2], pair, strict=True):
            assert_close(found.grad, torch.zeros_like(plain) if plain.grad is None else plain.grad, "a gradient")


def test_listed_experts_that_ranks_skip_get_their_own_gradients():
    run_on_ranks(2, _listed_experts)


class ReadsTheWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, hidden):
        return hidden @ self.proj.weight


def _uncalled():
    with pytest.raises(ConfigError, match="does not call proj"):
        ParallelEngine(engine_config(lora_plan=LORA), ReadsTheWeight())(torch.ones(1, 4))


def test_an_adapter_on_a_layer_that_is_never_called_is_refused():
    run_on_ranks(1, _uncalled)
