"""An MoE layer on packed rows with padding, against the plain layer on their tokens alone."""

from unittest import mock

import pytest
import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.transformer.moe import counts
from megatron_npu.core.transformer.moe.metrics import collect_moe_metrics
from tests import reference
from tests.core.transformer.moe import costs
from tests.core.transformer.moe.layers import build_layer
from tests.launcher import run_on_ranks
from tests.models import OVERLAP, assert_close, assert_shards_equal, grads_of, main_grad

FULL, SOME, LITTLE, NOTHING = ["1122", "1111"], ["1120", "1000"], ["1200", "0000"], ["0000", "0000"]
LONGER = ["11122200", "12222223"]
# Each pass's micro-batches, by data-parallel rank. Ranks that once had equal counts may not count on that.
PASSES = [(SOME, SOME), (SOME, FULL), (NOTHING, LITTLE)]
DROPPING = {"moe_expert_capacity_factor": 0.8}
FIXED = {**DROPPING, "moe_pad_expert_input_to_capacity": True}
GATHER, SEQ = ({"moe_token_dispatcher_type": kind} for kind in ("allgather", "alltoall_seq"))
SHARED, PER_RECORD = {"moe_shared_expert_intermediate_size": 8}, {"moe_router_load_balancing_type": "seq_aux_loss"}
CASES = {
    "no ep": {**PER_RECORD, "moe_grouped_gemm": False},
    "no ep, dropping": {**DROPPING, **PER_RECORD},
    "no ep, fixed": FIXED,
    "alltoall": {"ep": 2, **SHARED, "recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "allgather": {"ep": 2, **GATHER, **PER_RECORD},
    "overlap": {"ep": 2, **OVERLAP, **SHARED, "moe_zero_memory": "level1"},
    "dropping": {"ep": 2, **DROPPING},
    "fixed": {"ep": 2, **FIXED, **PER_RECORD},
    "fixed, allgather": {"ep": 2, **FIXED, **GATHER},
    "fixed, overlap": {"ep": 2, **FIXED, **OVERLAP},
    "tp": {"tp": 2, **SHARED, **PER_RECORD},
    "tp, allgather": {"tp": 2, **GATHER},
    "tp, shared capacity": {"tp": 2, **SEQ, **DROPPING},
    "tp, shared fixed capacity": {"tp": 2, **SEQ, **FIXED},
}


def segments_of(rows):
    return torch.tensor([list(map(int, row)) for row in rows])


def check(settings, passes, is_hooked=False):
    config, layer, weights = build_layer(settings)
    if is_hooked:
        layer.router.register_forward_hook(lambda *_: None)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
    data, tensor, load = parallel_state.get_group("dp"), parallel_state.get_group("tp"), 0
    generator = torch.Generator().manual_seed(0)
    for batches in passes:
        for rank, segments in enumerate(map(segments_of, batches[-data.size :])):
            x, grad = torch.randn(2, *segments.t().shape, config.hidden_size, generator=generator)
            is_real, grad = segments.t() != 0, grad * (segments.t() != 0)[..., None]
            documents = (segments + 10 * torch.arange(len(segments))[:, None]).t()[is_real][None]
            expected, losses, kept = reference.moe(x.requires_grad_()[is_real][:, None], weights, config, documents)
            ((expected[:, 0] * grad[is_real]).sum() + reference.weighted_router_loss(losses, config)).backward()
            load = load + kept
            if rank == data.rank:
                own = slice(tensor.rank * len(x) // tensor.size, (tensor.rank + 1) * len(x) // tensor.size)
                inputs, wanted = x.detach()[own].requires_grad_(), torch.zeros_like(x)
                wanted[is_real] = expected[:, 0]
                with mock.patch.object(counts, "is_free_to_read", return_value=False):  # as on an accelerator
                    output, _ = model(inputs, PackedSeqParams.from_segments(segments))
                    output.backward(grad[own])
                assert_close(output * is_real[own, :, None], wanted[own], "the output")
                assert_close(inputs.grad, x.grad[own], "the input's gradient")
    finalize_model_grads([model])
    assert assert_shards_equal(layer, {name: grad / data.size for name, grad in grads_of(weights).items()}, main_grad)
    assert collect_moe_metrics([model], config).load.tolist() == [load.tolist()]


@pytest.mark.parametrize("case", CASES)
def test_padding_is_neither_routed_nor_counted(case):
    run_on_ranks(2, check, CASES[case], PASSES)


@pytest.mark.parametrize("case", ["allgather", "fixed"])
def test_nor_is_it_by_a_router_that_a_user_has_hooked(case):
    run_on_ranks(2, check, CASES[case], PASSES, is_hooked=True)


@pytest.mark.parametrize("case", ["alltoall", "allgather", "overlap", "fixed, overlap"])
def test_ranks_may_differ_in_length(case):
    varies = {"variable_seq_lengths": "fixed" in case}
    run_on_ranks(2, check, CASES[case] | varies, [(FULL, SOME), (LITTLE, LONGER)])


def costs_of(settings, rows):
    """With a fixed routing, since a CPU launches a matmul for each expert that has rows."""
    packing = rows and PackedSeqParams.from_segments(segments_of(rows))
    return costs.of_a_pass(torch.float32, {**settings, "fix_router": True}, packing)


def test_documents_without_padding_cost_nothing():
    assert run_on_ranks(1, costs_of, {}, ["112", "111"]) == run_on_ranks(1, costs_of, {}, None)


@pytest.mark.parametrize("case", ["EP=2", "EP=2, fixed capacity"])
def test_padding_adds_no_wait(case):
    ranks, settings, _ = costs.SYNCS[case]
    padded, plain = (run_on_ranks(ranks, costs_of, settings | PER_RECORD, rows) for rows in (["120", "100"], None))
    assert [len(each.syncs) for each in padded] == [len(each.syncs) for each in plain]
