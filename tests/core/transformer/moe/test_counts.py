"""What a layer costs, counted: waits for the device, bytes sent, temporaries and saved activations."""

import gc
import re
import time
from unittest import mock

import pytest
import torch

from megatron_npu.core import device
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from tests.core.transformer.moe.layers import build_layer
from tests.core.transformer.moe.test_layer import PATHS, SHARED
from tests.counting import kept_for_backward, watching
from tests.launcher import run_on_ranks
from tests.models import MOE, OVERLAP, tiny_config, tiny_gpt

HIDDEN, WIDTH, TOKENS = 64, 48, 16
SIZES = {"ep": 2, "hidden_size": HIDDEN, "moe_ffn_hidden_size": WIDTH, "num_moe_experts": 8}


def tokens():
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    return torch.randn(TOKENS // 2, 2, HIDDEN, generator=generator).requires_grad_()


def one_pass(settings):
    config, layer, _ = build_layer({**SIZES, **settings})
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
    with watching() as forward:
        output, _ = model(tokens())
    with watching() as backward:
        output.sum().backward()
    passes = forward, backward
    letters = {"alltoall_base_": "T", "_grouped_mm": "E", "addmm_": "W"}
    return {
        "syncs": [len(part.syncs) for part in passes],
        "rows sent": [sum(len(sent) for sent in part.sent if sent.shape[1:] == (HIDDEN,)) for part in passes],
        "largest allocation": max(forward.allocations + backward.allocations),
        "order": ["".join(letters.get(name, "") for name in part.order) for part in passes],
    }


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "extra", [SHARED, {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}]
)
def test_one_wait_for_the_device_in_forward_and_none_in_backward(path, extra):
    assert [result["syncs"] for result in run_on_ranks(2, one_pass, {**PATHS[path], **extra})] == [[1, 0]] * 2


@pytest.mark.parametrize("path", [path for path in PATHS if "alltoall" in path])
def test_each_row_crosses_the_wire_once_each_way_with_no_padding(path):
    there, back = zip(*(result["rows sent"] for result in run_on_ranks(2, one_pass, PATHS[path])), strict=True)
    assert sum(there) == sum(back) == 2 * (2 * TOKENS * 2)  # two ranks' top-2 rows, to the experts and from them


@pytest.mark.parametrize("path", [{}, OVERLAP], ids=["plain", "overlap"])
def test_accumulation_fusion_makes_no_temporary_as_large_as_one_experts_weight(path):
    for fused in (True, False):
        settings = {
            **path,
            "gemm_gradient_accumulation_fusion": fused,
            "moe_ffn_hidden_size": 256,
            "moe_router_topk": 1,
        }
        results = run_on_ranks(2, one_pass, {**settings, "moe_router_pre_softmax": True})
        assert (max(result["largest allocation"] for result in results) < 256 * HIDDEN * 4) == fused


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="counts calls of torch's grouped matmul")
def test_transfers_start_before_the_compute_that_hides_them():
    forward, backward = run_on_ranks(2, one_pass, {**OVERLAP, "moe_overlap_groups": 2})[0]["order"]
    # T is a transfer's start, E a grouped matmul and W a weight gradient. Counts and router weights travel too.
    assert forward == "TT" + "TT" + "EET" + "EET"
    assert re.fullmatch("TT" + "EETW+" + "EETTW+", backward)


def ops_before_the_wait(settings):
    _, layer, _ = build_layer({**SIZES, **SHARED, **settings})
    before, wait = [], device.HostCopy.wait

    def recording_wait(copy):
        before.extend(counts.launches)
        return wait(copy)

    with counted() as counts, mock.patch.object(device.HostCopy, "wait", recording_wait):
        layer(tokens())
    return before


@pytest.mark.parametrize("path", ["allgather", "alltoall", "alltoall, overlap"])
def test_the_counts_leave_before_the_losses_and_the_shared_expert_is_queued_before_the_wait(path):
    for ops in run_on_ranks(2, ops_before_the_wait, PATHS[path]):
        start = ops.index("alltoall_base_")
        assert "logsumexp" in ops[start:] and "mm" in ops[start:]


def bytes_kept(settings):
    """Those that autograd is given, and those of all float tensors that the pass leaves alive."""

    def alive():
        gc.collect()
        tensors = (item for item in gc.get_objects() if type(item) is torch.Tensor and item.is_floating_point())
        # Holding the storages keeps their addresses from being used again.
        return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}

    _, layer, _ = build_layer({**SIZES, **OVERLAP, "moe_aux_loss_coeff": 0, "moe_z_loss_coeff": None, **settings})
    x, before = tokens(), alive()
    with kept_for_backward(layer) as kept:
        output, _ = layer(x)
    held = []
    for _ in range(4):  # gloo's threads let go of a finished message only once they get the interpreter's lock
        time.sleep(0.05)
        held.append(sum(storage.nbytes() for address, storage in alive().items() if address not in before))
    del output
    return sum(kept.values()), min(held)


@pytest.mark.parametrize(("level", "floats"), [("disable", HIDDEN + 2 * WIDTH), ("level0", 2 * WIDTH), ("level1", 0)])
def test_what_each_zero_memory_level_keeps_per_routed_row(level, floats):
    few, many = (run_on_ranks(2, bytes_kept, {"moe_zero_memory": level, "moe_router_topk": k}) for k in (2, 6))
    for measure in (0, 1):
        per_row = sum(m[measure] - f[measure] for m, f in zip(many, few, strict=True)) / (2 * TOKENS * 4)
        assert 4 * floats <= per_row <= 4 * floats + 32  # two indices and a few router weights


def test_level1_keeps_nothing_of_the_shared_expert():
    plain, shared = (run_on_ranks(2, bytes_kept, {"moe_zero_memory": "level1", **extra}) for extra in ({}, SHARED))
    assert [kept for kept, _ in shared] == [kept for kept, _ in plain]


def zero_memory_levels(count):
    settings = {**MOE, **OVERLAP, "ep": 2, "num_layers": 3, "moe_zero_memory": "level1"}
    build_layer(settings)
    model = tiny_gpt(tiny_config(**settings, moe_zero_memory_num_layers=count))
    return [module.zero_memory[-1] for module in model.modules() if isinstance(module, MoELayer)]


@pytest.mark.parametrize(("count", "levels"), [(None, "111"), (2, "110"), (0, "000")])
def test_the_first_layers_use_level1(count, levels):
    assert run_on_ranks(2, zero_memory_levels, count)[0] == list(levels)
