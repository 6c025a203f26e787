"""Every relative link of the manual leads to a file, and to a heading in it if the link names one."""

import collections
import re

from tests.training.commands import ROOT


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors_of(page):
    """As GitHub makes them. A heading that comes again gets a number."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    texts = (re.sub(r"\]\(.*?\)", "", heading).strip().lower() for heading in headings)
    counts = collections.Counter(re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in texts)
    return {f"{name}-{number}" if number else name for name, count in counts.items() for number in range(count)}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield link


def test_every_link_of_the_manual_resolves():
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    assert [f"{page.relative_to(ROOT)}: {link}" for page in pages for link in broken_links(page)] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `plan` & more\n## Limits\n## Limits\n```bash\n# comment\n```\n"
        "[a](#plan--more) [`b`](page.md#limits-1) [c](https://example.org/x) `f[0](x)`\n"
        "[d](#comment) [e](page.md#limits-2) ![f](gone.png)\n"
    )
    assert list(broken_links(page)) == ["#comment", "page.md#limits-2", "gone.png"]
