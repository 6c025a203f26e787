"""Training and checkpoints ask of a process group only what HCCL has."""

import contextlib
import io
import types

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import ShardedTensor
from megatron_npu.core.dist_checkpointing.strategies.fully_parallel import FullyParallelSaveStrategyWrapper
from megatron_npu.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy
from megatron_npu.core.runtime import collectives, host_messages
from megatron_npu.errors import ConfigError
from megatron_npu.training import gpt
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.training import train
from tests.device.hccl import Recorder, assert_hccl_supports
from tests.launcher import run_on_ranks
from tests.training.commands import EP, MOE, OVERLAP, TP, logged_steps

RUN = f"""{MOE} --bf16 --distributed-backend nccl --use-distributed-optimizer --global-batch-size 4 --eval-iters 1
    --moe-router-score-function sigmoid --moe-router-enable-expert-bias"""
PP = "--pipeline-model-parallel-size 2"


def record(launches, forward_step=gpt.forward_step):
    with Recorder() as recorder, contextlib.redirect_stdout(io.StringIO()) as log:
        for flags in launches:
            train(
                MegatronEngine(
                    initialize_megatron(argv=flags.split()), gpt.datasets_provider, gpt.model_provider, forward_step
                )
            )
    return recorder.calls, log.getvalue()


def test_steps_saves_and_loads_keep_to_hccl(tmp_path):
    stored = f"{RUN} --mtp-num-layers 1 --save {tmp_path} --load {tmp_path}"
    gathered = "--moe-token-dispatcher-type allgather --moe-expert-capacity-factor 1 --calculate-per-token-loss"
    launches = [
        f"{stored} --train-iters 1 {TP} {PP} {EP} --expert-tensor-parallel-size 1 {OVERLAP} --async-save",
        f"{stored} --train-iters 2 {TP} {EP} --context-parallel-size 2 --use-ascend-mc2 {gathered}",
    ]
    calls, logs = zip(*run_on_ranks(4, record, launches), strict=True)
    calls = set().union(*calls)
    assert list(logged_steps("".join(logs))) == [1, 2]
    kinds = {"allreduce", "allgather_base", "reduce_scatter_base", "alltoall_base", "send", "recv"}
    assert kinds <= {call.name for call in calls}
    assert torch.__version__ < "2.13" or {"SUM", "MAX", "MIN"} <= {call.reduction for call in calls}
    assert_hccl_supports(calls)


def step_with_a_float64_sum(data_iterator, model):
    dist.all_reduce(torch.ones(1, dtype=torch.float64))
    return gpt.forward_step(data_iterator, model)


def test_a_float64_all_reduce_is_found():
    calls, _ = run_on_ranks(2, record, [f"{RUN} --train-iters 1 --eval-iters 0"], step_with_a_float64_sum)[0]
    with pytest.raises(AssertionError, match=r"HCCL lacks \[Call\(name='allreduce', dtype=torch.float64[^(]*\)\]"):
        assert_hccl_supports(calls)


def check_refusals_and_lifetimes():
    world, ones = collectives.world(), torch.ones(2, 2)
    for message, start in [
        ("does not reduce torch.float64", lambda: collectives.all_reduce(ones.double(), world)),
        ("does not reduce torch.float64", lambda: collectives.reduce_scatter(ones.double(), world)),
        ("does not reduce torch.bool", lambda: collectives.all_reduce(ones.bool(), world, any_dtype=True)),
        ("no AVG", lambda: collectives.all_reduce(ones, world, dist.ReduceOp.AVG)),
        ("no BOR", lambda: collectives.all_reduce(ones.int(), world, dist.ReduceOp.BOR)),
        ("no PRODUCT of torch.bfloat16", lambda: collectives.all_reduce(ones.bfloat16(), world, dist.ReduceOp.PRODUCT)),
        ("contiguous", lambda: collectives.all_reduce(ones.t(), world)),
    ]:
        with pytest.raises(ConfigError, match=message):
            start()
    assert collectives.all_reduce(3 * ones, world, dist.ReduceOp.PRODUCT).wait().eq(9).all()
    assert collectives.all_reduce(ones.double(), world, any_dtype=True).wait().eq(2).all()
    with Recorder() as recorder:
        mask = collectives.all_gather(torch.tensor([world.rank == 1]), world).wait()
    assert mask.dtype == torch.bool and mask.tolist() == [False, True]
    assert_hccl_supports(recorder.calls)

    # What travels is a copy that nothing else holds: it must live until the wait, and no longer.
    pending = collectives.all_to_all(ones.t(), [1, 1], [1, 1], world)
    assert pending.source.is_contiguous() and pending.source.data_ptr() != ones.data_ptr()
    assert pending.wait().eq(1).all() and pending.source is None and pending.work is None


def test_collectives_refuse_what_hccl_lacks():
    run_on_ranks(2, check_refusals_and_lifetimes)


class Scales(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.largest = max(self.largest, *(x.nbytes for x in tree_leaves(args) if torch.is_tensor(x)))
        return function(*args, **(kwargs or {}))


def _largest_transfer_of_saving(folder):
    """As on a device, whose group carries no host tensors."""
    rank, store = dist.get_rank(), dist.distributed_c10d._get_default_store()
    state = {key: ShardedTensor.from_rank_offsets(key, torch.ones(2)) for key in (f"{rank}.{n}" for n in range(20))}
    with pytest.MonkeyPatch.context() as patch, Scales() as scales:
        as_on_a_device = {**vars(collectives), "carrying_device": lambda: torch.device("meta")}
        patch.setattr(host_messages, "collectives", types.SimpleNamespace(**as_on_a_device))
        patch.setattr(host_messages, "_PIECE_BYTES", 50)
        dist_checkpointing.save(state, folder, FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy()))
        dist_checkpointing.load(state, folder, strict="raise_all")
    assert not store.check([f"megatron_npu/messages/{rank}/{1 - rank}/1"])
    return scales.largest


def test_what_ranks_say_of_a_checkpoint_never_travels_through_the_devices(tmp_path):
    assert run_on_ranks(2, _largest_transfer_of_saving, tmp_path) == [4, 4]
    assert len(dist_checkpointing.load_tensors_metadata(tmp_path)) == 40
