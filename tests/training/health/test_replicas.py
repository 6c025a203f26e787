"""One flipped bit in one replica of a weight is found, and its rank is named."""

import functools
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.fsdp2.tensors import local
from megatron_npu.training.engines.fsdp2.engine import Fsdp2Engine
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import build_run, saved, train_with
from tests.training.commands import DENSE, EP, MOE, TP, logged_steps, pretrain_on
from tests.training.engines.fsdp2 import commands as fsdp2
from tests.training.lora.runs import LORA, PP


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


def _places_on_an_accelerator(flags):
    run = build_run(flags)
    with mock.patch.object(device, "is_accelerator", lambda: True):
        return {weight.name: weight.place for weight in run.held_weights()}["decoder.final_layernorm.weight"]


def test_an_accelerators_copies_are_compared_only_if_they_share_a_gradient():
    assert len(set(run_on_ranks(2, _places_on_an_accelerator, f"{DENSE} {TP}"))) == 1
    assert len(set(run_on_ranks(2, _places_on_an_accelerator, f"{DENSE} --tensor-model-parallel-size 2"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        f"{DENSE} {PP} --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
        f"{DENSE} {PP} --tensor-model-parallel-size 2 --hidden-size 36",
        f"{DENSE} {PP} --mtp-num-layers 1 --position-embedding-type rope",
        f"{MOE} {TP} {EP} --expert-tensor-parallel-size 1",
        f"{MOE} {TP} --moe-grouped-gemm --use-distributed-optimizer",
        f"{MOE} {TP} {EP} {LORA}",
        f"{MOE} {TP} --moe-grouped-gemm {LORA} --use-distributed-optimizer",
        f"{DENSE} {PP} --tensor-model-parallel-size 2 {LORA}",
    ],
    ids=range(8),
)
def test_healthy_replicas_raise_no_alarm(flags):
    assert len(logged_steps(pretrain_on(4, f"{flags} --check-weight-hash-across-dp-replicas-interval 1"))) == 5


@pytest.mark.slow
def test_the_copies_of_a_tied_embedding_are_compared():
    flags = f"{DENSE} {PP} --check-weight-hash-across-dp-replicas-interval 1"
    (_, error), _ = run_on_ranks(2, train_with, flags, functools.partial(flip_after_step_3, 1, "output_layer.weight"))
    assert "with no majority, in embedding.word_embeddings.weight" in error
