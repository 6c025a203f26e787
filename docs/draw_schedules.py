"""Draws the pictures of docs/pipelines.md from the action lists: `python docs/draw_schedules.py`."""

from collections.abc import Iterator
from pathlib import Path

from megatron_npu.core.pipeline_parallel.actions import actions_of
from megatron_npu.core.pipeline_parallel.orders import Pass, Schedule

PICTURES = {
    "schedule-no-pipeline.svg": Schedule(ranks=1, microbatches=8),
    "schedule-1f1b.svg": Schedule(ranks=4, microbatches=8),
    "schedule-interleaved.svg": Schedule(ranks=4, microbatches=8, chunks=2),
}
COLOURS = {"forward": ("#92c5de", "#4393c3"), "backward": ("#f4a582", "#d6604d")}  # by chunk
MARGIN, ROW, FORWARD_WIDTH = 56, 26, 28


def _row(schedule: Schedule, rank: int) -> Iterator[str]:
    spans, unit, top = schedule.timeline(), FORWARD_WIDTH // schedule.chunks, rank * ROW
    yield f'<text x="{MARGIN // 2}" y="{top + 17}">rank {rank}</text>'
    for step in (action for action in actions_of(schedule, rank) if isinstance(action, Pass)):
        left, right = (MARGIN + int(time) * unit for time in spans[step])
        colour = COLOURS[step.direction][schedule.placement.chunk_of(step.stage)]
        yield f'<rect x="{left}" y="{top}" width="{right - left}" height="{ROW}" fill="{colour}" stroke="white"/>'
        yield f'<text x="{(left + right) // 2}" y="{top + 17}">{step.microbatch}</text>'


def picture(schedule: Schedule) -> str:
    width = MARGIN + max(int(end) for _, end in schedule.timeline().values()) * (FORWARD_WIDTH // schedule.chunks)
    rows = "\n".join("".join(_row(schedule, rank)) for rank in range(schedule.ranks))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{schedule.ranks * ROW}" font-size="12" '
        f'font-family="sans-serif" text-anchor="middle">\n'
        f'<rect width="100%" height="100%" fill="white"/>\n{rows}\n</svg>\n'
    )


if __name__ == "__main__":
    for name, schedule in PICTURES.items():
        (Path(__file__).parent / "images" / name).write_text(picture(schedule))
