"""One rank of a large job, on torch's fake process group and meta tensors."""

import cProfile
import pstats

import pytest
import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.dist_checkpointing import saving, storage
from megatron_npu.core.dist_checkpointing.boxes import boxes_of
from megatron_npu.core.dist_checkpointing.strategies import fully_parallel
from megatron_npu.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron_npu.tools.plan.build import built_on_meta
from megatron_npu.tools.plan.launch import Launch
from tests.models import tiny_config, tiny_gpt
from tests.tools.plan.launches import DEEPSEEK_V3, QWEN3_30B, leave_process_group


def local_plan(flags, world_size, rank):
    """The boxes of the model and of the optimizer that a rank would write, and the size of that state."""
    leave_process_group()
    with built_on_meta(Launch(tuple(flags.split()), world_size).detached(1000), rank) as ((chunk,), optimizer):
        weights = chunk.sharded_state_dict()
        parts = weights, optimizer.sharded_state_dict(weights)
        boxes = [[box for shard in saving._shards(part) for box in boxes_of(shard)] for part in parts]
        return *map(TorchDistSaveShardedStrategy().choose_writes, boxes), optimizer.held_bytes()[0]


def test_a_model_built_on_meta_takes_no_memory():
    leave_process_group()
    parallel_state.destroy_model_parallel()
    with torch.device("meta"):
        assert all(param.is_meta for param in tiny_gpt(tiny_config()).parameters())
    flags = "--num-layers 2 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --micro-batch-size 1"
    with built_on_meta(Launch(tuple(flags.split()), 2).completed()[0].detached(10), 0) as ((chunk,), _):
        assert all(param.is_meta and param.main_grad.is_meta for param in chunk.parameters())
    assert not torch.empty(0).is_meta


def calls(function, *args):
    with cProfile.Profile() as profile:
        function(*args)
    return pstats.Stats(profile).total_calls


@pytest.mark.parametrize(
    ("flags", "world_size", "rank"), [(QWEN3_30B, 16, 8), (DEEPSEEK_V3, 1024, 770)], ids=["qwen3", "deepseek"]
)
def test_a_rank_plans_its_checkpoint(flags, world_size, rank):
    weights, state, held = local_plan(flags, world_size, rank)
    # All of its state, but for the padding of the buffers, and each box once and under its own parameter's name.
    assert sum(box.data.nbytes for box in state) == pytest.approx(held, rel=1e-3)
    assert len({box.identity for box in weights + state}) == len(weights + state)
    shapes = {box.shard.key: box.shard.global_shape for box in weights}
    assert all(
        shapes.get(box.shard.key.split(".", 3)[3], box.shard.global_shape) == box.shard.global_shape for box in state
    )
    experts = [box for box in weights if box.shard.key.endswith("experts.experts.linear_fc2.weight")]
    assert {box.data.shape[0] for box in experts} == {16 if world_size == 16 else 8}


def grows_linearly(count, sizes):
    """Four times the ranks must add four times the calls, where a square would add sixteen times."""
    count(sizes[0])  # imports and caches
    small, medium, large = map(count, sizes)
    return 0 < large - medium <= 5 * (medium - small)


def test_setting_up_grows_with_the_world_and_not_with_its_square():
    flags = f"{DEEPSEEK_V3} --num-layers 2 --noop-layers 0 --first-k-dense-replace 0 --pipeline-model-parallel-size 2"
    assert grows_linearly(lambda ranks: calls(local_plan, flags, ranks, 0), (64, 256, 1024))


def coordinate_save(ranks):
    """What dividing the writes, checking the coverage and building the index cost, for a tensor cut over all ranks."""
    cut = [((rank // 2, rank % 2 * 4), (1, 4)) for rank in range(ranks)]
    holders = {offset: [rank] for rank, (offset, _) in enumerate(cut)} | {"replicated": range(ranks)}
    assert len(fully_parallel._divide([(identity, 16) for identity in holders], holders)) == ranks + 1
    tensors = saving._join([{"w": saving._Part((ranks // 2, 8), torch.float32, [extent])} for extent in cut], True)
    storage.build_index(tensors, [{("w", offset): storage.Span(0, 16, 0)} for offset, _ in cut])


def test_saving_grows_with_the_world_and_not_with_its_square():
    assert grows_linearly(lambda ranks: calls(coordinate_save, ranks), (64, 256, 1024))
