"""Programs written for Megatron run once they are ported, and a fork outside the tree trains and resumes."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

from megatron_npu.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron_npu.core.dist_checkpointing import load_plain_tensors
from megatron_npu.tools.upstream.port import plan_port, write_port
from tests.launcher import run_on_ranks
from tests.training.commands import DENSE, EP, MOE, ROOT, TP, figures, logged_steps, pretrain_on, torchrun
from tests.upstream.scripts import run_script


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = shutil.copytree(Path(__file__).parent / "programs", tmp_path_factory.mktemp("project") / "programs")
    port = plan_port(folder)
    assert len(port.changed) == 2 and not (port.lacking or port.left or port.to_review), port.lacking
    write_port(port)
    return folder


def _loops(script, folder, variations):
    main = runpy.run_path(str(script))["main"]
    return [main(f"{folder}/{index}", **variation) for index, variation in enumerate(variations)]


def assert_loops_train_alike(programs, folder, variations, tolerance=1e-4, **shared):
    script = programs / "core_loop.py"
    (serial,) = run_on_ranks(1, _loops, script, folder / "serial", [shared])[0]
    assert serial[-1] == pytest.approx(serial[-2], rel=tolerance) and serial[-1] < serial[0] - 0.1
    results = run_on_ranks(2, _loops, script, folder, [{**shared, **variation} for variation in variations])[0]
    for variation, losses in zip(variations, results, strict=True):
        assert losses == pytest.approx(serial, rel=tolerance), variation


def test_the_core_loop_trains_alike_in_each_style_and_layout(programs, tmp_path):
    styles = ("wrapped", "copied gradients", "distributed optimizer")
    variations = [{"tp": 2}, {"pp": 2}, *({"style": style} for style in styles), {"style": "wrapped", "pp": 2}]
    assert_loops_train_alike(programs, tmp_path, variations)


def test_the_core_loop_trains_experts_on_a_corpus(programs, tmp_path):
    builder = IndexedDatasetBuilder(f"{tmp_path}/corpus.bin", dtype=np.uint16)
    for start in range(40):
        builder.add_item((start + np.arange(20 + start)) % 17)
        builder.end_document()
    builder.finalize(f"{tmp_path}/corpus.idx")
    variations = [{"style": "wrapped", "ep": 2}, {"style": "distributed optimizer", "ep": 2}]
    assert_loops_train_alike(programs, tmp_path, variations, experts=4, corpus=f"{tmp_path}/corpus")


@pytest.mark.slow
@pytest.mark.parametrize("bf16", [False, True])
def test_every_style_of_the_core_loop_on_every_layout(programs, tmp_path, bf16):
    styles = ("wrapped", "distributed optimizer", *([] if bf16 else ["copied gradients"]))
    variations = [{"style": style, **layout} for style in styles for layout in ({}, {"tp": 2}, {"pp": 2})]
    assert_loops_train_alike(programs, tmp_path, variations, 1e-2 if bf16 else 1e-4, bf16=bf16)


def test_a_forks_entry_script_trains_as_ours_does(programs):
    log = run_script(2, programs / "pretrain_script.py", f"{DENSE} {TP} --train-iters 3")
    assert figures(log) == pytest.approx(figures(pretrain_on(1, f"{DENSE} --train-iters 3")), rel=1e-4)


FORK = f"{MOE} --spec gated_layer layer_spec --gate-init 0.5 --hard-token-weight 0.1 --train-iters 4"


def test_the_example_fork_trains_and_resumes_on_another_layout(tmp_path):
    script = shutil.copytree(ROOT / "examples" / "fork", tmp_path / "fork") / "pretrain_gated.py"
    serial = run_script(1, script, FORK)
    saving = f"--save {tmp_path}/run --load {tmp_path}/run"
    first = run_script(2, script, f"{FORK} {TP} {saving} --exit-interval 2")
    second = run_script(2, script, f"{FORK} {EP} {saving}")
    assert sorted(logged_steps(second)) == [3, 4]
    assert figures(first + second) == pytest.approx(figures(serial), rel=1e-4)
    for iteration, step in logged_steps(first + second).items():
        assert step["hard token loss"] == pytest.approx(logged_steps(serial)[iteration]["hard token loss"], rel=1e-4)
        assert step["lm loss"] ** 2 < step["hard token loss"] < 1.5 * step["lm loss"] ** 2
    unweighted = figures(run_script(1, script, f"{FORK} --hard-token-weight 0 --train-iters 1"))
    assert figures(serial)[1, "grad norm"] > 1.3 * unweighted[1, "grad norm"]
    gate = load_plain_tensors(tmp_path / "run" / "iter_0000004")["decoder.layers.1.gate"]
    assert (gate - 0.5).abs().min() > 0 and (gate - 0.5).abs().max() < 0.05


@pytest.mark.slow
def test_the_example_fork_starts_under_torchrun():
    status, output = torchrun(2, f"{FORK} --pipeline-model-parallel-size 2", "examples/fork/pretrain_gated.py")
    assert status == 0 and "hard token loss" in logged_steps(output)[4], output
