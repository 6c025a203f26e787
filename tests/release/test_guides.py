"""Runs each page of docs/guides as its reader would, and holds the result against what the page promises.

The `bash` and `python` blocks of a page run in order from one shell, and each `python` block is a program of its own.
Each line of a `text` block must then be in the output, with any figures, and with any text in place of `...`.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.training.commands import ROOT, free_port, launch, logged_steps

PAGES = sorted((ROOT / "docs/guides").glob("*.md"))
NOT_RUN = "# Not run by the tests: "
NUMBER = r"\d[\d,]*(?:\.\d+)?(?:[eE][-+]\d+)?"


def blocks_of(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


def script_of(page):
    forms = {"bash": "{}", "python": "python - <<'END_OF_BLOCK'\n{}END_OF_BLOCK\n"}
    blocks = [(kind, code) for kind, code in blocks_of(page) if kind in forms and not code.startswith(NOT_RUN)]
    return "".join(forms[kind].format(code) for kind, code in blocks)


def is_printed(line, output):
    def plain(text):
        return re.sub(r"[ \t]+", " ", re.sub(NUMBER, "0", text))

    pieces = [re.escape(piece.strip()) for piece in re.split(r"\.{3,}", plain(line))]
    return re.search(".*".join(filter(None, pieces)), plain(output)) is not None


def metrics_of(run, name):
    """By iteration, that figure."""
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {record["iteration"]: record[name] for record in records if name in record}


def check_continue_pretraining(output, outputs):
    before, after = map(float, re.findall(r"^all data \| lm loss: (\S+)", output, re.MULTILINE))
    assert after < before / 2


def check_fine_tuning(output, outputs):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    out = outputs / "fine-tuning"
    for run in ("sft", "lora"):
        first, *_, last = metrics_of(out / run, "lm loss").values()
        assert last < first / 2
    first, *_, last = metrics_of(out / "dpo", "rewards/margins").values()
    assert last > max(first, 0)
    assert output.count("The cow says moo.\n") == 2 and "cut off" not in output  # after SFT, and after DPO

    tokens, load = torch.arange(32)[None], AutoModelForCausalLM.from_pretrained
    base = load(outputs / "sample/model")
    untuned, merged = base(tokens).logits, load(out / "lora-merged")(tokens).logits
    adapted = PeftModel.from_pretrained(base, out / "lora-adapter")(tokens).logits
    assert (merged - adapted).abs().max() < 1e-3 * (merged - untuned).abs().max()


def check_from_mindspeed(output, outputs):
    assert "refused, with status 2" in output
    assert "new stays within 0.1% of old at all 20 steps" in output
    assert "--no-save-" not in output
    assert "EP=1" in (outputs / "from-mindspeed/old.log").read_text()


def check_first_hour_on_an_npu(output, outputs):
    assert len(re.findall(r"All \d+ checks passed", output)) == 2
    first, *_, last = (step["lm loss"] for step in logged_steps(output).values())
    assert last < first < 7.6
    assert (outputs / "first-hour/example/loss.png").exists()


def check_long_run(output, outputs):
    run = outputs / "long-run/run"
    assert re.findall(r"resumed from \S+, at iteration (\d+)", output) == ["20", "20"]  # the restart and the rollback
    assert re.findall(r"iteration (\d+) \| spike: the loss", output) == ["26"]
    assert re.findall(r"skipping iteration (\d+)", output) == ["25", "26"]
    assert sorted(folder.name for folder in run.glob("iter_*")) == ["iter_0000020", "iter_0000030", "iter_0000040"]
    assert metrics_of(run, "event") == {20: "rollback"}
    validation = metrics_of(run, "lm loss validation")
    assert list(validation) == [10, 20, 30, 40] and validation[40] < 1.1 * validation[20]
    assert "rollback" in (outputs / "long-run/report.html").read_text()


def check_library(output, outputs):
    before, after = map(float, re.findall(r"moo \S+, woof (\S+)", output))
    assert before < 0.1 < 0.5 < after and "resumed at step 20, and the optimizer has made 20 steps" in output
    first, *_, last = map(float, re.findall(r"reward (\d\.\d+),", output))
    assert first < 0.2 and last > 0.35  # guessing gives 0.11


CHECKS = {
    "library": check_library,
    "continue-pretraining": check_continue_pretraining,
    "fine-tuning": check_fine_tuning,
    "from-mindspeed": check_from_mindspeed,
    "first-hour-on-an-npu": check_first_hour_on_an_npu,
    "long-run": check_long_run,
}


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """Links to the checkout, with an `outputs` of its own. The guides share it, as they do for a reader."""
    folder = tmp_path_factory.mktemp("checkout")
    for entry in ROOT.iterdir():
        if entry.name != "outputs" and not entry.name.startswith("."):
            (folder / entry.name).symlink_to(entry)
    return folder


def marked(page):
    return pytest.param(page, id=page.stem, marks=[] if page.stem in ("library", "long-run") else [pytest.mark.long])


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if script_of(page)])
def test_a_guide_does_what_it_says(page, checkout):
    pytest.importorskip("transformers")
    port = str(free_port())
    status, output = launch(
        ["bash", "-euo", "pipefail", "-c", f'cd "$CHECKOUT"\n{script_of(page)}'],
        900,
        CHECKOUT=str(checkout),
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        PYTHONPATH=str(ROOT),
        MASTER_PORT=port,
        PET_MASTER_PORT=port,  # torchrun's default for --master-port
    )
    assert status == 0, output
    shown = [line for kind, text in blocks_of(page) if kind == "text" for line in text.splitlines()]
    assert [line for line in shown if not is_printed(line, output)] == [], output
    if check := CHECKS.get(page.stem):
        check(output, checkout / "outputs")


def test_no_guide_escapes_the_test():
    assert {page.stem for page in PAGES if not script_of(page)} == {"README"}
    assert CHECKS.keys() <= {page.stem for page in PAGES}
    for kind, code in (block for page in PAGES for block in blocks_of(page)):
        assert kind in ("bash", "python", "text", "json", "yaml"), code
        if kind == "bash" and code.startswith(NOT_RUN):
            subprocess.run(["bash", "-n", "-c", code], check=True)


def test_sample_output_may_differ_only_in_figures_and_gaps():
    output = "step  12 | loss: 1.5E-01 | norm: 3\nsaved"
    assert is_printed("step 7 | ... | norm: 1,024.5", output)
    assert not is_printed("step 7 | lm loss: 0.2", output)
    assert not is_printed("step 7 ... saved", output)
