"""A peer is measured in the fastest of its settings."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from megatron_npu.errors import ConfigError
from megatron_npu.tools.bench.measure import alternate
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.workloads import Workload

Setting = TypeVar("Setting")


def check_settings(settings: Mapping[str, Setting], names: Sequence[str]) -> None:
    if unknown := set(names).difference(settings):
        raise ConfigError(f"--peer-settings has {', '.join(unknown)}; choose among {', '.join(settings)}")


def fastest_setting(
    peer: str, settings: Mapping[str, Setting], names: Sequence[str], start: Callable[[Setting], Team], work: Workload
) -> str:
    check_settings(settings, names)
    if len(names) == 1:
        return names[0]
    seconds = {}
    for name in names:
        with start(settings[name]) as team:
            try:
                seconds[name] = alternate({name: team.time}, 2)[name].best
                print(f"{peer}, {name}: {work.tokens_per_step / seconds[name]:.0f} tokens/s", flush=True)
            except (RuntimeError, EOFError) as error:
                print(f"{peer}, {name}: does not run here ({str(error).strip().splitlines()[-1:]})", flush=True)
    if not seconds:
        raise ConfigError(f"{peer} runs in none of its settings; install a transformers of 5 or later that fits torch")
    return min(seconds, key=seconds.__getitem__)
