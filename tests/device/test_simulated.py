"""Trainings on the simulated NPU: against the same ones on the CPU, and what a layer costs there."""

import importlib.util
import json
import re
import sys
import warnings

import pytest
import torch

from megatron_npu.core import device
from megatron_npu.core.ops.cases import CASES, PORTABLE_CASES, TORCH_CASES
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.tensor_parallel.vocabulary import finish_checks, require_within_vocabulary
from megatron_npu.errors import VocabularyError
from megatron_npu.training import gpt
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.initialize import initialize_megatron
from tests.core.ops.npu.test_training import FLAGS, scanning_in_int64
from tests.core.transformer.moe import costs
from tests.device.simulation import MARKS, Simulation
from tests.device.test_on_device import KERNELS
from tests.device.vector_cores import SlowOpError
from tests.launcher import run_on_ranks
from tests.training import commands
from tests.training.commands import BASE, DENSE, EP, FAST, MOE, OVERLAP, TP, figures, free_port, logged_steps
from tests.training.engines.fsdp2 import commands as fsdp2
from tests.training.health import delays
from tests.training.health.test_timing import tables

pytestmark = MARKS
PP, SHARDED = "--pipeline-model-parallel-size 2", "--use-distributed-optimizer"
RING = "--context-parallel-size 2 --context-parallel-algo megatron_cp_algo"
LATENT = "--multi-latent-attention --q-lora-rank 10 --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 8"


@pytest.fixture
def npu(tmp_path_factory):
    return Simulation(tmp_path_factory)


def megatron_launches(out):
    (out / "raw.jsonl").write_text("".join(json.dumps({"text": f"{n} 7 3 " * 20}) + "\n" for n in range(50)))
    stored = f"--save {out}/saved --load {out}/saved --override-opt_param-scheduler {SHARDED}"
    routing = "--moe-router-score-function sigmoid --moe-router-enable-expert-bias --moe-expert-capacity-factor 1"
    recompute = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    launches = [
        f"{MOE} {KERNELS} {EP} {OVERLAP} {stored} --overlap-grad-reduce --overlap-param-gather --async-save",
        f"{MOE} {KERNELS} {TP} {stored} --use-ascend-mc2 --swap-optimizer --train-iters 3",
        f"{MOE} {KERNELS} {EP} {OVERLAP} --bf16 --moe-zero-memory level1 --n-shared-experts 1 --reuse-fp32-param",
        f"{MOE} {EP} {FAST} --bf16",
        f"{MOE} {KERNELS} --context-parallel-size 2 --reset-attention-mask --mtp-num-layers 1",
        f"{MOE} {PP} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1 {recompute} --hidden-dropout 0.1",
        f"{MOE} {KERNELS} {FAST} {PP} --num-layers 4 --schedules-method dualpipev --dualpipev-dw-detach",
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
        "--parallel.fsdp_size 2 --parallel.cp_size 2 --parallel.cp_type ring",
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


def test_trainings_equal_the_cpus(npu, tmp_path):
    simulated = npu.run_on_ranks(2, train_here, launches_in(tmp_path / "npu"))
    assert set(npu.calls) >= set().union(*FLAGS.values())
    launches = launches_in(tmp_path / "cpu")
    on_the_cpu = run_on_ranks(2, train_here, launches, timeout=600)
    for index, (_, flags) in enumerate(launches):
        actual, expected = (figures("".join(logs[index] for logs in side)) for side in (simulated, on_the_cpu))
        tolerance = 2e-2 if "--bf16" in flags or "--fp16" in flags else 1e-4
        assert actual == pytest.approx(expected, rel=tolerance), flags


def test_rings_equal_the_cpus_with_no_fallback(npu):
    ring = f"{KERNELS} {RING} --train-iters 2 --use-cpu-initialization --num-workers 0"
    gather = "--context-parallel-algo kvallgather_cp_algo"
    launches = [
        ("pretrain", f"{MOE} {ring} --fix-sub-seq-length 5 --use-fused-ring-attention-update"),
        ("pretrain", f"{MOE} {ring} --reset-attention-mask --bf16"),
        (
            "pretrain",
            f"{DENSE} {ring} {LATENT} --v-head-dim 6 {gather} --position-embedding-type rope",
        ),
    ]
    sides = npu.run_on_ranks(2, train_here, launches), run_on_ranks(2, train_here, launches)
    assert npu.calls["npu_ring_attention_update"] and npu.calls["npu_fusion_attention_grad"] and not npu.fallbacks
    for index, (_, flags) in enumerate(launches):
        actual, expected = (figures("".join(logs[index] for logs in side)) for side in sides)
        assert actual == pytest.approx(expected, rel=2e-2 if "--bf16" in flags else 1e-4), flags


def test_gpt_oss_equals_the_cpus_with_no_fallback(npu):
    model = [word for word in MOE.split() if word not in ("--swiglu", "--disable-bias-linear", "--qk-layernorm")]
    flags = f"{' '.join(model)} {KERNELS} --train-iters 2 --use-cpu-initialization --num-workers 0 --quick-geglu"
    flags += " --glu-linear-offset 1 --swiglu-limit 0.125 --softmax-type learnable --interleave-sliding-window 4"
    launches = [("pretrain", f"{flags} {TP} {FAST}"), ("pretrain", f"{flags} {EP} {OVERLAP} --bf16")]
    sides = npu.run_on_ranks(2, train_here, launches), run_on_ranks(2, train_here, launches)
    assert npu.calls["npu_swiglu_backward"] and not npu.fallbacks
    for index, tolerance in enumerate((1e-4, 2e-2)):
        actual, expected = (figures("".join(logs[index] for logs in side)) for side in sides)
        assert actual == pytest.approx(expected, rel=tolerance)


def attention_errors():
    cases = [case for case in (*CASES, *TORCH_CASES, *PORTABLE_CASES) if case.name.startswith("attention")]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a cap passes Ascend's kernel by
        return {case.name: case.error(device.current_device(), torch.float32) for case in cases}


def test_windows_sinks_and_caps(npu):
    (errors,) = npu.run_on_ranks(1, attention_errors)
    assert max(errors.values()) < 1e-4, errors


def test_the_example_trains_saves_and_resumes_in_ascends_kernels(npu, tmp_path):
    def example(flags=""):
        short = "--train-iters 4 --log-interval 1 --eval-iters 1 --seq-length 32"
        command = ["bash", "examples/pretrain_moe_npu.sh", *f"{short} {flags}".split()]
        job = {"PYTHON": sys.executable, "NPROC_PER_NODE": "2", "MASTER_PORT": str(free_port())}
        return npu.launch(command, OUTPUT_DIR=str(tmp_path), **job)

    whole = example(f"--save {tmp_path}/unbroken")
    named = set(re.findall(r"npu_\w+", whole.partition("kernels:")[2].partition("iteration")[0]))
    assert len(named) >= 10 and named <= set(npu.calls) and not npu.fallbacks
    assert list(logged_steps(example("--exit-interval 2"))) == [1, 2]
    assert figures(example()) == figures(whole, after=2)


def test_phases_are_timed_by_events_and_a_late_rank_is_named(npu, tmp_path):
    case = delays.Case(f"{MOE} {KERNELS} {EP} --use-cpu-initialization --num-workers 0", "data", 1)
    log, _ = npu.run_on_ranks(2, delays.run_case, case, tmp_path, "--train-iters 4 --timing-log-level 1", 1.0)[-1]
    assert set(re.findall(r"rank (\d) on \S+ is slow in data", log)) == {"1"}, log
    assert {"forward-compute", "backward-compute", "expert-parallel-comm", "optimizer"} < set(tables(log)[-1])


def planted_slow_ops():
    with scanning_in_int64(), pytest.raises(SlowOpError, match=r"cumsum .* AI CPU"):
        commands._train(f"{MOE} {KERNELS} --bf16")
    marks = torch.zeros(2, 3, dtype=torch.int32, device=device.current_device())
    with pytest.raises(SlowOpError, match=r"scatter.value_reduce.* falls back to the host"):
        marks.scatter_(1, marks.long(), 1, reduce="add")


def test_an_int64_scan_fails_a_step_and_a_host_fallback_is_refused(npu):
    npu.run_on_ranks(1, planted_slow_ops)


def costs_of(all_settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a capacity passes Ascend's permutation by
        return [costs.of_a_pass(torch.bfloat16, settings) for settings in all_settings]


@pytest.mark.parametrize("ranks", [1, 2])
def test_launches_and_host_syncs(npu, ranks):
    cases = {name: case for name, case in costs.SYNCS.items() if case[0] == ranks}
    settings = [case[1] for case in cases.values()] + [{"num_moe_experts": n} for n in (4, 128)]
    for *counts, few, many in npu.run_on_ranks(ranks, costs_of, settings):
        assert [len(each.syncs) for each in counts] == [case[2] for case in cases.values()]
        assert few.launches == many.launches and 30 < len(few.launches) <= 45


def too_large_ids(counts):
    ids = torch.arange(50, 66)
    return [
        [{"tokens": ids, "labels": ids % 7, "loss_mask": torch.ones(16), "position_ids": ids - 50}] * 40,
        None,
        None,
    ]


def ids_outside_the_vocabulary():
    ids, event = torch.arange(9, device=device.current_device()), torch.npu.Event
    event.query = lambda self: False  # the device is still busy
    with counted() as counts:
        require_within_vocabulary(ids, 8, "token id")
    assert counts.syncs == []
    with pytest.raises(VocabularyError, match="token id is outside the vocabulary of 8: 8"):
        finish_checks()
    run = MegatronEngine(
        initialize_megatron(argv=f"{MOE} {KERNELS}".split()), too_large_ids, gpt.model_provider, gpt.forward_step
    )
    before = [param.detach().clone() for param in run.model[0].parameters()]
    with pytest.raises(VocabularyError, match="is outside the vocabulary"):
        run.train_step()
    assert all(map(torch.equal, before, run.model[0].parameters()))


def test_ids_are_checked_without_a_wait_and_before_the_step(npu):
    npu.run_on_ranks(1, ids_outside_the_vocabulary)
