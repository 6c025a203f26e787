"""Trainings on a simulated device that torch calls `npu`, against the same ones on the CPU.

The device refuses float64 and ops that mix its tensors with the host's, and its `hccl` refuses what HCCL lacks.
Its fresh memory holds NaN. It shows nothing about streams, nor about the real kernels' results.
"""

import importlib.util
import json
import shutil
import sys

import pytest
import torch

from tests.ascend.harness import load, needs_wheel
from tests.ascend.wheel import VERSIONS, is_present
from tests.device.test_on_device import KERNELS
from tests.fsdp2 import commands as fsdp2
from tests.launcher import run_on_ranks
from tests.training import commands
from tests.training.commands import BASE, DENSE, EP, MOE, OVERLAP, ROOT, TP, figures, free_port, launch

pytestmark = [
    pytest.mark.slow,
    needs_wheel,
    pytest.mark.skipif(not (shutil.which("c++") and shutil.which("ninja")), reason="it needs c++ and ninja"),
    pytest.mark.skipif(torch.__version__ < "2.13", reason="device.cpp is written for torch 2.13"),
]
PP, SHARDED = "--pipeline-model-parallel-size 2", "--use-distributed-optimizer"
LATENT = "--multi-latent-attention --q-lora-rank 10 --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 8"
WITHOUT_KERNEL = {"_assert_async"}  # torch_npu runs it on the host


def megatron_launches(out):
    (out / "raw.jsonl").write_text("".join(json.dumps({"text": f"{n} 7 3 " * 20}) + "\n" for n in range(50)))
    stored = f"--save {out}/saved --load {out}/saved --override-opt_param-scheduler {SHARDED}"
    routing = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-expert-capacity-factor 1"
    recompute = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    launches = [
        f"{MOE} {KERNELS} {EP} {OVERLAP} {stored} --overlap-grad-reduce --overlap-param-gather --async-save",
        f"{MOE} {KERNELS} {TP} {stored} --use-ascend-mc2 --swap-optimizer --train-iters 3",
        f"{MOE} {KERNELS} {EP} {OVERLAP} --bf16 --moe-zero-memory level1 --n-shared-experts 1 --reuse-fp32-param",
        f"{MOE} {KERNELS} --context-parallel-size 2 --reset-attention-mask --mtp-num-layers 1",
        f"{MOE} {PP} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1 {recompute} --hidden-dropout 0.1",
        f"{MOE} {EP} {routing} --moe-token-dispatcher-type allgather --loss-compute-mode chunk --eval-iters 1",
        f"{DENSE} {KERNELS} {TP} {LATENT} --position-embedding-type rope --disable-bias-linear",
        f"{DENSE} {TP} --fp16 --initial-loss-scale 8 --recompute-activation-function --optimizer sgd",
        f"{BASE} --data-path {out}/raw.jsonl --split 100,0,0 --append-eod --workers 1",
    ]
    return [("pretrain", flags.replace(BASE, f"{BASE} --train-iters 2 --use-cpu-initialization")) for flags in launches]


def fsdp2_launches(out):
    if importlib.util.find_spec("transformers") is None:
        return []
    fsdp2.write_records(out / "records.jsonl")
    common = f"{fsdp2.BASE} --model.model_name_or_path {fsdp2.write_model(out / 'model', 'qwen3_moe')}"
    layouts = [
        "--parallel.fsdp_size 2 --parallel.ep_size 2 --training.save_steps 2",
        "--parallel.tp_size 2 --model.init_model_with_meta_device --training.gradient_accumulation_steps 2 "
        f"--training.resume_from_checkpoint {out}/0/checkpoints/iter_0000002",
        "--parallel.fsdp_size 2 --parallel.cp_size 2 --parallel.recompute",
    ]
    return [
        ("fsdp2", f"{common} --data.dataset {out}/records.jsonl --training.output_dir {out}/{index} {layout}")
        for index, layout in enumerate(layouts)
    ]


def train_here(launches):
    logs = [(fsdp2 if command == "fsdp2" else commands)._train(flags) for command, flags in launches]
    assert all(isinstance(log, str) for log in logs), logs
    return logs


def launches_in(out):
    out.mkdir()
    return megatron_launches(out) + fsdp2_launches(out)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """Each rank's logs, and the ops that reached the device."""
    folder = tmp_path_factory.mktemp("simulated")
    (folder / "launches.json").write_text(json.dumps(launches_in(folder / "npu")))
    job = f"-m torch.distributed.run --master-addr=127.0.0.1 --master-port={free_port()} --nproc-per-node=2"
    command = [sys.executable, *job.split(), "tests/device/simulated/run_launches.py", str(folder)]
    environment = {"MEGATRON_NPU_DEVICE": "npu", "PYTHONPATH": str(ROOT), "TORCH_EXTENSIONS_DIR": str(folder)}
    status, output = launch(command, timeout=900, **environment)
    assert status == 0, output
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_trainings_equal_the_cpus(simulated, tmp_path):
    launches = launches_in(tmp_path / "cpu")
    on_the_cpu = run_on_ranks(2, train_here, launches, timeout=600)
    for index, (_, flags) in enumerate(launches):
        actual = "".join(rank["logs"][index] for rank in simulated)
        expected = figures("".join(logs[index] for logs in on_the_cpu))
        tolerance = 2e-2 if "--bf16" in flags or "--fp16" in flags else 1e-4
        assert figures(actual) == pytest.approx(expected, rel=tolerance), flags


def test_torch_npu_has_a_kernel_for_each_op_of_torch_that_ran(simulated):
    ops = {op.partition(".")[0] for rank in simulated for op in rank["ops"]}
    assert {"npu::npu_fusion_attention", "npu::npu_grouped_matmul_add_", "aten::mm"} <= ops
    for version in filter(is_present, VERSIONS):
        entries = (entry["func"] if isinstance(entry, dict) else entry for entry in load(version).table["supported"])
        listed = {entry.partition("(")[0].partition(".")[0] for entry in entries}
        assert {op.removeprefix("aten::") for op in ops if op.startswith("aten::")} - listed == WITHOUT_KERNEL
