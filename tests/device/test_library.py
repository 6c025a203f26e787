"""The library interface on the simulated NPU, which refuses ops that a real one lacks, and the use of freed memory."""

import torch

from megatron_npu import library
from megatron_npu.core.lora import LoraConfig
from tests.device.simulation import MARKS, Simulation
from tests.launcher import run_on_ranks
from tests.library.setups import own_share, random_sequences, saved_model, use_layout

pytestmark = MARKS
SETUPS = [
    ({"ep": 2}, {"moe_alltoall_overlap_comm": True}),
    ({"tp": 2}, {"loss_compute_mode": "chunk", "loss_chunk_size": 8}),
    ({"pp": 2}, {"lora": LoraConfig(["linear_qkv", "linear_fc1"], 2), "use_cpu_initialization": True}),
]


def one_round(folder):
    results = []
    for layout, options in SETUPS:
        use_layout(layout)
        model, sequences = library.build_model(folder, **options), own_share(random_sequences([7, 12, 5]))
        optimizer = library.build_optimizer(model, 0.01, optimizer="sgd")
        for name, param in model[0].named_parameters():  # each kind of device draws other random numbers
            param.data.fill_(0.1) if name.endswith(".a") else None
        loss = library.compute_gradients(
            model, sequences, 2, lambda s: torch.cat(s.log_probs + s.entropy).square().sum()
        )
        library.offload(model, optimizer)
        library.restore(model, optimizer)
        optimizer.step()
        weights = {name: tensor.cpu() for name, tensor in library.stream_weights(model, 2**17)}
        library.load_weights(other := library.build_model(folder, load=False, trainable=False), weights)
        scores = library.token_log_probs(other, sequences, temperature=0.5)
        results.append((loss, weights, torch.cat(scores.log_probs + scores.entropy).cpu()))
    return results


def test_a_round_equals_the_cpus(tmp_path, tmp_path_factory):
    saved_model("qwen3_moe_mixed", tmp_path)
    actual = (npu := Simulation(tmp_path_factory)).run_on_ranks(2, one_round, tmp_path)
    torch.testing.assert_close(actual, run_on_ranks(2, one_round, tmp_path), rtol=1e-4, atol=1e-4)
    assert not npu.fallbacks and npu.calls
