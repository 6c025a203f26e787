"""Trying each setting of a peer (a library that we compare with), so that it is measured in its fastest."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from megatron_npu.core import device
from megatron_npu.errors import ConfigError
from megatron_npu.tools.bench.measure import Timing
from megatron_npu.tools.bench.team import Team, last_line


@dataclasses.dataclass(frozen=True)
class Outcome:
    timing: Timing
    peak_bytes: int


def check_settings(settings: Mapping[str, object], names: Sequence[str]) -> None:
    if unknown := set(names).difference(settings):
        raise ConfigError(f"--peer-settings has {', '.join(unknown)}; choose among {', '.join(settings)}")


def fit_together(*peak_bytes: int) -> bool:
    """Whether the sides fit on one device with room for fragmentation. A side that is short of memory slows down."""
    return not device.is_accelerator() or 1.25 * sum(peak_bytes) < device.memory_bytes()


def try_alone(label: str, start: Callable[[], Team], tokens: int, rounds: int) -> Outcome | None:
    """Times a peer's step of `tokens`, with the device to itself. If it fails, says why."""
    try:
        with start() as team:
            team.warm_up()
            timing = Timing([team.time() for _ in range(rounds)])
    except RuntimeError as error:
        print(f"{label}: skipped, since it fails here: {last_line(error)}", flush=True)
        return None
    print(f"{label}: {tokens / timing.best:.0f} tokens/s", flush=True)
    return Outcome(timing, team.peak_bytes)
