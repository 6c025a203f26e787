import sys

import pytest

from tests.training.commands import free_port, launch

ANSWERS = ["The cow says moo.", "The owl eats mice.", "The bee lives in the hive."]


def summary_of(output):
    """By title, the lines under it."""
    sections = output.rpartition("== The questions")[2].rpartition("The tuned model")[0].split("\n== ")
    return {section.partition("\n")[0]: section.strip().splitlines()[1:] for section in sections[1:]}


@pytest.mark.slow
def test_each_stage_changes_the_answers_and_a_second_run_trains_nothing(tmp_path):
    pytest.importorskip("transformers")
    environment = {"PYTHON": sys.executable, "OUTPUT_DIR": str(tmp_path / "my runs"), "MASTER_PORT": str(free_port())}
    status, first = launch(["bash", "examples/finetune.sh"], 600, **environment)
    assert status == 0, first
    before, tuned, preferred = summary_of(first).values()
    assert set(before).isdisjoint(ANSWERS) and any("cut off" in line for line in before)
    assert tuned == ANSWERS
    assert preferred == [f"Good question! {answer}" for answer in ANSWERS]
    sample = tmp_path / "my runs/sample"
    records = (sample / "chats.jsonl").read_text() + (sample / "pairs.jsonl").read_text()
    assert not any(text in records for text in [*ANSWERS, *(sample / "questions.txt").read_text().splitlines()])

    status, second = launch(["bash", "examples/finetune.sh"], 600, **environment)
    assert status == 0 and "iteration" not in second and summary_of(second) == summary_of(first), second
