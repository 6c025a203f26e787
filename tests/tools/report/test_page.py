import base64
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import zlib
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

import megatron_npu
from docs.generate_runs import write_runs
from megatron_npu.tools import cli
from megatron_npu.tools.report import panels
from megatron_npu.tools.report.runs import Series
from tests.tools.report.files import metrics_lines, step_line, write

MARKUP = "</script><!--<script><img src=x onerror=alert(1)></pre>$data ${script} &amp; \u2028 \x1b[2J 损失"


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], {}
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if self.tags:
            tag, attributes = self.tags[-1]
            self.texts.setdefault(attributes.get("id", tag), data)

    def lines(self, title):
        """By run, the steps and the values of a panel."""
        data = json.loads(self.texts["data"])

        def unpacked(place):
            width, text = data["arrays"][place]
            planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(width, -1)
            return planes.T.copy().view(f"<f{width}").ravel()

        (panel,) = (panel for section in data["sections"] for panel in section["panels"] if panel["title"] == title)
        return {line["run"]: (unpacked(line["gaps"]).cumsum(), unpacked(line["values"])) for line in panel["lines"]}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report(*words):
    cli.main(["report", *map(str, words)])
    return Page(Path("report.html").read_text(encoding="utf-8"))


def test_a_log_and_a_folder_are_overlaid_and_their_parting_is_printed(capsys):
    write(Path("old.log"), [step_line(step, 4) for step in (1, 2, 3)])
    write(Path("new/checkpoints/metrics.jsonl"), metrics_lines({1: 4, 2: 4.25, 3: 1e300, 4: "nan"}))
    page = report("old.log", "new")
    assert "new parts from old.log at step 2: its loss is 6.25% higher" in capsys.readouterr().out
    np.testing.assert_equal(page.lines("Loss"), {0: ([1, 2, 3], [4] * 3), 1: ([1, 2, 3, 4], [4, 4.25, 1e300, np.nan])})
    assert page.lines("Gradient norm").keys() == {0}
    report("old.log", "--tolerance", "0.1", "new", "--labels", "A", "B")
    assert "B parts from A at step 3" in capsys.readouterr().out


def test_users_text_stays_text_and_the_page_fetches_nothing(capsys):
    plain = report(write(Path("plain"), metrics_lines({1: 4})))
    records = [
        {"iteration": 1, "lm loss": 4, MARKUP: 1, f"lm loss validation/{MARKUP}": 2},
        {"iteration": 1, "event": MARKUP, "message": MARKUP + "\ud800"},
    ]
    page = report(write(Path("<b>\udcff"), map(json.dumps, records)), "--labels", MARKUP)
    assert page.tags == plain.tags and "\x1b" not in capsys.readouterr().out
    (run,) = json.loads(page.texts["data"])["runs"]
    assert (run["label"], run["path"], run["events"]) == (MARKUP, "<b>\udcff", [[1, MARKUP, MARKUP + "\ud800"]])
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write", page.texts["script"])
    (policy,) = (attributes["content"] for _, attributes in page.tags if "http-equiv" in attributes)
    hashes = [
        base64.b64encode(hashlib.sha256(page.texts[tag].encode()).digest()).decode() for tag in ("script", "style")
    ]
    assert policy == "default-src 'none'; script-src 'sha256-{}'; style-src 'sha256-{}'".format(*hashes)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "'missing' does not exist"),
        ([""], "path is empty"),
        (["."], "holds no metrics.jsonl or checkpoints/metrics.jsonl"),
        (["run", "other"], "'other' holds no logged step"),
        (["run", "--output", "./run"], "would be overwritten"),
        (["run", "--output", "other/page.html"], "cannot write"),
        (["run", "--output", ""], "cannot write"),
        (["run", "--labels", "a", "b"], "2 names for 1 runs"),
        (["run", "--tolerance", "nan"], "--tolerance is nan"),
        (["run", "--tolerence", "1"], "did you mean --tolerance"),
        (["obs://bucket/run"], "is a URL"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(capsys, words, message):
    before = {path: path.read_text() for path in (write(Path("run"), [step_line(1, 4)]), write(Path("other"), ["hi"]))}
    with pytest.raises(SystemExit, match="2"):
        report(*words)
    assert message in capsys.readouterr().err and {path: path.read_text() for path in Path().iterdir()} == before


def test_thinning_keeps_every_spike(monkeypatch):
    rng = np.random.default_rng(0)
    for count in rng.integers(101, 5000, 30):
        series = Series(np.arange(count), rng.normal(size=count))
        steps, values = panels.extremes(series, 100)
        assert len(steps) <= 100 and np.array_equal(series.values[steps], values)
        assert (values.min(), values.max()) == (series.values.min(), series.values.max())
    monkeypatch.setattr(panels, "_MOST_FURTHER_POINTS", 1000)
    page = report(write(Path("run"), (json.dumps({"iteration": n, "lm loss": n, "x": n}) for n in range(3000))))
    assert len(page.lines("Loss")[0][0]) == 3000 and len(page.lines("x")[0][0]) == 1000


def test_it_needs_no_torch(monkeypatch):
    write_runs(Path(), 100)
    monkeypatch.setenv("PYTHONPATH", str(Path(megatron_npu.__file__).parents[1]))
    program = "import sys, megatron_npu.tools.cli as cli; cli.main(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, "report", "old.log", "new"], check=True)
    assert Page(Path("report.html").read_text(encoding="utf-8")).lines("TFLOP/s per device").keys() == {0, 1}


@pytest.mark.slow
def test_a_browser_draws_the_page_and_finds_the_same_parting(capsys):
    if not (browser := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    write_runs(Path(), 2000)
    report("old.log", "new", "--labels", "old", "<img src=x>")
    step = re.search(r"parts from old at step (\d+)", capsys.readouterr().out)[1]
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0) + [f"--user-data-dir={Path.cwd()}/profile"]
    flags += ["--virtual-time-budget=20000", "--dump-dom", Path("report.html").absolute().as_uri()]
    drawn = Page(subprocess.run([browser, *flags], check=True, capture_output=True, text=True, timeout=60).stdout)
    assert drawn.texts["h2"] == f"<img src=x> parts from old at step {step}"
    assert sum(tag == "canvas" and "width" in attributes for tag, attributes in drawn.tags) == 14
