"""The switch for the vendors' deterministic kernels, in both trainers."""

import os
from unittest import mock

import pytest
import torch

from megatron_npu.training.engines.fsdp2 import training as fsdp2
from tests.launcher import run_on_ranks
from tests.training import commands
from tests.training.commands import EP, FAST, MOE, figures


def switches_after(work, argument):
    with mock.patch.dict(os.environ, HCCL_DETERMINISTIC="false"):
        try:
            return work(argument), torch.are_deterministic_algorithms_enabled(), os.environ["HCCL_DETERMINISTIC"]
        finally:
            torch.use_deterministic_algorithms(False)
            torch.utils.deterministic.fill_uninitialized_memory = True


@pytest.mark.parametrize("flag", ["--deterministic-mode", "--npu-deterministic"])
def test_pretrain_sets_it_and_trains_alike(flag):
    flags = f"{MOE} {EP} {FAST} --train-iters 2"
    plain, strict = (run_on_ranks(2, switches_after, commands._train, f"{flags} {more}") for more in ("", flag))
    assert [rank[1:] for rank in plain + strict] == [(False, "false")] * 2 + [(True, "true")] * 2
    assert figures(strict[0][0] + strict[1][0]) == pytest.approx(figures(plain[0][0] + plain[1][0]), rel=1e-6)


def start_fsdp2(more):
    with mock.patch.object(fsdp2, "train"):
        fsdp2.launch(["--model.model_name_or_path", "m", "--data.dataset", "d", "--training.output_dir", "o", *more])


def test_fsdp2_sets_it():
    assert run_on_ranks(1, switches_after, start_fsdp2, ["--training.full_determinism"]) == [(None, True, "true")]
