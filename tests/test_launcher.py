import os

import pytest
import torch
import torch.distributed as dist

from tests.launcher import RankError, run_on_ranks


def sum_of_ranks():
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    return total.item(), os.getpid()


def wait_alone():
    if dist.get_rank() == 0:
        dist.barrier()


def test_ranks_communicate_and_are_reused():
    first = run_on_ranks(2, sum_of_ranks)
    assert [total for total, _ in first] == [3, 3]
    assert run_on_ranks(2, sum_of_ranks) == first


def test_a_hang_fails_and_the_next_call_gets_new_ranks():
    run_on_ranks(2, sum_of_ranks)
    with pytest.raises(RankError, match=r"ranks \[0\] hung"):
        run_on_ranks(2, wait_alone, timeout=2)
    assert run_on_ranks(2, sum_of_ranks)[0][0] == 3
