import json
import resource
import signal

import pytest
import torch

from megatron_npu.core.dist_checkpointing import ShardedObject, check_is_distributed_checkpoint, load, save
from megatron_npu.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from tests.core.dist_checkpointing.helpers import Touches, box, known, my_share, place, refusal, whole
from tests.launcher import run_on_ranks

WEIGHT = known(64, 64)


def save_rows(folder, **options):
    return save({"w": my_share("w", WEIGHT), "step": 1}, folder, **options)


def load_rows(folder):
    return load({"w": my_share("w", torch.zeros_like(WEIGHT))}, folder)["w"]


def refusal_on_both_ranks(function, *args):
    first, second = run_on_ranks(2, refusal, function, *args, timeout=60)
    assert first == second
    return first


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


def save_with_a_fault_on_rank_1(folder, fault):
    faulty = {
        "hole": lambda: my_share("w", WEIGHT, replica_id=1),
        "overlap": lambda: box("w", WEIGHT[:32], WEIGHT.shape, (31, 0)),
        "disagree": lambda: my_share("w", WEIGHT.half()),
        "no data": lambda: my_share("w", WEIGHT).without_data(),
        "'o' leave a hole": lambda: [my_share("w", WEIGHT), ShardedObject("o", 1, (2,), (1,))],
        "loaded back": lambda: [my_share("w", WEIGHT), ShardedObject("o", Touches(folder / "x"), (1,), (0,))],
    }
    save({"w": faulty[fault]() if place()[0] else my_share("w", WEIGHT)}, folder)


@pytest.mark.parametrize("fault", ["hole", "overlap", "disagree", "no data", "'o' leave a hole", "loaded back"])
def test_a_bad_state_is_refused_before_anything_is_written(tmp_path, fault):
    assert fault in refusal_on_both_ranks(save_with_a_fault_on_rank_1, tmp_path, fault)
    assert not list(tmp_path.iterdir())


def test_common_state_that_could_not_be_loaded_is_refused(tmp_path):
    assert "PosixPath" in refusal(save, {"path": tmp_path}, tmp_path)
    assert "loaded back" in refusal(save, {"function": lambda: 1}, tmp_path)


def test_a_hole_that_was_let_through_is_never_loaded(tmp_path):
    save({"w": box("w", WEIGHT[:32], WEIGHT.shape, (0, 0))}, tmp_path, validate_access_integrity=False)
    assert "0 chunks hold element [32, 0] of 'w'" in refusal(load_rows, tmp_path)


def load_with_rank_1_asking_for(folder, key, shape):
    mine = torch.zeros(shape if place()[0] else WEIGHT.shape)
    try:
        load({"w": whole(key if place()[0] else "w", mine)}, folder)
    finally:
        assert not mine.any()


def test_a_request_that_does_not_fit_on_one_rank_changes_nothing_on_any(tmp_path):
    save_rows(tmp_path)
    assert "lacks 'other'" in refusal_on_both_ranks(load_with_rank_1_asking_for, tmp_path, "other", (64, 64))
    message = refusal_on_both_ranks(load_with_rank_1_asking_for, tmp_path, "w", (32, 64))
    assert "[64, 64]" in message and "[32, 64]" in message
    assert "meta device" in refusal(load, {"w": whole("w", WEIGHT.to("meta"))}, tmp_path)


@pytest.mark.parametrize("name", ["__1_0.distcp", ".metadata", "common.pt", "metadata.json"])
@pytest.mark.parametrize("damage", ["missing", "truncated", "flipped"])
def test_a_damaged_file_is_named_on_every_rank(tmp_path, name, damage):
    run_on_ranks(2, save_rows, tmp_path)
    path = tmp_path / name
    if damage == "missing":
        path.unlink()
    elif damage == "truncated":
        path.write_bytes(path.read_bytes()[:-1])
    else:
        flip(path, path.stat().st_size // 2)
    assert name in refusal_on_both_ranks(load_rows, tmp_path)


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    state = {"w": whole("w", torch.ones(3)), "o": ShardedObject("o", 1, (1,), (0,))}
    save(state, tmp_path)
    for path in tmp_path.iterdir():
        for position in range(0, path.stat().st_size, 1 if path.name == "metadata.json" else 97):
            flip(path, position)
            assert path.name in refusal(load, state, tmp_path)
            flip(path, position)


def test_only_the_chunks_needed_are_read(tmp_path):
    save({"w": [box("w", WEIGHT[start : start + 32], WEIGHT.shape, (start, 0)) for start in (0, 32)]}, tmp_path)
    flip(tmp_path / "__0_0.distcp", -5000)
    assert torch.equal(
        load({"w": box("w", torch.zeros(32, 8), WEIGHT.shape, (0, 8))}, tmp_path)["w"], WEIGHT[:32, 8:16]
    )
    assert "checksum" in refusal(load_rows, tmp_path)


def save_with_little_room_on_rank_1(folder, asynchronous):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if place()[0]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        if request := save_rows(folder, async_sharded_save=asynchronous):
            request.add_finalize_fn(lambda: pytest.fail("finalised a failed save"))
            queue = AsyncCallsQueue()
            queue.schedule_async_request(request)
            queue.close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_failed_write_leaves_no_checkpoint_and_can_be_repeated(tmp_path, asynchronous):
    message = refusal_on_both_ranks(save_with_little_room_on_rank_1, tmp_path, asynchronous)
    assert "__1_0.distcp" in message and "File too large" in message
    assert not check_is_distributed_checkpoint(tmp_path) and not list(tmp_path.glob("*.distcp"))
    run_on_ranks(2, save_rows, tmp_path)
    assert torch.equal(load_rows(tmp_path), WEIGHT)


def test_a_save_killed_just_before_its_end_is_no_checkpoint_and_is_replaced(tmp_path):
    run_on_ranks(2, save_rows, tmp_path)
    (tmp_path / "metadata.json").rename(tmp_path / "metadata.json.unfinished")
    assert "not a complete checkpoint" in refusal(load_rows, tmp_path)
    save_rows(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"__0_0.distcp", ".metadata", "common.pt", "metadata.json"}


def test_a_checkpoint_is_never_overwritten(tmp_path):
    save_rows(tmp_path)
    assert "already holds a checkpoint" in refusal_on_both_ranks(save_rows, tmp_path)
    assert torch.equal(load_rows(tmp_path), WEIGHT)
    (tmp_path / "metadata.json").unlink()  # as torch.distributed.checkpoint alone would leave it
    assert "already holds a checkpoint" in refusal(save_rows, tmp_path)


def save_to_a_folder_of_ones_own(root):
    save_rows(root / str(place()[0]))


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    assert "every node shares" in refusal_on_both_ranks(save_to_a_folder_of_ones_own, tmp_path)
    assert not check_is_distributed_checkpoint(tmp_path / "0")


@pytest.mark.parametrize(
    ("change", "cause"), [({"format_version": 2}, "format version 2"), ({"sharded_backend": "zarr"}, "'zarr'")]
)
def test_another_format_is_refused_by_name(tmp_path, change, cause):
    save_rows(tmp_path)
    marker = tmp_path / "metadata.json"
    marker.write_text(json.dumps(json.loads(marker.read_text()) | change))
    assert cause in refusal(load_rows, tmp_path)
    assert "'zarr'" in refusal(save_rows, tmp_path / "other", sharded_strategy=("zarr", 1))
