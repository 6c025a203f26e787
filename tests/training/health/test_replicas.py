"""One flipped bit in one replica of a weight is found, and its rank is named."""

import functools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_npu.core.fsdp2.tensors import local
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import saved, train_with
from tests.training.commands import EP, MOE, TP
from tests.training.engines.fsdp2 import commands as fsdp2


def flip(model, rank, ending):
    if dist.get_rank() == rank:
        param = next(param for name, param in model.named_parameters() if name.endswith(ending))
        local(param.detach()).view(-1).view(torch.uint8)[4] ^= 1


def flip_after_step_3(rank, ending, run):
    if run.progress.iteration == 3:
        flip(run.model[0], rank, ending)


@pytest.mark.parametrize(
    ("layout", "ending", "named"),
    [
        (f"{EP} --use-distributed-optimizer", "linear_qkv.weight", r"rank 2 on \S+ differs from the other replicas in"),
        (f"{TP} {EP}", "input_layernorm.weight", r"rank 2 on \S+ differs from the other replicas in"),
        (
            f"{EP} --moe-grouped-gemm",
            "weight1",
            r"rank 0 on \S+ and rank 2 on \S+ differ, with no majority, in .*experts",
        ),
    ],
    ids=["dense", "norm", "expert"],
)
def test_a_flipped_bit_is_named_and_never_saved(layout, ending, named, tmp_path):
    flags = f"{MOE} {layout} --check-weight-hash-across-dp-replicas-interval 2 --save {tmp_path} --save-interval 1"
    (error,) = {
        error for _, error in run_on_ranks(4, train_with, flags, functools.partial(flip_after_step_3, 2, ending))
    }
    assert "after iteration 3" in error and saved(tmp_path) == (2, [1, 2])
    assert re.search(named, error), error


def _fsdp2_with_a_flip(flags):
    step = Fsdp2Engine.train_step

    def flipping(engine):
        result = step(engine)
        if engine.progress.iteration == 2:
            flip(engine.parallel.model, 1, "q_proj.weight")
        return result

    with mock.patch.object(Fsdp2Engine, "train_step", flipping):
        return str(fsdp2._train(flags))


def test_fsdp2_compares_the_replicas_of_each_shard(tmp_path):
    fsdp2.write_model(tmp_path / "model", "qwen3_moe"), fsdp2.write_records(tmp_path / "data.jsonl")
    flags = f"""{fsdp2.BASE} --model.model_name_or_path {tmp_path}/model --data.dataset {tmp_path}/data.jsonl
        --training.output_dir {tmp_path}/out --parallel.fsdp_size 2 --parallel.ep_size 2
        --training.check_weight_hash_across_dp_replicas_interval 1"""
    (error,) = set(run_on_ranks(4, _fsdp2_with_a_flip, flags))
    assert re.search(
        r"after iteration 2: rank 1 on \S+ and rank 3 on \S+ differ, .*0.self_attn.q_proj.weight\. ", error
    )
