"""One line of a metrics file or of a log, as records with the metrics file's names."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

PEAK_MEMORY, PEAK_RESERVED = "peak memory (MiB)", "peak reserved (MiB)"
_MEMORY_NAMES = {"max allocated": PEAK_MEMORY, "max reserved": PEAK_RESERVED}
_LAST_STEP = 10**15  # a browser counts exactly up to here
_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_EVALUATED = re.compile(r" (validation|test)(/|$| ppl)")
_PERPLEXITY = re.compile(r" (validation|test)( ppl|/.* ppl$)")
# Found anywhere in a line: launchers put text before them, and other ranks print into the middle of a line.
_HEAD = re.compile(
    r"iteration\s+(?:(?P<step>\d{1,15})\s*/\s*\d+\s*\||(?P<event>\d{1,15}) \| (?P<kind>[\w-]+): (?P<message>.*))"
    r"|validation loss at iteration\s+(?P<evaluation>\d{1,15})"
    r"(?: on (?P<split>validation|test) set(?: (?P<corpus>[^\s|].{0,999}?))?)?\s*\|"
    r"|\(after (?P<memory>\d{1,15}) iterations\) memory \(MB\) \|"
)


class Step(NamedTuple):
    iteration: int
    figures: dict[str, float]


class Evaluation(NamedTuple):
    iteration: int
    figures: dict[str, float]


class RankMemory(NamedTuple):
    """Megatron prints one for several ranks, and the run's figure is the largest."""

    iteration: int
    figures: dict[str, float]


class Event(NamedTuple):
    iteration: int
    kind: str
    message: str


Record = Step | Evaluation | RankMemory | Event


def _numbers(values: dict[str, Any]) -> dict[str, float]:
    """`float` also reads the words for what is not finite. Text, lists and switches are not figures."""
    numbers = {}
    for name, value in values.items():
        if isinstance(value, bool):
            continue
        try:  # noqa: SIM105  (`suppress` would double the time to read a file)
            numbers[name] = float(value)
        except (TypeError, ValueError, OverflowError):
            pass
    return numbers


def _fields(text: str) -> dict[str, float]:
    """The `name: value |` fields. What follows the last bar may have been cut short."""
    pairs = (field.rpartition(":") for field in text.split("|")[:-1])
    # A field with no colon starts some other message.
    return _numbers({name.strip(): value for name, _, value in itertools.takewhile(lambda pair: pair[1], pairs)})


def log_records(line: str) -> Iterator[Record]:
    if "iteration" not in line:
        return
    line = _COLOUR.sub("", line).replace("\xa0", " ").rstrip()  # web pages put no-break spaces into a log
    heads = list(_HEAD.finditer(line))
    for head, later in itertools.zip_longest(heads, heads[1:]):
        text = line[head.end() : later.start() if later else None]
        if head["step"]:
            yield Step(int(head["step"]), _fields(text))
        elif head["event"]:
            yield Event(int(head["event"]), head["kind"], head["message"])
        elif head["memory"]:
            sizes = _fields(text).items()
            yield RankMemory(int(head["memory"]), {_MEMORY_NAMES[key]: n for key, n in sizes if key in _MEMORY_NAMES})
            if last := re.search(r"max reserved: (\d+\.\d+)$", text):  # this line has no closing bar
                yield RankMemory(int(head["memory"]), {PEAK_RESERVED: float(last[1])})
        else:
            where = (head["split"] or "validation") + (f"/{head['corpus']}" if head["corpus"] else "")
            losses = {name: value for name, value in _fields(text).items() if name.endswith(" value")}
            yield Evaluation(int(head["evaluation"]), {f"{name[:-6]} {where}": loss for name, loss in losses.items()})


def metrics_record(line: str) -> Record | None:
    """None if the line is not a whole object with an iteration."""
    values: dict[str, Any] = {}
    if (text := line.strip("\0\ufeff \t\n")).startswith("{"):  # a crash can leave zeros in a file
        with contextlib.suppress(ValueError, RecursionError):
            values = json.loads(text)
    figures = _numbers(values)
    if not 0 <= (iteration := figures.pop("iteration", -1)) <= _LAST_STEP or iteration % 1:
        return None
    if "event" in values:
        return Event(int(iteration), str(values["event"]), str(values.get("message", "")))
    if all(map(_EVALUATED.search, figures)):
        # A perplexity only repeats its loss.
        return Evaluation(int(iteration), {name: n for name, n in figures.items() if not _PERPLEXITY.search(name)})
    return Step(int(iteration), figures)
