"""What a release stored opens whole in every later one.

Each `format_N` folder was written by the release of that format and is never written again: a corpus, a checkpoint of
step 3 at EP=2, its flags, and the log of the same run without a break.
"""

import shutil
from pathlib import Path

import pytest

from tests.training.commands import figures, pretrain_on

FOLDERS = sorted(Path(__file__).parent.glob("format_*"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (2, "--pipeline-model-parallel-size 2")])
def test_a_stored_run_goes_on_as_it_would_have(folder, ranks, layout, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "stored")
    flags = f"{(copy / 'flags.txt').read_text()} --data-path {copy}/corpus_text_document --save {copy}/checkpoint"
    resumed = figures(pretrain_on(ranks, f"{flags} {layout}"))
    assert resumed == pytest.approx(figures((copy / "unbroken.log").read_text(), after=3), rel=1e-5)


def test_the_format_that_is_written_today_has_a_stored_run():
    from megatron_npu.core.dist_checkpointing.directory import FORMAT_VERSION

    assert f"format_{FORMAT_VERSION}" in [folder.name for folder in FOLDERS]
