"""Validation on fixed samples, and `--skip-train`."""

import re

import pytest

from tests.core.datasets.corpora import random_documents, write_corpus
from tests.training.commands import BASE, DENSE, logged_steps, pretrain_on, refusal_on


def scores(log):
    found = re.findall(r"loss at iteration (\d+)(?: on (\w+) set ?(\S*))? \| lm loss value: (\S+)", log)
    return {(int(iteration), split, corpus): float(loss) for iteration, split, corpus, loss in found}


def test_the_same_weights_give_the_same_loss_on_any_layout_for_each_corpus(tmp_path):
    a, b = (
        write_corpus(tmp_path / name, random_documents(seed, count))
        for name, seed, count in (("a", 0, 30), ("b", 1, 99))
    )
    model = f"{BASE} --vocab-size 1000 --split 70,30,0 --eval-iters 2 --eval-fixed-samples"
    run = f"{model} --data-path 3 {a} 1 {b} --save {tmp_path}/run"
    trained = scores(pretrain_on(1, f"{run} --train-iters 2 --eval-interval 2"))
    final = {corpus: trained[2, "validation", corpus] for corpus in ("", a, b)}
    assert trained[2, "", ""] == final[""] == pytest.approx(0.75 * final[a] + 0.25 * final[b]) and final[a] != final[b]

    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}
    for layout in ("--micro-batch-size 4", "--pipeline-model-parallel-size 2 --micro-batch-size 1"):
        log = pretrain_on(2, f"{run} {layout} --skip-train --seed 5 --train-iters 99")
        assert not logged_steps(log)
        assert {corpus: x for (_, _, corpus), x in scores(log).items()} == pytest.approx(final, rel=1e-5)
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "run").rglob("*")}

    # The smaller corpus has an odd number of samples, fewer than are asked for. Each counts once.
    alone = f"{model} --data-path {a} --load {tmp_path}/run --skip-train --micro-batch-size 1 --global-batch-size 1"
    assert scores(pretrain_on(1, f"{alone} --eval-iters 99"))[2, "validation", ""] == pytest.approx(final[a], rel=1e-5)


def test_skip_train_refuses_to_evaluate_nothing_or_a_checkpoint_that_is_not_there(tmp_path):
    flags = f"{DENSE} --skip-train --eval-iters 1"
    for place, fix in (("--load", "fix the path"), ("--save", "give --load")):
        assert f"{fix}, or drop --skip-train" in refusal_on(1, f"{flags} {place} {tmp_path}/absent")
    assert scores(pretrain_on(1, flags))
    corpus = write_corpus(tmp_path / "a", random_documents(0, 30))
    assert "no data to evaluate" in refusal_on(1, f"{BASE} --skip-train --eval-iters 1 --data-path {corpus} --split 1")
