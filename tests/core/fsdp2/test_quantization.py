"""MXFP8 in the engine: against the reference, across layouts, and on stand-ins for Ascend's kernels."""

import random

import pytest
import torch
from torch import nn

from megatron_npu.core import device
from megatron_npu.core.fsdp2 import ParallelEngine, ParallelEngineConfig, ParallelState, QuantizeConfig
from megatron_npu.core.fsdp2.expert_parallel import apply_expert_parallel
from megatron_npu.core.fsdp2.quantization import MXLinear, apply_quantization
from megatron_npu.core.ops import mxfp8
from megatron_npu.errors import ConfigError
from tests.core.fsdp2 import mx_reference
from tests.core.fsdp2.engine_cases import tiny_model
from tests.core.fsdp2.test_mxfp8 import check_grouped_products
from tests.core.ops.npu import mx_kernels
from tests.core.ops.npu.harness import each_wheel, stand_in_npu
from tests.launcher import run_on_ranks
from tests.training.commands import logged_steps
from tests.training.engines.fsdp2.commands import WORDS, fsdp2_on, write_model
from tests.training.fp8.test_layers import ReferenceLinear


def check_linear(format_name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(40, 72))
    line, layer = apply_quantization(model, QuantizeConfig(format_name, "mxfp8")), model[0]
    x, grad = torch.randn(3, 15, 40, requires_grad=True), torch.randn(3, 15, 72)
    (output := model(x)).backward(grad)
    products = mx_reference.linear_products(x.flatten(0, 1), layer.weight, grad.flatten(0, 1), format_name)
    found = (output - layer.bias).flatten(0, 1), x.grad.flatten(0, 1), layer.weight.grad, layer.bias.grad
    torch.testing.assert_close(found, (*products, grad.sum((0, 1))), check_dtype=False, atol=1e-5, rtol=1e-5)
    return line


@pytest.mark.parametrize("format_name", mxfp8.FORMATS)
def test_a_linear_layer_equals_the_reference(format_name):
    assert "emulated" in check_linear(format_name)


def test_patterns_choose_the_layers():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3)))
    names = list(model.state_dict())
    apply_quantization(model, QuantizeConfig(None, "mxfp8", 32, ["0", "2"], ["2.1"]))
    assert [name for name, module in model.named_modules() if isinstance(module, MXLinear)] == ["0.0", "0.1", "2.0"]
    assert list(model.state_dict()) == names


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"quant_recipe": "delayed"}, "'delayed', which is not supported"),
        ({"quant_format": "HIF8"}, "'HIF8', for which no block rule is published"),
        ({"block_size": 64}, "only 32"),
        ({"converters": ["quantize.linear"]}, "use quantize.linear.mx"),
        ({"converters": ["quantize.moe.mx"]}, "covers no linear layer and no experts"),
        ({"quant_apply_modules": ["head"]}, "matches no module"),
    ],
)
def test_other_plans_are_refused_by_name(plan, message):
    with pytest.raises(ConfigError, match=message):
        apply_quantization(nn.Sequential(nn.Linear(2, 2)), QuantizeConfig(**{"quant_recipe": "mxfp8"} | plan))


def loss_and_gradients(layout, recipe="mxfp8", head_dim=32):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": head_dim}
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.Qwen3MoeConfig(vocab_size=50, num_hidden_layers=1, initializer_range=0.2, **sizes, **experts)
    model, ids = transformers.Qwen3MoeForCausalLM(config), torch.randint(50, (2, 24))
    try:
        engine = ParallelEngine(ParallelEngineConfig(**layout, quantization_plan=QuantizeConfig(None, recipe)), model)
    except ConfigError as error:
        return str(error)
    (loss := engine(input_ids=ids, labels=ids).loss).backward()
    return {"loss": loss.detach()} | {name: param.grad.full_tensor() for name, param in model.named_parameters()}


def test_tensor_and_expert_parallelism_keep_the_quantised_result():
    pytest.importorskip("transformers")
    (serial,), (plain,) = (run_on_ranks(1, loss_and_gradients, {}, recipe) for recipe in ("mxfp8", None))
    layout = {"tensor_parallel_size": 2, "expert_parallel_size": 2, "recompute": True}
    for name, found in run_on_ranks(2, loss_and_gradients, layout)[0].items():
        quantisation_error = (plain[name] - serial[name]).norm()
        assert (found - serial[name]).norm() < 0.05 * quantisation_error < 0.03 * serial[name].norm(), name
    assert (
        "16 features of model.layers.0.self_attn.q_proj" in run_on_ranks(2, loss_and_gradients, layout, head_dim=16)[0]
    )


def check_biased_experts():
    torch.manual_seed(0)
    model = tiny_model("gpt_oss")
    original = model.model.layers[0].mlp.experts
    whole = {name: torch.nn.init.normal_(x, std=0.3).detach().clone() for name, x in original.named_parameters()}
    whole = {name: x.requires_grad_() for name, x in whole.items()}
    config = ParallelEngineConfig(quantization_plan=QuantizeConfig("HYBRID", "mxfp8"))
    apply_expert_parallel(model, config, ParallelState(config))
    apply_quantization(model, config.quantization_plan)
    experts, (x, grad) = model.model.layers[0].mlp.experts, torch.randn(2, 40, model.config.hidden_size)
    x, probs, counts = x.requires_grad_(), torch.rand(40, 1, requires_grad=True), [35, 0, 1, 4]
    found, outputs = experts(x, torch.arange(4).repeat_interleave(torch.tensor(counts))[:, None], probs), []
    for expert, (rows, weights) in enumerate(zip(x.split(counts), probs.split(counts), strict=True)):
        if len(rows):
            own = {name: stack[expert] for name, stack in whole.items()}
            hidden = ReferenceLinear.apply(rows, own["gate_up_proj"].T, True) + own["gate_up_proj_bias"]
            product = ReferenceLinear.apply(original._apply_gate(hidden) * weights, own["down_proj"].T, True)
            outputs.append(product + weights * own["down_proj_bias"])
    torch.testing.assert_close(found, expected := torch.cat(outputs), atol=1e-4, rtol=1e-4)
    ours = torch.autograd.grad(found, (x, probs, *map(experts.get_parameter, whole)), grad)
    theirs = torch.autograd.grad(expected, (x, probs, *whole.values()), grad)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_gpt_oss_experts_are_quantised_and_their_biases_are_not():
    pytest.importorskip("transformers")
    run_on_ranks(1, check_biased_experts)


@each_wheel
def test_the_calls_fit_torch_npu_and_only_a_950_gets_them(wheel, monkeypatch):
    with stand_in_npu(wheel, mx_kernels.KERNELS) as npu:
        monkeypatch.setattr(device, "device_name", lambda: "Ascend910B3")
        assert "emulated" in check_linear("HYBRID") and not npu.calls
        monkeypatch.setattr(device, "device_name", lambda: "Ascend950PR_9599")
        assert "emulated" not in check_linear("HYBRID") and npu.calls["npu_quant_matmul"] == 3
        npu.calls.clear()
        for transposed in (False, True):
            check_grouped_products("HYBRID", [70, 0, 5, 33], torch.bfloat16, transposed)
        products = {"npu_grouped_matmul": 4, "npu_add_quant_gmm_": 4}  # one call each, for all experts
        assert npu.calls == {**products, "npu_dynamic_mx_quant": 8, "npu_grouped_dynamic_mx_quant": 8}


@pytest.mark.slow
def test_100_steps_end_within_2_percent_of_bf16(tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "output_router_logits": True, "router_aux_loss_coef": 0.01}
    folder, draw = write_model(tmp_path / "model", "qwen3_moe", **sizes, initializer_range=0.02), random.Random(0)
    # A chain in which each word has four successors, so that there is something to learn, and a floor under the loss.
    successors, words = {word: draw.sample(WORDS, 4) for word in WORDS}, ["w0"]
    while len(words) < 60_000:
        words.append(draw.choice(successors[words[-1]]))
    (tmp_path / "text.txt").write_text("\n".join(" ".join(words[at : at + 500]) for at in range(0, len(words), 500)))
    flags = """--training.stage pt --parallel.param_dtype bf16 --training.max_steps 100 --training.lr 3e-3
        --data.cutoff_len 64 --training.per_device_train_batch_size 8 --training.save_hf_weights false"""
    quantised = "--model.quant_recipe mxfp8 --model.converters quantize.linear.mx quantize.moe.mx --model.quant_format"
    ends = {}
    for name, more in {"bf16": "", **{name: f"{quantised} {name}" for name in mxfp8.FORMATS}}.items():
        log = fsdp2_on(1, folder, tmp_path / "text.txt", tmp_path / name, f"{flags} {more}", timeout=900)
        steps = logged_steps(log)
        ends[name] = sum(steps[step]["lm loss"] for step in range(91, 101)) / 10
        assert ends[name] < 0.6 * steps[1]["lm loss"] and ("2 sets of experts, emulated" in log) == bool(more)
    print(ends)
    assert len(set(ends.values())) == 4 and ends == pytest.approx(dict.fromkeys(ends, ends["bf16"]), rel=0.02)
