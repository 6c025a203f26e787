"""Megatron's table of named times over the ranks."""

from collections.abc import Mapping


def times_table(seconds: Mapping[str, Mapping[int, float]], log_option: str) -> str | None:
    """`seconds` is by name and then by rank. None if it is empty."""
    lines = []
    for name, row in seconds.items():
        least, most = 1000 * min(row.values()), 1000 * max(row.values())
        figures = {
            "max": f"{most:.2f}",
            "minmax": f"({least:.2f}, {most:.2f})",
            "all": ", ".join(f"rank {rank}: {1000 * time:.2f}" for rank, time in row.items()),
        }
        lines.append(f"\n    {name:.<48}: {figures[log_option]}")
    title = {"max": "max time", "minmax": "(min, max) time", "all": "times"}[log_option]
    return f"{title} across ranks (ms):{''.join(lines)}" if lines else None
