"""Outputs and gradients recorded from Megatron Core 0.12.1."""

import json

import pytest
import torch.nn.functional as F
from safetensors.torch import load_file

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.models.gpt import GPTModel, gpt_layer_specs
from megatron_npu.core.transformer import transformer_config
from tests.models import assert_close
from tests.reference import under

CASES = ["dense_gpt", "dense_gqa_rope", "moe_softmax_aux", "moe_grouped", "moe_capacity", "moe_sigmoid_groups"]
CASES += ["mla", "mla_moe_mtp"]


@pytest.mark.parametrize("name", [*(f"models/{case}" for case in CASES), "checkpoint/checkpoint_moe"])
def test_recorded_case(reference_dir, name):
    path = reference_dir / f"{name}.json"
    case = json.loads(path.read_text())
    tensors = load_file(path.parent / case["tensors"])
    config_class, make_spec = (
        getattr(transformer_config, case["config_class"]),
        getattr(gpt_layer_specs, case["spec_function"]),
    )
    config = config_class(**{**case["config"], "activation_func": getattr(F, case["config"]["activation_func"])})
    spec = make_spec(*([config] if "block" in case["spec_function"] else []), **case["spec"])
    model = GPTModel(config, spec, **case["model"], mtp_block_spec=gpt_layer_specs.get_gpt_mtp_block_spec(config, spec))
    if "checkpoint" in case:
        request = {"model": model.sharded_state_dict()}
        model.load_state_dict(dist_checkpointing.load(request, path.parent / case["checkpoint"])["model"])
    else:
        model.load_state_dict(under("state/", tensors))

    inputs = under("input/", tensors)
    given = inputs["tokens"], inputs["position_ids"], inputs["attention_mask"]
    losses = model(*given, labels=inputs["labels"], loss_mask=inputs["loss_mask"])
    ((losses * inputs["loss_mask"]).sum() / inputs["loss_mask"].sum()).backward()

    assert_close(losses, tensors["output/per_token_loss"], "the loss", 1e-4)
    grads = under("grad/", tensors)
    assert set(grads) == set(dict(model.named_parameters()))
    for key, param in model.named_parameters():
        assert_close(param.grad, grads[key], key, 1e-4)
