"""Starting from a Hugging Face folder, and exporting while training."""

import json

import pytest
import torch
from safetensors.torch import load_file

from megatron_npu.core.dist_checkpointing import load_common_state_dict
from megatron_npu.training.hugging_face import assets
from tests.launcher import run_on_ranks
from tests.training.checkpointing.runs import saved, train_with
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


def test_a_config_that_cannot_be_exported_is_refused_before_the_first_step(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    flags = f"{EXPORTABLE} --save {tmp_path}/run --hf-cfg-dir {tmp_path} --enable-mg2hf-convert"
    assert "model_type 'gpt2'" in refusal_on(1, flags)
    assert not any((tmp_path / "run").iterdir())


def _train_with_a_full_disk_for_exports(flags):
    def fill_the_disk(files, folder):
        raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assets, "write_assets", fill_the_disk)
        return train_with(flags)


def test_a_failed_export_is_a_warning_and_resuming_redoes_it(tmp_path):
    flags = f"{EXPORTABLE} --save {tmp_path} --save-interval 1 --train-iters 2 --enable-mg2hf-convert"
    outputs, errors = zip(*run_on_ranks(2, _train_with_a_full_disk_for_exports, flags), strict=True)
    assert not any(errors) and saved(tmp_path) == (2, [1, 2])
    assert "warning: iteration 1 was not exported" in outputs[0] and "No space left" in outputs[0]
    assert "exported iteration 2" in pretrain_on(2, flags)
    assert (tmp_path / "mg2hf_iteration2/config.json").exists()
    assert "exported" not in pretrain_on(2, flags)


def test_converting_needs_something_to_load(tmp_path):
    assert "--enable-hf2mg-convert" in refusal_on(1, f"{MOE} --load {tmp_path} --enable-hf2mg-convert")
