"""Findings, and the Markdown tables that show them. Rows are printed as they come, so a crash loses none."""

import dataclasses
from collections.abc import Sequence


@dataclasses.dataclass(frozen=True)
class Finding:
    name: str
    cells: Sequence[str] = ()
    problem: str | None = None
    remark: str | None = None

    @property
    def verdict(self) -> str:
        if self.problem:
            return f"FAILED: {self.problem}"
        return f"ok; {self.remark}" if self.remark else "ok"


@dataclasses.dataclass(frozen=True)
class Table:
    columns: dict[str, int]  # title and width, of all but the verdict

    def _line(self, cells: Sequence[str], verdict: str) -> str:
        filled = [*cells, *[""] * (len(self.columns) - len(cells))]
        padded = [cell.ljust(width) for cell, width in zip(filled, self.columns.values(), strict=True)]
        return f"| {' | '.join(padded)} | {' '.join(verdict.replace('|', '/').split())} |"

    def heading(self) -> str:
        rule = self._line(["-" * width for width in self.columns.values()], "------")
        return f"\n{self._line(list(self.columns), 'result')}\n{rule}"

    def row(self, finding: Finding) -> str:
        return self._line([finding.name, *finding.cells], finding.verdict)
