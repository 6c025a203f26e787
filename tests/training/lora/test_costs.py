"""What LoRA holds, computes and sends, by count; and the library's interface."""

import pytest
import torch

from megatron_npu.core.lora import LoraConfig, adapters_off, apply_lora
from megatron_npu.errors import ConfigError
from megatron_npu.training import gpt
from megatron_npu.training.initialize import initialize_megatron
from tests.counting import kept_for_backward
from tests.launcher import run_on_ranks
from tests.tools.plan import test_memory
from tests.tools.plan.launches import plan
from tests.training.commands import EP, FAST, MOE, OVERLAP, TP
from tests.training.hugging_face.models import TOKENS, refusal
from tests.training.lora.runs import LORA, PP, loaded_engine

WIDE = f"{MOE} --hidden-size 64 --moe-shared-expert-intermediate-size 16 --moe-ffn-hidden-size 24"


class _Shapes(torch.utils._python_dispatch.TorchDispatchMode):
    """Those of the results of all matmuls."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if "mm" in function.overloadpacket.__name__:
            self.seen.add(tuple(sorted(result.shape[-2:])))
        return result


def _costs(flags):
    engine = loaded_engine(f"{flags} --seq-length 1 --micro-batch-size 1 --global-batch-size 2")
    (model,) = engine.model
    with _Shapes() as shapes:
        engine.compute_gradients()
    trained = sum(-(-x.numel() // 64) * 64 for name, x in model.named_parameters() if ".lora" in name)
    buffers = sum(buffer.grads.numel() for buffer in model.flat_buffers)
    others = [name for name, x in model.named_parameters() if hasattr(x, "main_grad") != (".lora" in name)]
    # With two tokens, only a weight's gradient is larger than the rank along both axes.
    return {shape for shape in shapes.seen if shape[0] > 4}, trained, buffers, others, engine.optimizer.held_bytes()


@pytest.mark.parametrize("more", ["", FAST, f"{OVERLAP} {EP}"])
def test_frozen_weights_have_no_gradient_buffer_master_copy_or_gradient_matmul(more):
    ranks = 2 if EP in more else 1
    for wide_products, trained, buffers, others, held in run_on_ranks(ranks, _costs, f"{WIDE} {LORA} --bf16 {more}"):
        assert not wide_products and not others and buffers == trained
        assert held == (trained * 3 * 4, 0)  # a master and two moments
    assert run_on_ranks(ranks, _costs, f"{WIDE} {more}")[0][0]


def _as_a_library():
    initialize_megatron(argv=f"{WIDE} --moe-grouped-gemm --no-gradient-accumulation-fusion".split())

    def kept(model):
        with kept_for_backward(model) as sizes:
            model(TOKENS, None, None, labels=TOKENS).sum().backward()
        return sum(sizes.values())

    model, first = gpt.model_provider(), gpt.model_provider()
    expected, kept_for_all = model(TOKENS, None, None), kept(model)
    apply_lora(first, config := LoraConfig(["layers.0.self_attention.linear_qkv"], lora_r=2))
    apply_lora([model], LoraConfig(["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"], lora_r=2))
    assert torch.equal(model(TOKENS, None, None), expected)
    stream = TOKENS.numel() * 64 * 4
    # In each layer: the experts' rows (top 2), and the normed inputs of the MLP and, in the second, of attention.
    assert kept(first) <= kept(model) - 7 * stream and kept(model) < kept_for_all

    torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.01).step()
    with pytest.raises(KeyError), adapters_off(model):
        with adapters_off(model):
            pass
        assert torch.equal(model(TOKENS, None, None), expected)
        raise KeyError
    assert not torch.allclose(model(TOKENS, None, None), expected)
    with pytest.raises(ConfigError, match="apply LoRA once"):
        apply_lora(model, config)
    with pytest.raises(ConfigError, match="'qkv', which is the end of no"):
        apply_lora(gpt.model_provider(), LoraConfig(["qkv"]))
    layer = (model := gpt.model_provider()).decoder.layers[0].self_attention.linear_proj
    layer.forward = lambda x: (x @ layer.weight.T, None)
    apply_lora(model, LoraConfig(["linear_proj"]))
    with pytest.raises(ConfigError, match="does not apply its LoRA adapter"):
        model(TOKENS, None, None)


def test_the_library_adapts_a_model_switches_its_adapters_off_and_keeps_only_their_inputs():
    run_on_ranks(1, _as_a_library)


def test_plan_sizes_a_lora_launch(capsys):
    flags = f"{test_memory.QWEN} {LORA} {TP} {PP} --moe-ffn-hidden-size 128"
    test_memory.test_memory_and_traffic_are_those_of_a_real_run(capsys, 4, flags)
    report = plan(capsys, f"--world-size 4 {flags} --lora-load nowhere --load nothing")
    assert report["adapter_parameters"] == 4 * 4 * (64 + 128 + 64 + 64 + 8 * (64 + 256 + 128 + 64))
    assert report["parameters"] == plan(capsys, f"--world-size 4 {flags.replace(LORA, '')}")["parameters"]
    assert "end of no linear layer" in refusal("plan", *flags.split(), "--lora-target-modules", "qkv")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["dense", "dense-tp", "moe-bf16", "moe-short", "moe-overlap", "latent-tp-pp"])
def test_plan_sizes_other_lora_launches(case, capsys):
    world_size, flags = test_memory.WIDE[case]
    flags = flags.replace("--mtp-num-layers 1", "")  # whose traffic between TP ranks `plan` knows only roughly
    test_memory.test_memory_and_traffic_are_those_of_a_real_run(capsys, world_size, f"{flags} {LORA}")
