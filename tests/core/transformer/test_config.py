"""The rule table, as a library user meets it."""

import dataclasses
import warnings

import pytest

from megatron_npu.core.transformer.transformer_config import layer_pattern
from megatron_npu.errors import ConfigError
from tests.models import MOE, tiny_config

OVERLAP = {"moe_alltoall_overlap_comm": True, "ep": 2}
ASYNC = {"moe_permutation_async_comm": True}
SEQ = {"moe_token_dispatcher_type": "alltoall_seq"}
EXTEND = {"moe_tp_extend_ep": True, **ASYNC}
ON_INPUT = {"moe_apply_probs_on_input": True, "moe_router_topk": 1, "moe_router_pre_softmax": True}
WIDTH = "moe_shared_expert_intermediate_size"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gemm_gradient_accumulation_fusion": True, "moe_grouped_gemm": False}, "fusion needs --moe-grouped-gemm"),
        ({**OVERLAP, "moe_grouped_gemm": False}, "comm needs --moe-grouped-gemm"),
        ({**OVERLAP, "moe_token_dispatcher_type": "allgather"}, "needs --moe-token-dispatcher-type alltoall or"),
        ({**OVERLAP, "ep": 1}, "needs --expert-model-parallel-size above 1"),
        ({**OVERLAP, "use_ascend_mc2": True, "tp": 2}, "cannot be combined with --use-ascend-mc2"),
        ({**OVERLAP, **EXTEND}, "cannot be combined with --moe-tp-extend-ep"),
        ({**OVERLAP, **SEQ}, "needs --moe-permutation-async-comm"),
        ({**OVERLAP, **SEQ, **ASYNC, "tp": 2}, "needs --moe-tp-extend-ep"),
        ({"moe_allgather_overlap_comm": True, **ASYNC}, "needs --moe-token-dispatcher-type allgather"),
        ({"moe_tp_extend_ep": True}, "ep needs --moe-permutation-async-comm"),
        ({**EXTEND, "moe_grouped_gemm": False}, "ep needs --moe-grouped-gemm"),
        ({**EXTEND, "moe_expert_capacity_factor": 1.0}, "cannot be combined with --moe-expert-capacity-factor"),
        ({**EXTEND, "tp": 2, "ep": 2, "num_moe_experts": 6}, "--num-experts 6 is not divisible by the TP x EP"),
        ({"moe_zero_memory": "level0"}, "needs --moe-alltoall-overlap-comm"),
        ({**OVERLAP, "moe_zero_memory_num_layers": 1}, "needs --moe-zero-memory level0 or level1"),
        ({**OVERLAP, "moe_zero_memory": "level1", "moe_zero_memory_num_layers": 3}, "that many layers"),
        ({"n_shared_experts": 1, WIDTH: 12}, "that many times"),
        ({**OVERLAP, **SEQ, **ASYNC, "n_shared_experts": 1, WIDTH: 12}, "that many times"),
        ({**SEQ, WIDTH: 8, "moe_shared_expert_overlap": True}, "needs --moe-token-dispatcher-type alltoall;"),
        ({WIDTH: 0}, "is 0; use 1 or more"),
        ({"add_bias_linear": True, **ON_INPUT}, "needs --disable-bias-linear"),
        ({"ep": 2, "num_moe_experts": None}, "needs --num-experts"),
        ({**SEQ, "tp": 2, "etp": 1}, "equal to --tensor-model-parallel-size"),
        ({"tp": 2, "moe_ffn_hidden_size": 7}, "--moe-ffn-hidden-size 7 is not divisible"),
        ({"moe_router_enable_expert_bias": True}, "needs --moe-router-score-function sigmoid"),
        ({"moe_router_topk": 1}, "needs --moe-router-pre-softmax"),
        ({"moe_router_topk": 5}, "more than --num-experts"),
        ({"moe_router_group_topk": 1}, "needs --moe-router-num-groups"),
        ({"moe_router_num_groups": 4, "moe_router_group_topk": 1}, "at least 2 experts"),
        ({"moe_pad_expert_input_to_capacity": True}, "needs --moe-expert-capacity-factor"),
        ({"moe_router_load_balancing_type": "sinkhorn"}, "use one of aux_loss, seq_aux_loss, none"),
        ({"moe_expert_capacity_factor": 0.0}, "would drop every token"),
        ({"fp32_residual_connection": True}, "not supported; leave it at False"),
        ({"moe_layer_freq": [1]}, "2 zeros and ones"),
    ],
)
def test_a_broken_rule_is_named_alone(settings, message):
    with pytest.raises(ConfigError, match=message) as caught:
        tiny_config(**{**MOE, **settings})
    assert len(caught.value.problems) == 1


def test_all_broken_rules_are_reported_together():
    with pytest.raises(ConfigError) as caught:
        tiny_config(moe_alltoall_overlap_comm=True, gemm_gradient_accumulation_fusion=True, num_attention_heads=3)
    assert len(caught.value.problems) == 6


def test_overlap_turns_on_the_shared_experts_overlap_and_derives_their_count():
    with pytest.warns(UserWarning, match="turns on --moe-shared-expert-overlap"):
        config = tiny_config(**MOE, **OVERLAP, **{WIDTH: 20})
    assert config.moe_shared_expert_overlap and config.features.n_shared_experts == 2
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert dataclasses.replace(config, **{WIDTH: 4}).features.n_shared_experts == 0
        assert not tiny_config(**{**MOE, **SEQ}, **OVERLAP, **ASYNC, n_shared_experts=1).moe_shared_expert_overlap
    assert getattr(tiny_config(**MOE, n_shared_experts=3), WIDTH) == 24


@pytest.mark.parametrize(
    ("settings", "kinds"),
    [
        ({"moe_layer_freq": 2}, [1, 0, 1, 0]),
        ({"moe_layer_freq": layer_pattern("[0]*1+([1,0]+[1])")}, [0, 1, 0, 1]),
        ({"moe_layer_freq": -1, "first_k_dense_replace": -1}, [1, 1, 1, 1]),
        ({"moe_layer_freq": 2, "first_k_dense_replace": 1}, [0, 0, 1, 0]),
    ],
)
def test_which_layers_are_moe(settings, kinds):
    assert list(map(tiny_config(**MOE, num_layers=4, **settings).is_moe_layer, range(4))) == kinds
