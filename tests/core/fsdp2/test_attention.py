"""Windows, sinks and caps of transformers' models in core's attention, alone and round a ring."""

from unittest import mock

import pytest
import torch

from megatron_npu.core.fsdp2 import masks
from megatron_npu.core.fsdp2.kernels import use_fused_attention
from tests.core.fsdp2.engine_cases import Training, engine_config, tiny_model, train_both
from tests.launcher import run_on_ranks

pytest.importorskip("transformers")

MODELS = {
    "mixtral": {"sliding_window": 3, "num_attention_heads": 3, "num_key_value_heads": 1},
    "gpt_oss": {},
    "gemma2": {"sliding_window": 4, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
}
LAYOUTS = {"fused": {"fsdp": 2, "use_flash_attn": True}, "ring": {"fsdp": 2, "cp": 2, "context_parallel_type": "ring"}}
QUICK = {("mixtral", "fused", "packed"), ("gpt_oss", "fused", "padded"), ("gemma2", "ring", "packed")}


def without_a_square_mask(family, layout, kind):
    serial = tiny_model(family, **MODELS[family])
    with mock.patch.object(masks, "_square_mask", side_effect=AssertionError("a square mask was built")):
        engine = train_both(serial, engine_config(**LAYOUTS[layout]), Training(kind=kind, length=9))
    assert engine.model.config._attn_implementation.startswith("megatron_npu")


@pytest.mark.parametrize(
    "case",
    [
        pytest.param((family, layout, kind), marks=() if (family, layout, kind) in QUICK else pytest.mark.slow)
        for family in MODELS
        for layout in LAYOUTS
        # In Gemma's eager attention, padding on the left, which may see nothing, averages all values instead.
        for kind in ("plain" if family == "gemma2" else "padded", "packed")
    ],
    ids="-".join,
)
def test_training_equals_transformers_own_attention(case):
    run_on_ranks(2, without_a_square_mask, *case)


@pytest.mark.parametrize("family", ["gpt_oss", "gemma2"])
def test_a_users_mask_may_add_a_bias(family):
    model, tokens = tiny_model(family, **MODELS[family]), torch.arange(6)[None]
    bias = torch.randn(1, 1, 6, 6) + torch.full((6, 6), -1e9).triu(1)
    expected = model(tokens, attention_mask=bias).logits
    use_fused_attention(model)
    assert model.config._attn_implementation == "megatron_npu_blocks"
    assert torch.equal(model(tokens, attention_mask=bias).logits, expected)


def test_a_model_that_reads_its_mask_gets_it_written_out():
    whole = torch.ones(1, 1, 3, 3, dtype=torch.bool).tril()
    mask = masks.CausalMask({}, lambda: whole)
    assert mask.shape == whole.shape and torch.equal(torch.where(mask, 1, 0), whole.long())
    assert torch.equal(mask[0] | ~mask, torch.ones_like(whole))
