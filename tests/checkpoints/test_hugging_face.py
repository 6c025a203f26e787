"""Starting from a Hugging Face folder, and exporting while training."""

import json

import pytest
import torch
from safetensors.torch import load_file

from megatron_npu.core.dist_checkpointing import load_common_state_dict
from tests.training.commands import MOE, figures, pretrain_on, refusal_on

EXPORTABLE = f"{MOE} --norm-epsilon 1e-6"


def test_each_save_is_exported_and_a_run_that_starts_from_the_export_carries_its_files(tmp_path):
    pytest.importorskip("transformers")
    first = f"{EXPORTABLE} --save {tmp_path}/first --save-interval 1 --train-iters 2 --most-recent-k 1"
    pretrain_on(2, f"{first} --enable-mg2hf-convert --async-save")
    assert (tmp_path / "first/mg2hf_iteration1/config.json").exists()
    exported = tmp_path / "first/mg2hf_iteration2"
    (exported / "generation_config.json").write_text(json.dumps({"top_k": 7}))

    second = f"{EXPORTABLE} --load {exported} --save {tmp_path}/second --enable-hf2mg-convert --enable-mg2hf-convert"
    expected = figures(pretrain_on(1, f"{EXPORTABLE} --load {tmp_path}/first --finetune"))
    found = figures(pretrain_on(2, f"{second} --exit-interval 3")) | figures(pretrain_on(1, second))
    assert found == pytest.approx(expected, rel=1e-4)
    last = tmp_path / "second/mg2hf_iteration5"
    assert json.loads((last / "generation_config.json").read_text()) == {"top_k": 7}
    before, after = (load_file(next(folder.glob("*.safetensors"))) for folder in (exported, last))
    assert before.keys() == after.keys() and not any(torch.equal(before[key], after[key]) for key in before)


def test_a_checkpoint_carries_the_files_of_hf_cfg_dir(tmp_path):
    flags = f"{MOE} --train-iters 1 --save {tmp_path}/run --hf-cfg-dir {tmp_path}"
    assert "has no config.json" in refusal_on(1, flags)
    (tmp_path / "config.json").write_text("{}")
    pretrain_on(1, flags)
    assert load_common_state_dict(tmp_path / "run/iter_0000001")["hugging_face_files"] == {"config.json": b"{}"}


def test_converting_needs_something_to_load(tmp_path):
    assert "--enable-hf2mg-convert" in refusal_on(1, f"{MOE} --load {tmp_path} --enable-hf2mg-convert")
