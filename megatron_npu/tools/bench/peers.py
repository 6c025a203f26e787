"""A peer is measured in the fastest of its settings."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from megatron_npu.errors import ConfigError
from megatron_npu.tools.bench.measure import Timing
from megatron_npu.tools.bench.team import Team, last_line
from megatron_npu.tools.bench.workloads import Workload

Setting = TypeVar("Setting")


@dataclasses.dataclass(frozen=True)
class Outcome:
    timing: Timing
    peak_bytes: int


def check_settings(settings: Mapping[str, Setting], names: Sequence[str]) -> None:
    if unknown := set(names).difference(settings):
        raise ConfigError(f"--peer-settings has {', '.join(unknown)}; choose among {', '.join(settings)}")


def try_alone(label: str, start: Callable[[], Team], work: Workload, rounds: int) -> Outcome | None:
    """Times a peer with the device to itself. If it fails, says why."""
    try:
        with start() as team:
            team.warm_up()
            timing = Timing([team.time() for _ in range(rounds)])
    except RuntimeError as error:
        print(f"{label}: skipped, since it fails here: {last_line(error)}", flush=True)
        return None
    print(f"{label}: {work.tokens_per_step / timing.best:.0f} tokens/s", flush=True)
    return Outcome(timing, team.peak_bytes)


def fastest_setting(
    peer: str, settings: Mapping[str, Setting], names: Sequence[str], start: Callable[[Setting], Team], work: Workload
) -> str:
    check_settings(settings, names)
    if len(names) == 1:
        return names[0]
    tried = {name: try_alone(f"{peer}, {name}", functools.partial(start, settings[name]), work, 2) for name in names}
    seconds = {name: outcome.timing.best for name, outcome in tried.items() if outcome}
    if not seconds:
        raise ConfigError(f"{peer} runs in none of its settings; install a transformers of 5 or later that fits torch")
    return min(seconds, key=seconds.__getitem__)
