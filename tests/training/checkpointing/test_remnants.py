"""Weights that are there in part stop a run. Only a folder with no trace of any means a fresh start."""

import json
import shutil

import pytest

from megatron_npu.training.checkpointing.folders import TRACKER
from tests.training.commands import DENSE, logged_steps, pretrain_on, refusal_on

SHORT = f"{DENSE} --num-layers 1 --train-iters 2"
NEWEST = "iter_0000002"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    pretrain_on(1, f"{SHORT} --save {root} --save-interval 1")
    return root


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("{}")


@pytest.mark.parametrize(
    ("lost", "complaint"),
    [
        ([".metadata"], "but no .metadata"),
        (["metadata.json"], "but no metadata.json"),
        ([".metadata", "metadata.json", "common.pt"], "(__0_0.distcp)"),
        ([".metadata", "common.pt", "__0_0.distcp"], "(metadata.json)"),
    ],
)
def test_a_copy_that_lacks_files_is_refused(finished, tmp_path, lost, complaint):
    copy = shutil.copytree(finished / NEWEST, tmp_path / "copy", ignore=lambda *_: lost)
    assert complaint in refusal_on(2, f"{SHORT} --load {copy}")
    assert complaint in refusal_on(1, f"{SHORT} --save {copy}")


@pytest.mark.parametrize("marker", [None, "{", json.dumps({"format_version": 99})])
def test_without_the_tracker_a_damaged_newest_checkpoint_is_not_passed_over(finished, tmp_path, marker):
    root = shutil.copytree(finished, tmp_path / "run", ignore=lambda *_: [TRACKER, "metadata.json"])
    shutil.copy(finished / "iter_0000001/metadata.json", root / "iter_0000001")
    if marker:
        (root / NEWEST / "metadata.json").write_text(marker)
    for flag in ("--load", "--save"):
        assert f"holds {NEWEST}, which may be damaged" in refusal_on(1, f"{SHORT} {flag} {root}")
    (root / TRACKER).write_text("1")
    assert list(logged_steps(pretrain_on(1, f"{SHORT} --save {root}"))) == [2]


@pytest.mark.parametrize(
    ("file", "load", "complaint"),
    [
        ("model-00001-of-00002.safetensors", "", "no config.json"),
        ("tokenizer_config.json", "", "no config.json"),
        ("model.safetensors", "model.safetensors", "is a file"),
        ("mp_rank_00/distrib_optim.pt", "", "no mp_rank_*/model_optim_rng.pt"),
        ("iter_0000100/mp_rank_00/model_optim_rng.pt", "", f"no {TRACKER}"),
        ("release/mp_rank_00/model_optim_rng.pt", "", f"no {TRACKER}"),
        ("iter_0000100/common.pt", "iter_0000050", "is not there"),
        ("snapshots/5f1e/model.safetensors", "", "snapshots/5f1e has weights"),
        ("ckpt/iter_0000100/common.pt", "", "ckpt has weights"),
        ("model.safetensors.part", "", "no config.json"),
        ("iter_0000100.tar.gz", "", "unpack or convert"),
        ("Qwen3-8B/model.safetensors", "qwen3_8b", "Qwen3-8B' has weights"),
        ("run/iter_0000100/common.pt", "Run", "run' has weights"),
    ],
)
def test_other_traces_of_weights_are_refused(tmp_path, file, load, complaint):
    make(tmp_path, file)
    assert complaint in refusal_on(1, f"{SHORT} --load {tmp_path / load}")


def test_a_link_that_leads_nowhere_is_refused(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    assert "unmounted, which is not there" in refusal_on(1, f"{SHORT} --load {tmp_path}/link")


def test_a_launch_that_needs_weights_says_whether_its_load_is_absent_or_empty(tmp_path):
    flags = f"{SHORT} --exit-on-missing-checkpoint"
    assert "give --load, or drop --exit-on-missing-checkpoint" in refusal_on(1, flags)
    assert "fix the path, or drop --exit-on-missing-checkpoint" in refusal_on(1, f"{flags} --load {tmp_path}")


def test_what_a_run_leaves_before_its_first_checkpoint_is_an_empty_folder(tmp_path):
    unfinished = [f"iter_0000001/{name}" for name in ("metadata.json.unfinished", "__0_0.distcp", "common.pt")]
    make(tmp_path, *unfinished, "metrics.jsonl", "metadata.json", "logs/train.log", f"{TRACKER}.tmp", ".a.claim-lost")
    assert "interrupted" in refusal_on(1, f"{SHORT} --load {tmp_path}/iter_0000001")
    assert "starts from random weights" in pretrain_on(1, f"{SHORT} --load {tmp_path}")
    assert "starts from random weights" in pretrain_on(1, f"{SHORT} --load {tmp_path}/Logs")
    make(tmp_path, "tokenizer_config.json", "code.zip", "another_run/iter_0000005/common.pt")
    assert "starts from random weights" in pretrain_on(1, f"{SHORT} --load {tmp_path}/ --save {tmp_path}")
