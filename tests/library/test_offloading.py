"""Offloading frees all the memory, refuses what would need it, and changes no bit of training."""

import gc

import pytest
import torch

from megatron_npu import library
from megatron_npu.core import device
from megatron_npu.core.distributed import DistributedDataParallelConfig
from megatron_npu.core.lora import LoraConfig
from megatron_npu.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron_npu.errors import ConfigError
from tests.launcher import run_on_ranks
from tests.library.setups import assert_identical, own_share, random_sequences, saved_model, use_layout

slow = pytest.mark.slow
BF16 = {"dtype": torch.bfloat16}
OVERLAP = {"ddp_config": DistributedDataParallelConfig(True, True, 500, True, True)}
SETUPS = [
    ({"ep": 2}, OVERLAP | BF16 | {"optimizer_selection": "fused_ema_adamw"}, {}),
    ({"pp": 2}, {"lora": LoraConfig(["linear_qkv", "linear_fc1"], 2)}, {}),
    ({"tp": 2}, {"ddp_config": DistributedDataParallelConfig()}, "torch"),
    pytest.param({"tp": 2, "ep": 2, "etp": 1}, BF16 | {"reuse_fp32_param": True}, {"optimizer": "muon"}, marks=slow),
    pytest.param({"cp": 2}, BF16 | {"swap_optimizer": True, "o2_gradient": True}, {}, marks=slow),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    saved_model("deepseek_v3", folder := tmp_path_factory.mktemp("model"))
    return folder


def live_tensors():
    gc.collect()
    return {id(each): each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)}


def device_bytes(earlier):
    """Of the tensors made since, without the copies on the host, which on a CPU are on the same device."""
    tensors = [each for key, each in live_tensors().items() if key not in earlier]
    storages = {each.untyped_storage() for each in tensors if each.device == device.current_device()}
    copies = {piece.untyped_storage() for each in storages for piece in getattr(each, "host_copy", (0, ()))[1]}
    return sum(each.nbytes() for each in storages - copies)


def train(layout, folder, options, optimizer_options, between):
    use_layout(layout)
    model = library.build_model(folder, moe_router_bias_update_rate=0.01, **options)
    if optimizer_options == "torch":
        optimizer = torch.optim.AdamW(model[0].parameters(), 1e-2)
    else:
        optimizer = library.build_optimizer(model, 1e-2, **optimizer_options)
    losses = []
    for step in range(3):
        sequences = own_share(random_sequences([7, 12, 5], step))
        losses.append(library.compute_gradients(model, sequences, 2, lambda batch: -torch.cat(batch.log_probs).sum()))
        between(model, optimizer)
        optimizer.step()
        between(model, optimizer, discard_gradients=True)
    return losses, dict(library.stream_weights(model))


def check_training(layout, folder, options, optimizer_options):
    @torch.inference_mode()
    def there_and_back(model, optimizer, **how):
        library.offload(model, optimizer, weights=False, **how)
        library.offload(model, optimizer)
        library.restore(model, gradients=False)
        library.token_log_probs(model, [[1, 2]])
        library.restore(model, optimizer)

    expected = train(layout, folder, options, optimizer_options, lambda *_, **__: None)
    losses, weights = train(layout, folder, options, optimizer_options, there_and_back)
    assert losses == expected[0] and len(set(losses)) == 3
    assert_identical(weights, expected[1])


@pytest.mark.parametrize(("layout", "options", "optimizer_options"), SETUPS)
def test_training_goes_on_bit_identically(folder, layout, options, optimizer_options):
    run_on_ranks(2, check_training, layout, folder, options, optimizer_options)


def check_memory_and_refusals(folder):
    use_layout({"pp": 2})
    model_parallel_cuda_manual_seed(0)  # now, since the states of the random streams are tensors on the host
    earlier = live_tensors()  # other tests have left these on this rank
    model, sequences = library.build_model(folder, dtype=torch.bfloat16), random_sequences([6])
    optimizer, weight = library.build_optimizer(model, 1e-2), next(model[0].parameters())

    def train():
        library.compute_gradients(model, sequences, 1, lambda batch: batch.log_probs[0].sum())

    def refuses(*calls):
        for call in calls:
            with pytest.raises(ConfigError, match=r"offloaded to the host; call library\.restore"):
                call()

    train()
    full = device_bytes(earlier)
    library.offload(model, optimizer, weights=False, gradients=False)
    assert full - device_bytes(earlier) == pytest.approx(optimizer.held_bytes()[0], rel=0.01)
    assert device_bytes(earlier) < 0.4 * full
    refuses(optimizer.step, optimizer.state_dict, lambda: library.load_weights(model, folder))
    library.offload(model, weights=False)
    refuses(train, optimizer.zero_grad, optimizer.step, lambda: weight.main_grad + 1)
    assert len(dict(library.stream_weights(model))) > 10 and library.token_log_probs(model, sequences).total_tokens == 5
    library.offload(model)
    assert device_bytes(earlier) < 0.01 * full
    refuses(lambda: library.token_log_probs(model, sequences), lambda: library.stream_weights(model))
    refuses(model[0].state_dict, weight.sum, lambda: weight.data)
    assert repr(weight) == f"an offloaded tensor of shape {list(weight.shape)}"
    library.restore(model, optimizer)
    assert device_bytes(earlier) == pytest.approx(full, rel=0.01)
    assert type(weight) is torch.nn.Parameter and optimizer.step()[0]


def test_the_memory_is_freed_and_whatever_needs_it_is_refused(folder):
    run_on_ranks(2, check_memory_and_refusals, folder)


def check_after_numpy(folder):
    use_layout({})
    model = library.build_model(folder)
    before, seen = dict(library.stream_weights(model)), next(model[0].parameters()).detach().numpy()
    library.offload(model)
    library.restore(model)
    assert seen.any()
    assert_identical(library.stream_weights(model), before)


def test_memory_that_cannot_be_freed_on_a_cpu_keeps_its_values(folder):
    run_on_ranks(1, check_after_numpy, folder)
