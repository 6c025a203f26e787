import re
import sys

from tests.training.commands import ROOT, launch


def test_the_python_snippet_trains():
    (snippet,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    status, output = launch([sys.executable, "-c", snippet])
    assert status == 0, output
    first, *_, last = map(float, re.findall(r"loss (\d+\.\d+)", output))
    assert last < first / 2
