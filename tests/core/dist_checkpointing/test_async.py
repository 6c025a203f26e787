import threading

import pytest
import torch

from megatron_npu.core.dist_checkpointing import (
    ShardedObject,
    check_is_distributed_checkpoint,
    load_plain_tensors,
    save,
    staging,
)
from megatron_npu.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue, AsyncRequest
from tests.core.dist_checkpointing.helpers import known, my_share, place, refusal
from tests.launcher import run_on_ranks


def train_on_while_saving(root):
    rank, world_size = place()
    weight, losses, queue, published = known(4, 6), [], AsyncCallsQueue(), []
    # The last rank's thread is held back, so the others must wait for it.
    release = threading.Event()
    queue.schedule_async_request(AsyncRequest(release.wait if rank == world_size - 1 else None, (), []))
    try:
        for folder in (root / "0", root / "1"):
            state = {"w": my_share("w", weight.T), "losses": losses, "o": ShardedObject("o", losses, (1,), (0,), rank)}
            request = save(state, folder, async_sharded_save=True)
            request.add_finalize_fn(lambda folder=folder: published.append(check_is_distributed_checkpoint(folder)))
            queue.schedule_async_request(request)
            weight += 1
            losses.append(0.5)
        assert queue.maybe_finalize_async_calls() == [] and queue.get_num_unfinalized_calls() == 3
        assert not check_is_distributed_checkpoint(root / "0")
        assert "still under way" in refusal(save, state, root / "0")
    finally:
        release.set()
    finalized = []
    while not finalized:
        finalized = queue.maybe_finalize_async_calls()
    assert finalized + queue.maybe_finalize_async_calls(blocking=True) == [0, 1, 2]
    assert published == [True, True]
    queue.close()


@pytest.mark.parametrize("distributed", [False, True])
def test_an_asynchronous_save_holds_the_state_at_the_time_of_the_call(tmp_path, distributed):
    if distributed:
        run_on_ranks(2, train_on_while_saving, tmp_path)
    else:
        train_on_while_saving(tmp_path)
    for step in (0, 1):
        stored = load_plain_tensors(tmp_path / str(step))
        assert torch.equal(stored["w"], known(4, 6).T + step) and stored["losses"] == [0.5] * step


def test_a_request_can_be_run_at_once(tmp_path):
    request = save({"w": my_share("w", known(3))}, tmp_path, async_sharded_save=True).freeze()
    with pytest.raises(RuntimeError, match="frozen"):
        request.add_finalize_fn(print)
    request.execute_sync()
    assert torch.equal(load_plain_tensors(tmp_path)["w"], known(3))


def divide_by_rank_in_the_background():
    queue = AsyncCallsQueue()
    queue.schedule_async_request(AsyncRequest(divmod, (1, place()[0]), [pytest.fail]))
    message = refusal(queue.maybe_finalize_async_calls, blocking=True)
    queue.close()
    return message


def test_a_failure_in_one_ranks_thread_reaches_all():
    assert all("ZeroDivisionError" in message for message in run_on_ranks(2, divide_by_rank_in_the_background))


def test_host_copies_are_reused_but_never_while_a_save_holds_them(tmp_path):
    def stage(weight):
        return staging.copy_to_host({("w", (0,)): weight})["w", (0,)]

    staging.give_back({("w", (0,)): (buffer := torch.empty(3))})
    request = save({"w": my_share("w", known(3))}, tmp_path, async_sharded_save=True)
    assert torch.equal(buffer, known(3)) and stage(torch.zeros(3)) is not buffer
    request.execute_sync()
    assert stage(torch.zeros(3)) is buffer
    staging.give_back({("w", (0,)): buffer})
    assert stage(torch.zeros(3).double()).dtype == torch.float64
