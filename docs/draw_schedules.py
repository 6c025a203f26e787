"""Draws the pictures of docs/pipelines.md from the schedules: `python docs/draw_schedules.py`."""

from collections.abc import Iterator
from pathlib import Path

from megatron_npu.core.pipeline_parallel.dualpipev import DualPipeV
from megatron_npu.core.pipeline_parallel.orders import Schedule, WeightPass, passes_of

PICTURES = {
    "schedule-no-pipeline.svg": Schedule(ranks=1, microbatches=8),
    "schedule-1f1b.svg": Schedule(ranks=4, microbatches=8),
    "schedule-interleaved.svg": Schedule(ranks=4, microbatches=8, chunks=2),
    "schedule-dualpipev.svg": DualPipeV(ranks=4, microbatches=10, paired=True, splits_last_passes=True),
}
COLOURS = {
    "forward": ("#92c5de", "#4393c3"),
    "backward": ("#f4a582", "#d6604d"),
    "weights": ("#a6dba0", "#5aae61"),
}  # by chunk
MARGIN, ROW, FORWARD_WIDTH = 56, 26, 28


def _row(schedule: Schedule, rank: int) -> Iterator[str]:
    spans, unit = schedule.timeline(), FORWARD_WIDTH // schedule.chunks
    yield f'<text x="{MARGIN // 2}" y="{rank * ROW + 17}">rank {rank}</text>'
    for step in schedule.steps(rank):
        left, right = (MARGIN + int(time) * unit for time in spans[step])
        parts = [step.backward] if isinstance(step, WeightPass) else passes_of(step)
        height = ROW // len(parts)  # the passes of a pair lie above each other
        for index, part in enumerate(parts):
            kind, top = "weights" if isinstance(step, WeightPass) else part.direction, rank * ROW + index * height
            colour = COLOURS[kind][schedule.placement.chunk_of(part.stage)]
            place = f'x="{left}" y="{top}" width="{right - left}" height="{height}"'
            yield f'<rect {place} fill="{colour}" stroke="white"/>'
            yield f'<text x="{(left + right) // 2}" y="{top + height // 2 + 4}">{part.microbatch}</text>'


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
