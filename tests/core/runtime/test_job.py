from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from megatron_npu.core.runtime.job import agree_on_attempt
from megatron_npu.errors import CommunicationError


def start(store, ranks, world_size, seconds):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return [pool.submit(agree_on_attempt, store, rank, world_size, timedelta(seconds=seconds)) for rank in ranks]


def test_each_start_gets_a_new_number_whatever_earlier_ones_left():
    store, numbers = dist.HashStore(), []
    for world_size, partial in [(4, [1, 2]), (4, [0, 3]), (2, [1]), (3, [0])]:
        assert any(future.exception() for future in start(store, partial, world_size, 0.1))
        (number,) = {future.result() for future in start(store, range(world_size)[::-1], world_size, 30)}
        numbers.append(number)
    assert len(set(numbers)) == 4


def test_rank_0_says_how_many_came():
    with pytest.raises(CommunicationError, match="only 1 of 3 ranks"):
        start(dist.HashStore(), [0], 3, 0.1)[0].result()
