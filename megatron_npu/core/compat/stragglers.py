"""Finds the ranks that take longest over the sections that a program marks."""

from typing import Any, ClassVar

from megatron_npu.core.compat.timers import Timer, seconds_by_rank
from megatron_npu.core.runtime import collectives


class StragglerDetector:
    """One per process. Mark work by `with detector:` and data loading by `with detector(bdata=True):`.

    It costs nothing until `configure(enabled=True)`; then each section waits for the device.
    """

    _instance: ClassVar["StragglerDetector | None"] = None
    enabled = configured = _next_is_data = False
    my_rank, world_size, _shown = 0, 1, 1
    _work: Timer
    _data: Timer
    _open: list[Timer]

    def __new__(cls) -> "StragglerDetector":
        if cls._instance is None:
            cls._instance = super().__new__(cls)
            cls._instance.reset()
        return cls._instance

    def configure(
        self,
        world: int,
        rank: int,
        mmcnt: int = 1,
        amp: float = 3.0,
        port: int = 65535,
        prefill: int = 1024,
        enabled: bool = False,
    ) -> None:
        """`mmcnt` ranks are shown at each end. No port is opened, and `amp` and `prefill` are not needed."""
        self.world_size, self.my_rank, self._shown = world, rank, max(mmcnt, 1)
        self.enabled, self.configured = enabled, True
        self.reset()

    def reset(self) -> None:
        self._work, self._data, self._open = Timer("work"), Timer("data"), []

    def __call__(self, bdata: bool = False) -> "StragglerDetector":
        self._next_is_data = bdata
        return self

    def __enter__(self) -> "StragglerDetector":
        timer, self._next_is_data = self._data if self._next_is_data else self._work, False
        if self.enabled:
            if timer not in self._open:
                timer.start()
            self._open.append(timer)
        return self

    def __exit__(self, ex_type: Any = None, ex_val: Any = None, ex_tb: Any = None) -> None:
        if self._open and (timer := self._open.pop()) not in self._open:
            timer.stop()

    def report(self, total_flops: float = 0.0, log_interval: int = 0) -> bool:
        """All ranks call this. Rank 0 prints the fastest and slowest since the last report. False if not enabled."""
        if not self.enabled:
            return False
        work, data = seconds_by_rank([self._work.elapsed(), self._data.elapsed()])
        steps, order = max(log_interval, 1), sorted(range(len(work)), key=work.__getitem__)

        def describe(rank: int) -> str:
            rate = f", {total_flops / work[rank] / 1e12:.2f} TFLOP/s" if total_flops and work[rank] else ""
            return f"rank {rank} ({1000 * work[rank] / steps:.2f} ms{rate}, data {1000 * data[rank] / steps:.2f} ms)"

        if collectives.world().rank == 0:
            fastest, slowest = (", ".join(map(describe, ranks[: self._shown])) for ranks in (order, order[::-1]))
            print(f"per step, fastest: {fastest} | slowest: {slowest}", flush=True)
        return True
