import json

import pytest

from tests.training.commands import EP, MOE, logged_steps, pretrain_on, refusal_on

pytest.importorskip("matplotlib")


def test_a_resumed_run_draws_the_whole_curve(tmp_path):
    flags = f"{MOE} {EP} --plot-dir {tmp_path} --save {tmp_path}/run"
    first = pretrain_on(2, f"{flags} --exit-interval 3")
    history = tmp_path / "losses.jsonl"
    with history.open("a") as file:  # as a kill after the checkpoint leaves it
        file.write('{"iteration": 4, "lm loss": 99}\n{"iteration": 5, "lm')
    second = pretrain_on(2, flags)

    records = [json.loads(line) for line in history.read_text().splitlines()]
    assert [record["iteration"] for record in records] == [1, 2, 3, 4, 5]
    logged = [step["lm loss"] for step in logged_steps(first + second).values()]
    assert [record["lm loss"] for record in records] == pytest.approx(logged)
    assert {path.name for path in tmp_path.glob("*.png")} == {"loss.png", "expert-load.png"}


def test_a_folder_that_cannot_be_written_stops_every_rank_at_the_start(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be written" in refusal_on(2, f"{MOE} --plot-dir {tmp_path}/file/plots")
