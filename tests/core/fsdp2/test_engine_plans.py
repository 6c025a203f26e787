"""Configs, patterns, meshes and refusals, and a model that is not from transformers."""

import copy
import dataclasses
import fnmatch
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from megatron_npu.core.fsdp2 import (
    CPPlanConfig,
    EPPlanConfig,
    FSDPPlanConfig,
    MindSpeedParallelEngine,
    ParallelEngine,
    ParallelEngineConfig,
    ParallelState,
    QuantizeConfig,
    TPPlanConfig,
    clip_grad_norm,
)
from megatron_npu.core.fsdp2.patterns import matches
from megatron_npu.errors import ConfigError
from tests.core.fsdp2.engine_cases import (
    VOCABULARY,
    Training,
    assert_close,
    engine_config,
    micro_batch,
    tiny_model,
    train_both,
)
from tests.device.hccl import Recorder, assert_hccl_supports
from tests.launcher import run_on_ranks


@pytest.mark.parametrize(
    ("pattern", "hits", "misses"),
    [
        ("layers.{*}", ["layers.0", "layers.12"], ["layers.", "layers.0.mlp", "Layers.0", "m.layers.0"]),
        ("layers.*", ["layers.", "layers.0.mlp"], ["layers"]),
        ("l.{2-11}.?", ["l.2.a", "l.11.b"], ["l.1.a", "l.12.a", "l.2.", "lx2.a"]),
        ("{1-2}{*}", ["15", "200"], ["1", "35"]),
        ("*.{1-2}*", ["a.7.b.1.c"], ["a.7.b.3.c"]),
        ("a[bc]", ["a[bc]"], ["ab"]),
    ],
)
def test_patterns(pattern, hits, misses):
    assert [name for name in hits + misses if matches(pattern, name)] == hits


def test_wildcards_agree_with_fnmatch():
    draw = random.Random(0)
    for _ in range(2000):
        pattern, name = ("".join(draw.choices(letters, k=draw.randrange(6))) for letters in ("a.*?", "ab."))
        assert matches(pattern, name) == fnmatch.fnmatchcase(name, pattern)


@pytest.mark.parametrize("pattern", ["{3}", "a.{1,2}", "{x-y}", "{3-1}", "{}"])
def test_other_braces_are_an_error(pattern):
    with pytest.raises(ValueError, match="for any number"):
        matches(pattern, "")


def test_a_config_reports_all_its_problems():
    plans = {"fsdp_plan": FSDPPlanConfig(param_dtype="fp8"), "ep_plan": EPPlanConfig(dispatcher="deep")}
    with pytest.raises(RuntimeError, match=r"(?s)tensor_parallel_size is 0.*'fp8'.*'star'.*'deep'"):
        ParallelEngineConfig(tensor_parallel_size=0, context_parallel_type="star", **plans)
    assert ParallelEngineConfig(fsdp_plan=None, ep_plan=None, recompute_plan=None) == ParallelEngineConfig()


def groups():
    state = ParallelState(engine_config(fsdp=2, tp=2, cp=2, ep=2))
    assert (state.is_tp_enable(), state.is_dp_enable(), hasattr(state, "get_pp_rank")) == (True, False, False)
    assert (state.get_cp_rank(), state.get_cp_group_size()) == (dist.get_rank() // 2, state.get_cp_device_mesh().size())
    with pytest.warns(UserWarning, match="data_parallel_size is 2, but the other sizes leave 4"):
        ParallelState(engine_config(data_parallel_size=2))
    assert ParallelState(engine_config(tp=2)).get_tp_group() is state.get_tp_group()
    names = ("dp", "fsdp", "tp", "edp", "efsdp", "ep", "dp_fsdp", "cp")
    return [dist.get_process_group_ranks(getattr(state, f"get_{name}_group")()) for name in names]


def test_the_last_dimension_of_each_mesh_holds_adjacent_ranks():
    assert run_on_ranks(4, groups)[1] == [[1], [1, 3], [0, 1], [1, 3], [1], [0, 1], [1], [1, 3]]


class ToyExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.down_proj = (nn.Parameter(0.3 * torch.randn(4, 8, width)) for width in (8, 4))

    def _apply_gate(self, hidden):
        return F.silu(hidden[..., :4]) * hidden[..., 4:]

    def forward(self, tokens, choices, weights):
        hidden = self._apply_gate(torch.einsum("th,tkih->tki", tokens, self.gate_up_proj[choices]))
        return torch.einsum("tki,tkhi,tk->th", hidden, self.down_proj[choices], weights)


class ToyLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(8, 4), ToyExperts()
        self.mlp = nn.Sequential()
        self.mlp.up_proj, self.mlp.act, self.mlp.down_proj = nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)

    def forward(self, hidden):
        weights, choices = self.router(hidden).softmax(-1).topk(2)
        return hidden + self.experts(hidden, choices, weights) + self.mlp(hidden)


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.lm_head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.layers = nn.ModuleList([ToyLayer(), ToyLayer()])

    def forward(self, input_ids, labels, use_cache=False):
        hidden = self.embedding(input_ids.flatten())
        for layer in self.layers:
            hidden = layer(hidden)
        return Output(F.cross_entropy(self.lm_head(hidden), labels.flatten()))


@dataclasses.dataclass
class Output:
    loss: torch.Tensor


def toy_training(layout, optimizer):
    config = engine_config(**layout)
    before = copy.deepcopy(config)
    training = Training(steps=2, micro_batches=2, skips_sync="tp" in layout, optimizer=optimizer)
    engine = train_both(Toy(), config, training)
    assert config == before
    runs = []
    engine.model.layers[0].router.register_forward_hook(lambda *_: runs.append(1))
    with Recorder() as recorder:
        engine(**micro_batch("plain", 0)).loss.backward()
        engine.clip_grad_norm_(1.0)
    assert recorder.calls
    assert_hccl_supports(recorder.calls)
    assert len(runs) == 1 + config.recompute
    layer = engine.model.layers[0]
    return [tuple(weight.to_local().shape) for weight in (layer.experts.down_proj, layer.mlp.up_proj.weight)]


@pytest.mark.parametrize(
    ("layout", "optimizer", "shapes"),
    [
        ({"fsdp": 2, "ep": 2}, {"foreach": True}, [(2, 8, 4), (8, 8)]),
        ({"fsdp": 2, "tp": 2, "ep": 2, "efsdp": 2, "recompute": True}, {"foreach": True}, [(2, 4, 4), (4, 8)]),
        ({"fsdp": 4, "ep": 4, "fsdp_plan": FSDPPlanConfig(["*.mlp", "*.experts"])}, {}, [(1, 8, 4), (16, 8)]),
    ],
)
def test_a_plain_torch_model_is_sharded_and_uses_only_collectives_that_hccl_has(layout, optimizer, shapes):
    assert run_on_ranks(4, toy_training, layout, optimizer) == [shapes] * 4


class ListedExperts(nn.Module):
    """The first value of a micro-batch picks one expert, so the ranks pick different ones."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, hidden):
        return self.experts[int(1000 * hidden.detach()[0, 0]) % 3](hidden).view_as(hidden).add_(hidden)


def idle_experts(layout):
    serial = Toy()
    serial.layers = nn.ModuleList(ListedExperts() for _ in range(3))
    engine = ParallelEngine(engine_config(**layout), copy.deepcopy(serial))
    engine(**micro_batch("plain", dist.get_rank())).loss.backward()
    (sum(serial(**micro_batch("plain", rank)).loss for rank in range(2)) / 2).backward()
    assert sum(expert.bias.grad is not None for layer in serial.layers for expert in layer.experts) > 3
    for name, plain in serial.named_parameters():
        expected = torch.zeros_like(plain) if plain.grad is None else plain.grad
        assert_close(engine.model.get_parameter(name).grad, expected, name)


@pytest.mark.parametrize("layout", [{"fsdp": 2}, {"recompute": True}], ids=str)
def test_ranks_may_skip_different_experts_of_a_list(layout):
    run_on_ranks(2, idle_experts, layout)


def test_clipping_takes_float64():
    layer = nn.Linear(4, 1, bias=False, dtype=torch.float64)
    layer.weight.grad = torch.ones_like(layer.weight)
    assert clip_grad_norm(layer, 1.0) == 2
    assert layer.weight.grad[0].tolist() == pytest.approx([0.5] * 4)


def refusals():
    def refused(message, family="qwen3_moe", model=None, call=None, **layout):
        with pytest.raises(ConfigError, match=message):
            engine = MindSpeedParallelEngine(engine_config(**layout), tiny_model(family, **(model or {})))
            engine(**micro_batch("plain", 0), **(call or {}))

    attention = TPPlanConfig(["*.q_proj", "*.k_proj", "*.v_proj"], ["*.o_proj"])
    three_heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    refused("num_attention_heads 3 is not divisible by context_parallel_size 2", model=three_heads, cp=2)
    refused("num_key_value_heads 1 is not divisible by tensor_parallel_size 2", model=three_heads, tp=2)
    refused("number of experts 3 is not divisible by expert_parallel_size 2", model={"num_experts": 3}, ep=2)
    refused("number of ranks 2 is not divisible by fully_shard", fsdp=2, tp=2)
    refused("has no experts", "llama", ep=2)
    refused("Qwen3MoeSparseMoeBlock, which cannot be spread", ep=2, ep_plan=EPPlanConfig(["*.mlp"]))
    refused(r"nearest names are model.layers.\{\*\}.mlp.experts", ep=2, ep_plan=EPPlanConfig(["*.experts", "*.expert"]))
    refused(r"recompute_plan: .* names are model.layers.\{\*\}", recompute=True, recompute_plan=["model.layer.{*}"])
    refused("argument mesh", fsdp_plan=FSDPPlanConfig(apply_modules={"lm_head": {"mesh": None}}))
    refused("in tp_plan.colwise_parallel and in", tp=2, tp_plan=TPPlanConfig(["*_proj"], ["*.o_proj"]))
    refused("but not its k_proj.weight", tp=2, tp_plan=TPPlanConfig(["*.q_proj", "*.v_proj"], ["*.o_proj"]))
    refused("are tied", model={"tie_word_embeddings": True}, tp=2, tp_plan=TPPlanConfig(["lm_head"]))
    refused("but not its sinks", "gpt_oss", tp=2, tp_plan=attention)
    (capped := tiny_model("gemma2")).config._attn_implementation = "sdpa"  # as older transformers build it
    with pytest.raises(ConfigError, match="capped scores, which its sdpa attention leaves out"):
        ParallelEngine(engine_config(cp=2), capped)
    refused("its fused parts", "phi3", {"pad_token_id": 0}, tp=2, tp_plan=TPPlanConfig(["*up_proj"], ["*.down_proj"]))
    refused("depend on the length", model={"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, cp=2)
    refused("a KV cache", cp=2, call={"use_cache": True})
    refused("is_pack needs position_ids", cp=2, cp_plan=CPPlanConfig(is_pack=True))
    refused("quantization_plan cannot be applied", quantization_plan=QuantizeConfig(quant_recipe="int4"))
    refused("need init_device='meta'", model={"device": "meta"})
    with pytest.raises(ConfigError, match="sharded already"):
        ParallelEngine(engine_config(), ParallelEngine(engine_config(), Toy()).model)


def test_what_cannot_work_is_refused_with_the_cause():
    pytest.importorskip("transformers")
    run_on_ranks(2, refusals)
