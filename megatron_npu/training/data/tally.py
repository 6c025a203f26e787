"""Counts and reports the records that were skipped or cut, and shows the first record."""

import collections
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence

from megatron_npu.training.data.tuning.rows import NO_LABEL, Row

_MOST_NAMES = 50  # so that a file with other keys in each record takes no more memory
_SHOWN_CHARACTERS, _SHOWN_RUNS = 400, 12


def printable(text: str) -> str:
    """Records may hold characters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


@dataclasses.dataclass
class Tally:
    records: int = 0
    cut: int = 0
    by_own_template: int = 0
    skipped: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)  # by reason
    first_skipped: dict[str, str] = dataclasses.field(default_factory=dict)
    unused: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def skip(self, reason: str, place: str) -> None:
        self.skipped[reason] += 1
        self.first_skipped.setdefault(reason, place)

    def note_unused(self, counts: Iterable[tuple[str, int]]) -> None:
        for name, count in counts:
            if name in self.unused or len(self.unused) < _MOST_NAMES:
                self.unused[name] += count

    def add(self, later: "Tally") -> None:
        self.records += later.records
        self.cut += later.cut
        self.by_own_template += later.by_own_template
        self.skipped += later.skipped
        self.first_skipped = later.first_skipped | self.first_skipped
        self.note_unused(later.unused.items())

    def reasons(self) -> list[str]:
        return [f"{n} skipped {why}, first {self.first_skipped[why]}" for why, n in sorted(self.skipped.items())]

    def lines(self, source: str) -> list[str]:
        warnings = self.reasons()
        if self.cut:
            warnings.append(f"{self.cut} cut; a cut record may lose the end of an answer, and its end token")
        warnings += [f"{name} is not used, in {count} records" for name, count in sorted(self.unused.items())]
        if self.by_own_template:
            warnings.append(
                f"{self.by_own_template} records have tools or reasoning_content, and so go through the tokenizer's "
                "own chat template"
            )
        total = f"{source}: {self.records} records, {sum(self.skipped.values())} skipped, {self.cut} cut"
        return list(map(printable, [total, *(f"  warning: {line}" for line in warnings)]))


def shown_rows(rows: Sequence[Row], decode: Callable[[list[int]], str] | None) -> list[str]:
    """A line for a record, or for each side of a pair. Without `decode`, it shows the ids."""
    rows = [row.keeping(row.segments == row.segments[0]) for row in rows]  # a packed row has further records
    names = ["record"] if len(rows) == 1 else ["chosen answer", "rejected answer"]
    return [
        f"the first {name}, with the tokens that take loss in double brackets: {_marked(row, decode)}"
        for name, row in zip(names, rows, strict=True)
    ]


def _marked(row: Row, decode: Callable[[list[int]], str] | None) -> str:
    runs = []
    for takes_loss, run in itertools.groupby(zip(row.ids, row.labels != NO_LABEL, strict=True), lambda pair: pair[1]):
        tokens = [int(token) for token, _ in run]
        text = decode(tokens) if decode else f" {' '.join(map(str, tokens))} "
        if len(text) > _SHOWN_CHARACTERS:
            text = f"{text[: _SHOWN_CHARACTERS // 2]} ... {text[-_SHOWN_CHARACTERS // 2 :]}"
        text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
        runs.append(f"[[{text}]]" if takes_loss else text)
    return printable("".join(runs[:_SHOWN_RUNS])) + " ..." * (len(runs) > _SHOWN_RUNS)
