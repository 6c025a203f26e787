"""A peer is measured in the fastest of its settings."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from megatron_npu.errors import ConfigError
from megatron_npu.tools.bench.measure import Timing
from megatron_npu.tools.bench.team import Team, last_line
from megatron_npu.tools.bench.workloads import Workload


@dataclasses.dataclass(frozen=True)
class Outcome:
    timing: Timing
    peak_bytes: int


def check_settings(settings: Mapping[str, object], names: Sequence[str]) -> None:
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
