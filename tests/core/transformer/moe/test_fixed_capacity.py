"""With padded experts, ranks that were alike so far do not wait for each other's counts. Then they come to differ."""

import functools
from unittest import mock

import pytest
import torch

from megatron_npu.core.transformer.moe import counts
from tests.core.transformer.moe.layers import BATCH, check_layer
from tests.core.transformer.moe.test_layer import SEQ
from tests.launcher import RankError, run_on_ranks
from tests.models import OVERLAP

PADDED = {"ep": 2, "moe_expert_capacity_factor": 0.9, "moe_pad_expert_input_to_capacity": True}
PATHS = {"alltoall": {}, "overlap": OVERLAP, "allgather": {"moe_token_dispatcher_type": "allgather"}}
AGREED = 5


def as_on_an_accelerator(*args, **kwargs):
    with mock.patch.object(counts, "is_free_to_read", return_value=False):
        check_layer(*args, **kwargs)


def agree(layer):
    with torch.no_grad():
        layer(torch.ones(AGREED, BATCH, layer.config.hidden_size))


def agree_and_watch_one_router(layer):
    agree(layer)
    if torch.distributed.get_rank() == 1:
        layer.router.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize("path", PATHS.values(), ids=list(PATHS))
@pytest.mark.parametrize("lengths", [(AGREED,), (AGREED, 2), (0, AGREED), (7,), (7, 3)], ids=str)
def test_ranks_may_shrink_or_all_change(path, lengths):
    run_on_ranks(2, as_on_an_accelerator, {**PADDED, **path}, lengths=lengths, in_flight=2, prepare=agree)


def test_one_rank_may_take_megatrons_dense_way():
    run_on_ranks(2, as_on_an_accelerator, PADDED, lengths=(AGREED,), prepare=agree_and_watch_one_router)


@pytest.mark.parametrize("path", [{}, OVERLAP], ids=["alltoall", "overlap"])
def test_a_rank_may_outgrow_the_others_with_the_flag(path):
    run_on_ranks(
        2, as_on_an_accelerator, {**PADDED, **path, "variable_seq_lengths": True}, lengths=(AGREED, 7), prepare=agree
    )


def test_without_it_the_error_names_it():
    with pytest.raises(RankError, match=r"brings 14 tokens to the MoE layer and others 10.*--variable-seq-lengths"):
        run_on_ranks(2, as_on_an_accelerator, PADDED, lengths=(AGREED, 7), prepare=agree)


@pytest.mark.parametrize("path", PATHS.values(), ids=list(PATHS))
def test_on_a_cpu_it_needs_no_flag(path):
    run_on_ranks(2, check_layer, {**PADDED, **path}, lengths=(AGREED, 7), prepare=agree)


def agree_at(factor, layer):
    with mock.patch.object(layer.config, "moe_expert_capacity_factor", factor):
        agree(layer)


@pytest.mark.parametrize("path", PATHS.values(), ids=list(PATHS))
@pytest.mark.parametrize("earlier", [0.5, 1.5])
def test_the_capacity_factor_may_change(path, earlier):
    prepare = functools.partial(agree_at, earlier)
    run_on_ranks(2, as_on_an_accelerator, {**PADDED, **path}, lengths=(AGREED,), prepare=prepare)


def test_padding_to_a_capacity_that_the_tensor_ranks_share():
    run_on_ranks(2, check_layer, {**PADDED, **SEQ, "ep": 1, "tp": 2}, in_flight=2)
