"""What moves to the host and when, and how much is left on the device."""

import contextlib
import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch

from megatron_npu.core import device
from megatron_npu.core.tensor_parallel import CheckpointWithoutOutput
from megatron_npu.core.tensor_parallel.offload import Offload
from megatron_npu.core.tensor_parallel.saved_tensors import offloading, recomputed_when_needed, saved_by
from tests.core.transformer.memory.copies import late_copies
from tests.models import MLA, MOE, VOCABULARY, randomize, tiny_config, tiny_gpt
from tests.tools.plan.measuring import Meter

LAYERS, ROWS = 4, 32
TOKENS = torch.randint(VOCABULARY, (ROWS, 8), generator=torch.Generator().manual_seed(0))
STREAM = TOKENS.numel() * 16 * 4  # the bytes that pass from layer to layer
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
EXPERTS = {**MOE, "moe_z_loss_coeff": None}


def model_with(**settings):
    config = tiny_config(**{"num_layers": LAYERS, "offload_min_bytes": 1024, **settings})
    randomize([model := tiny_gpt(config)])
    return model


def loss_of(model):
    return model(TOKENS, None, None, labels=TOKENS).sum()


def offloading_of(*modules):
    return {"fine_grained_activation_offloading": True, "offload_modules": list(modules)}


def held_by_a_pass(model):
    """The device's bytes after a forward pass."""
    with late_copies(), Meter() as meter:
        loss = loss_of(model)
    assert loss.requires_grad
    return meter.now


@pytest.mark.parametrize(
    ("base", "moved"),
    [
        ({}, {"swap_attention": True}),
        (EXPERTS, {"swap_attention": True, "swap_modules": ["input_norm,self_attention", "pre_mlp_layernorm,mlp"]}),
        (FULL, {"swap_layer_input": True}),
        (MLA, {"mla_swap_core_attn_out": True}),
        (EXPERTS, offloading_of("expert_fc1", "moe_act")),
        ({**EXPERTS, "moe_grouped_gemm": False, "recompute_activation_function": True}, offloading_of("moe_act")),
        ({"recompute_norm": True}, offloading_of("attn_norm", "mlp_norm")),
    ],
    ids=lambda settings: " ".join(list(settings)[-1:]),
)
def test_at_most_two_layers_worth_is_left_on_the_device(base, moved):
    model, passes = model_with(**base, **moved), 3
    with late_copies() as copies:
        losses = [loss_of(model) for _ in range(passes - 1)]
        losses.pop(0).backward()
        losses.append(loss_of(model))
        while losses:
            losses.pop(0).backward()
    layer = copies.stored / passes / LAYERS
    assert layer >= STREAM and not copies.on_host
    assert copies.most_on_device <= 2 * layer + STREAM  # the caller holds the first layer's input
    saved = held_by_a_pass(model_with(**base)) - held_by_a_pass(model)
    assert saved == pytest.approx((LAYERS - 1) * layer, rel=0.03)


def test_the_named_tensors_alone_move():
    def moved(**settings):
        with late_copies() as copies:
            loss_of(model_with(**settings))
        return copies.stored / LAYERS / STREAM

    assert moved(**FULL, swap_layer_input=True) == moved(**FULL, swap_attention=True) == 1
    assert moved(**MLA, mla_swap_core_attn_out=True) == 4 * 5 / 16
    assert moved(**EXPERTS, **offloading_of("expert_fc1")) == 2
    assert moved(**EXPERTS, moe_router_topk=3, **offloading_of("moe_act")) == 3
    assert moved(swap_attention=True, offload_min_bytes=512 * 1024) == 0


def test_recomputed_norms_keep_neither_output():
    for base in ({}, {**EXPERTS, "n_shared_experts": 1}, {**MLA, "normalization": "LayerNorm"}):
        held = held_by_a_pass(model_with(**base, recompute_norm=True, recompute_norm_num_layers=3))
        assert held_by_a_pass(model_with(**base)) - held == pytest.approx(3 * 2 * STREAM, rel=0.01)


def test_tensors_leave_when_their_part_ends_and_start_back_a_layer_ahead():
    model = model_with(swap_attention=True, num_layers=3)

    def events_of(work):
        copies.events.clear()
        work()
        return " ".join(event for event, _ in itertools.groupby(copies.events))

    with late_copies() as copies:
        for number, layer in enumerate(model.decoder.layers):
            layer.mlp.register_forward_pre_hook(lambda *_, name=f"F{number}": copies.events.append(name))
            for name, linear in (("mlp", layer.mlp.linear_fc2), ("qkv", layer.self_attention.linear_qkv)):
                linear.weight.register_hook(lambda _, name=f"{name}{number}": copies.events.append(name))
        losses = [loss_of(model)]
        assert events_of(lambda: losses.append(loss_of(model))) == "store F0 store F1 store F2"
        # The latest pass's last layer has not left yet. An older pass's comes back when its gradient arrives.
        assert events_of(losses.pop().backward) == "mlp2 fetch qkv2 mlp1 fetch qkv1 mlp0 qkv0"
        assert copies.fetched == copies.stored / 3
        assert events_of(losses.pop().backward) == "fetch mlp2 fetch qkv2 mlp1 fetch qkv1 mlp0 qkv0"


def test_what_is_recomputed_in_backward_stays_on_the_device():
    with late_copies() as copies:
        loss_of(model_with(**FULL, swap_attention=True)).backward()
    assert copies.stored == LAYERS * STREAM


def test_passes_may_end_in_any_order_or_never():
    def gradients(**settings):
        model = model_with(**settings, num_layers=3)
        losses = [model(rows, None, None, labels=rows).sum() for rows in TOKENS.chunk(4)]
        losses[1].backward(retain_graph=True)
        losses.append(loss_of(model))
        for index in (3, 4, 1, 0):
            losses[index].backward()
        return [param.grad for param in model.parameters()]

    with late_copies() as copies:
        actual = gradients(swap_attention=True, offload_min_bytes=0)
    gc.collect()
    assert copies.fetched and not copies.on_host
    assert all(map(torch.equal, actual, gradients()))


def test_evaluation_moves_nothing():
    with late_copies() as copies, torch.no_grad():
        loss_of(model_with(swap_attention=True).eval())
    assert not copies.events


@contextlib.contextmanager
def moving_all(module):
    """A layer that offloads all that it saves, and then the end of the next layer."""
    with offloading(Offload(module, 0, None), ["all"]), saved_by("all"):
        yield
    Offload(module, 0, None).finish()


def test_views_share_one_copy_and_weights_have_none():
    flat, layer = torch.randn(1000), torch.nn.Linear(6, 4, bias=False)
    layer.weight.data = flat[8:32].view(4, 6)
    x = torch.randn(5, 12, requires_grad=True)

    def compute():
        left, right = (2 * x).chunk(2, 1)
        return (layer(left) + right @ layer.weight.detach().t()).sum() + (left.t() * right.t()).sum()

    with late_copies() as copies:
        with moving_all(layer):
            loss = compute()
        actual = torch.autograd.grad(loss, (x, layer.weight))
    assert copies.stored == copies.fetched == x.nbytes
    assert all(map(torch.equal, actual, torch.autograd.grad(compute(), (x, layer.weight))))


def test_memory_that_is_saved_again_after_a_change_is_copied_again():
    x, weight = torch.randn(8), torch.randn(8, requires_grad=True)
    expected = 2 * x
    with late_copies():
        with moving_all(torch.nn.Module()):
            unused = x * weight
        with moving_all(torch.nn.Module()):
            loss = (x.mul_(2) * weight).sum()
        del x
        loss.backward()
    assert unused.requires_grad and torch.equal(weight.grad, expected)


def test_the_input_of_a_stage_does_not_move():
    with late_copies() as copies, moving_all(torch.nn.Module()):
        loss = torch.randn(8, requires_grad=True).square()
    assert loss.requires_grad and not copies.stored


def test_what_another_holds_is_not_fetched_a_second_time():
    table, x = torch.randn(8), torch.randn(8, requires_grad=True)
    with late_copies() as copies:
        with moving_all(torch.nn.Module()):
            loss = (x * table).sum()
        loss.backward()
    assert copies.stored and not copies.fetched and torch.equal(x.grad, table)


def test_an_output_that_a_program_discards_is_left_alone():
    x, keeper = torch.randn(8, requires_grad=True), CheckpointWithoutOutput()
    with late_copies():
        with moving_all(torch.nn.Module()):
            y = keeper.checkpoint(torch.sin, x).square()
            keeper.discard_output_and_register_recompute(y)
        y.sum().backward()
    torch.testing.assert_close(x.grad, (2 * x).sin())


@pytest.mark.parametrize("least_bytes", [0, 2**20], ids=["moved", "kept"])
def test_a_saved_tensor_that_is_changed_in_place_is_refused_as_without_offload(least_bytes):
    with late_copies():
        with offloading(Offload(torch.nn.Module(), least_bytes, None), ["all"]), saved_by("all"):
            loss = (y := 2 * torch.randn(8, requires_grad=True)).square().sum()
        y.add_(1)
        del y
        Offload(torch.nn.Module(), 0, None).finish()
        with pytest.raises(RuntimeError, match="changed in place"):
            loss.backward()


def test_an_output_that_is_changed_before_its_use_is_kept_and_not_recomputed():
    x, weight = torch.randn(8), torch.randn(8, requires_grad=True)
    with recomputed_when_needed(y := x.sin(), torch.sin, x):
        loss = (y.mul_(3) * weight).sum()
    loss.backward()
    assert torch.equal(weight.grad, 3 * x.sin())


def test_full_recompute_follows_a_config_and_layers_that_are_changed_after_the_build():
    model = model_with(num_layers=2)
    model.decoder.layers.append(model_with(num_layers=1).decoder.layers[0])
    vars(model.config).update(FULL)
    assert held_by_a_pass(model) == held_by_a_pass(model_with(**FULL, num_layers=3))


def test_copies_to_the_host_and_back_do_not_queue_behind_each_other():
    runtime = mock.MagicMock(**{"Stream.side_effect": mock.MagicMock})
    host, other, place = (mock.MagicMock(is_cpu=is_cpu) for is_cpu in (True, False, False))
    with mock.patch.multiple(device, _runtime=lambda: runtime, current_device=lambda: place):
        for ends in ((host, other), (other, host), (host, other)):
            device.SideCopy(*ends)
    out, back, out_again = (call.args[0] for call in runtime.stream.call_args_list)
    assert out is out_again is not back


@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_side_copy_is_ordered_against_the_stream_that_computes(is_awaited):
    runtime, target = mock.MagicMock(), mock.MagicMock(is_cpu=False)
    runtime.attach_mock(target.copy_, "copy_")
    compute, side, source = runtime.current_stream.return_value, runtime.side, torch.zeros(1)
    with mock.patch.multiple(device, _runtime=lambda: runtime, _side_stream=lambda *_: side):
        copy = device.SideCopy(target, source.clone())
    held = weakref.ref(target.copy_.call_args.args[0])
    assert target.copy_.call_args.kwargs == {"non_blocking": True}
    names = [name for name, *_ in runtime.mock_calls]
    inside = ["stream", "stream().__enter__", "copy_", "stream().__exit__"]
    assert names == ["current_stream", "side.wait_stream", *inside, "side.record_event"]
    side.wait_stream.assert_called_once_with(compute)
    runtime.stream.assert_called_once_with(side)
    runtime.reset_mock()
    gc.collect()
    assert held() is not None
    if is_awaited:
        copy.wait()
    del copy
    compute.wait_event.assert_called_once_with(side.record_event.return_value)
