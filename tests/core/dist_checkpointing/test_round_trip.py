import argparse
import random
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

from megatron_npu.core.dist_checkpointing import (
    LocalNonpersistentObject,
    ShardedObject,
    ShardedTensor,
    ShardedTensorFactory,
    check_is_distributed_checkpoint,
    load,
    load_common_state_dict,
    load_plain_tensors,
    load_tensors_metadata,
    save,
)
from megatron_npu.core.dist_checkpointing.serialization import (
    get_default_load_sharded_strategy,
    get_default_save_sharded_strategy,
)
from megatron_npu.core.dist_checkpointing.strategies.fully_parallel import (
    FullyParallelLoadStrategyWrapper,
    FullyParallelSaveStrategyWrapper,
)
from tests.core.dist_checkpointing.helpers import box, known, my_share, place, refusal, whole
from tests.launcher import run_on_ranks

TENSORS = {
    "matrix": known(7, 5, seed=1),
    "few_rows": known(2, 6, seed=2).bfloat16(),
    "flat": known(3, 5, 3, seed=3),
    "experts": known(2, 8, 3, seed=4),
    "replicated": known(4, 3, seed=5).double(),
    "scalar": torch.tensor(7),
}


def grouped_experts(tensor):
    """A parameter [experts, in, gate | up], of whose gate and up rows this rank has a share."""
    rank, world_size = place()
    rows = 4 // world_size
    starts = (rank * rows, 4 + rank * rows)
    weight = torch.cat([tensor[:, start : start + rows] for start in starts], 1).transpose(1, 2).contiguous()

    def build(key, data, replica_id, flattened_range):
        halves = data.transpose(1, 2).chunk(2, 1)
        return [box(key, half, tensor.shape, (0, start, 0)) for half, start in zip(halves, starts, strict=True)]

    parameter = torch.nn.Parameter(weight)
    return ShardedTensorFactory("experts", parameter, build, lambda parts: parameter)


def model_state(tensors, axis):
    rank, world_size = place()
    start, stop = (45 * edge // world_size for edge in (rank, rank + 1))
    flat = tensors["flat"].flatten()[start:stop]
    return {
        "a": my_share("matrix", tensors["matrix"], axis),
        "b": my_share("few_rows", tensors["few_rows"], axis),
        "c": ShardedTensor.from_rank_offsets_flat("flat", flat, (3, 5, 3), flattened_range=slice(start, stop)),
        "d": grouped_experts(tensors["experts"]),
        "e": whole("replicated", tensors["replicated"].T.contiguous().T, replica_id=(0, 0, rank)),
        "f": whole("scalar", tensors["scalar"], replica_id=rank),
    }


def save_model(folder, spread=False):
    strategy = FullyParallelSaveStrategyWrapper(get_default_save_sharded_strategy()) if spread else None
    save({"model": model_state(TENSORS, 0), "writer": place()[0]}, folder, strategy)


def check_model(folder, spread=False):
    request = model_state({key: torch.full_like(tensor, 99) for key, tensor in TENSORS.items()}, 1)
    strategy = FullyParallelLoadStrategyWrapper(get_default_load_sharded_strategy(folder)) if spread else None
    loaded = load({"model": request}, folder, strategy, strict="raise_all")
    assert loaded.keys() == {"model", "writer"} and loaded["writer"] == 0
    for name, expected in model_state(TENSORS, 1).items():
        assert loaded["model"][name] is request[name].data
        assert torch.equal(loaded["model"][name], expected.data), name


@pytest.mark.parametrize("spread", [False, True])
@pytest.mark.parametrize(("writers", "readers"), [(1, 4), (2, 4), (4, 2)])
def test_any_sharding_loads_from_any_other(tmp_path, writers, readers, spread):
    run_on_ranks(writers, save_model, tmp_path, spread)
    run_on_ranks(readers, check_model, tmp_path, spread)
    check_model(tmp_path, spread)
    stored = load_plain_tensors(tmp_path)
    torch.testing.assert_close({key: stored[key] for key in TENSORS}, TENSORS, rtol=0, atol=0)


def test_torch_itself_reads_what_we_write(tmp_path):
    import torch.distributed.checkpoint as dcp

    run_on_ranks(2, save_model, tmp_path)
    tensors = {key: torch.zeros_like(tensor) for key, tensor in TENSORS.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(tensors, checkpoint_id=tmp_path)
    torch.testing.assert_close(tensors, TENSORS, rtol=0, atol=0)


def test_the_structure_comes_back_merged_with_the_common_state(tmp_path):
    def state(weight, rng, step, local):
        return {
            "model": {"w": whole("w", weight)},
            "stage_without_weights": {},
            "optimizer": {"groups": [{"lr": step / 10, "m": whole("m", weight * 2)}, step], 3: (step, None)},
            "rng": [ShardedObject("rng", rng, (1,), (0,))],
            "local": LocalNonpersistentObject(local),
        }

    rng = {"python": random.getstate(), "numpy": np.random.get_state(), "torch": torch.get_rng_state()}
    args = argparse.Namespace(dtype=torch.bfloat16, layers=[1, 0], loss=np.float32(2), blob=b"")
    folder = tmp_path / "new" / "folder"
    assert not check_is_distributed_checkpoint(folder)
    save(state(torch.ones(2), rng, 5, lambda: "never saved") | {"args": args, "plain": torch.arange(3)}, str(folder))
    assert check_is_distributed_checkpoint(folder)

    loaded = load(state(torch.zeros(2), None, 0, "mine") | {"not_stored": 1}, folder)
    (restored,) = loaded.pop("rng")
    assert restored["python"] == rng["python"] and torch.equal(restored["torch"], rng["torch"])
    np.testing.assert_equal(restored["numpy"], rng["numpy"])
    assert loaded["model"].pop("w").tolist() == [1, 1]
    assert loaded["optimizer"]["groups"][0].pop("m").tolist() == [2, 2]
    assert loaded.pop("plain").tolist() == [0, 1, 2]
    common = {"optimizer": {"groups": [{"lr": 0.5}, 5], 3: (5, None)}, "args": args, "stage_without_weights": {}}
    assert loaded == common | {"model": {}, "local": "mine"}
    assert load_common_state_dict(folder).keys() == common.keys() | {"plain"}


def exchange_objects(folder):
    rank, world_size = place()
    save({"mine": ShardedObject("o", {"rank": rank}, (world_size,), (rank,))}, folder)
    return load({"next": ShardedObject("o", None, (world_size,), ((rank + 1) % world_size,))}, folder)


def test_each_rank_has_its_own_object(tmp_path):
    assert run_on_ranks(2, exchange_objects, tmp_path) == [{"next": {"rank": 1}}, {"next": {"rank": 0}}]


def test_a_factory_may_copy_and_merge_and_loading_casts(tmp_path):
    def halves(data):
        def build(key, data, replica_id, flattened_range):
            return {"parts": [whole(f"{key}.{index}", part.clone()) for index, part in enumerate(data.chunk(2))]}

        return {"w": ShardedTensorFactory("w", data, build, lambda loaded: torch.cat(loaded["parts"]))}

    save(halves(known(4, 3)), tmp_path)
    assert torch.equal(load(halves(torch.zeros(4, 3).bfloat16()), tmp_path)["w"], known(4, 3).bfloat16())


def test_a_view_is_stored_without_the_buffer_behind_it(tmp_path):
    save({"w": whole("w", known(100_000)[10:20]), "none": whole("none", torch.ones(0, 3))}, tmp_path)
    assert (tmp_path / "__0_0.distcp").stat().st_size < 4000
    (tmp_path / "__0_0.distcp").unlink()
    described = {
        key: (each.global_shape, each.dtype, each.data) for key, each in load_tensors_metadata(tmp_path).items()
    }
    assert described == {"w": ((10,), torch.float32, None), "none": ((0, 3), torch.float32, None)}


def load_vocabulary(folder, rows):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = load({"v": my_share("v", torch.full((rows, 3), torch.nan), allow_shape_mismatch=True)}, folder)
    return loaded["v"], [str(each.message) for each in caught if "'v'" in str(each.message)]


@pytest.mark.parametrize("rows", [3, 12])
def test_a_vocabulary_is_cut_or_zeroed_with_one_warning(tmp_path, rows):
    save({"v": whole("v", known(5, 3))}, tmp_path)
    parts, messages = zip(*run_on_ranks(4, load_vocabulary, tmp_path, rows), strict=True)
    assert torch.equal(torch.cat(parts), torch.cat([known(5, 3), torch.zeros(7, 3)])[:rows])
    assert sum(len(each) for each in messages) == 1


def test_strict_chooses_what_differing_keys_do(tmp_path):
    save({"a": whole("a", torch.ones(1)), "b": whole("b", torch.ones(1))}, tmp_path)
    request = {"a": whole("a", torch.zeros(1)), "c": whole("c", torch.zeros(1))}
    assert "lacks 'c'" in refusal(load, request, tmp_path)
    assert "holds 'b'" in refusal(load, {"a": request["a"]}, tmp_path, strict="raise_all")
    assert "raise_all" in refusal(load, request, tmp_path, strict="sometimes")
    assert request["a"].data.item() == 0
    assert load(request, tmp_path, strict="return_all") == ({"a": 1}, {"b"}, {"c"})
    assert load(request, tmp_path, strict="return_unexpected") == ({"a": 1}, set(), {"c"})
    assert load({"model": {"c": request["c"]}}, tmp_path, strict="ignore_all") == {"model": {}}
    with pytest.warns(UserWarning, match="lacks 'c', and holds 'b'"):
        assert load(request, tmp_path, strict="log_all") == {"a": 1}


def replicas(fill):
    return {key: whole(key, torch.full((1000,), fill), replica_id=place()[0]) for key in "abcd"}


def save_replicas(folder, spread):
    save(
        replicas(1.0), folder, FullyParallelSaveStrategyWrapper(get_default_save_sharded_strategy()) if spread else None
    )


def load_replicas_from_own_copy(folders):
    folder = folders[place()[0]]
    loaded = load(replicas(0.0), folder, FullyParallelLoadStrategyWrapper(get_default_load_sharded_strategy(folder)))
    return [loaded[key][0].item() for key in "abcd"]


def test_main_replicas_write_unless_the_work_is_spread(tmp_path):
    run_on_ranks(2, save_replicas, tmp_path / "main", False)
    run_on_ranks(2, save_replicas, tmp_path / "spread", True)
    (alone,), shared = (
        [file.stat().st_size for file in (tmp_path / name).glob("*.distcp")] for name in ("main", "spread")
    )
    assert shared == [alone / 2, alone / 2]


def test_replicas_can_share_the_reading(tmp_path):
    # The two folders differ, so each value shows which rank read it.
    folders = [tmp_path / "0", tmp_path / "1"]
    for rank, folder in enumerate(folders):
        save(replicas(10.0 + rank), folder)
    assert run_on_ranks(2, load_replicas_from_own_copy, folders) == [[10, 11, 10, 11]] * 2


def test_importing_the_package_does_not_import_torchs_checkpointing():
    program = (
        "import sys, megatron_npu.core.dist_checkpointing; sys.exit('torch.distributed.checkpoint' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
