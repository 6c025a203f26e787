"""`--profile`, which traces some steps on some ranks, and `--peak-tflops` for MFU."""

import dataclasses
import os
from pathlib import Path
from typing import Any, Literal

from megatron_npu.core import device
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.agreement import fail_together
from megatron_npu.errors import ConfigError, named
from megatron_npu.options import option
from megatron_npu.training.metrics.side_output import SideOutput
from megatron_npu.training.utils import print_rank_0

_ALL_RANKS = -1


@dataclasses.dataclass
class TraceFlags:
    """The options that the `fsdp2` file has too."""

    profile: bool = option(False, "Record a trace, with torch_npu's profiler on an NPU and torch's elsewhere.")
    profile_step_start: int = option(10, "The trace starts after this step.", least=0)
    profile_step_end: int = option(12, "The last step in the trace.", least=1)
    profile_ranks: list[int] = option([0], "The global ranks that record; -1 is all.")
    profile_save_path: str = option("./profile_dir", "The folder for the traces.", path=True)
    profile_with_cpu: bool = option(False, "Record the host's ops too, as a run on a CPU always does.")
    profile_record_shapes: bool = option(False, "Record the shapes of each op's inputs.")
    profile_with_memory: bool = option(False, "Record allocations.")
    profile_with_stack: bool = option(False, "Record each op's Python stack.")
    profile_level: Literal["level_none", "level0", "level1", "level2"] = option(
        "level0", "On an NPU, the detail: level1 adds communication and AI Core metrics."
    )
    profile_export_type: Literal["text", "db"] = option("text", "On an NPU, JSON and CSV files, or one database.")
    profile_data_simplification: bool = option(False, "On an NPU, delete the raw data once it is parsed.")


@dataclasses.dataclass
class ProfileFlags(TraceFlags):
    peak_tflops: float | None = option(
        None, "One device's peak, of which MFU is a share. Default: the card's dense 16-bit peak, if known.", above=0
    )
    use_pytorch_profiler: bool = option(False, "--profile always uses it.", inert=True)

    def __post_init__(self) -> None:
        if self.profile and self.profile_step_end <= self.profile_step_start:
            raise ConfigError(
                f"{named('--profile-step-end')} {self.profile_step_end} leaves no step to record; "
                f"make it larger than {named('--profile-step-start')} {self.profile_step_start}"
            )


class Profiler:
    """Every rank must build one. `done` is the count of steps before the first of this run."""

    def __init__(self, flags: ProfileFlags, done: int, train_iters: int) -> None:
        self.flags, self.folder = flags, Path(flags.profile_save_path)
        self._trace: Any = None
        self._steps = range(0)
        self._output = SideOutput("--profile-save-path", self.folder)
        if not flags.profile:
            return
        world, ranks = collectives.world(), flags.profile_ranks
        if absent := [rank for rank in ranks if not _ALL_RANKS <= rank < world.size]:
            raise ConfigError(
                f"{named('--profile-ranks')} names rank {absent[0]}; use 0 to {world.size - 1}, or -1 for all"
            )
        steps = range(max(flags.profile_step_start, done), min(flags.profile_step_end, train_iters))
        if not steps:
            print_rank_0(
                f"{named('--profile')} records nothing: its steps {flags.profile_step_start + 1} to "
                f"{flags.profile_step_end} are not among this run's, {done + 1} to {train_iters}"
            )
            return
        with fail_together(), self._output.opening():
            if _ALL_RANKS in ranks or world.rank in ranks:
                self._steps = steps
                self.folder.mkdir(parents=True, exist_ok=True)
                if not os.access(self.folder, os.W_OK | os.X_OK):
                    raise PermissionError("permission denied")
        print_rank_0(f"{named('--profile')} records steps {steps.start + 1} to {steps.stop} in {self.folder}")

    def before_step(self, done: int) -> None:
        if self._trace is None and done in self._steps:
            device.synchronize()
            self._trace = self._start()

    def after_step(self, done: int) -> None:
        if self._trace is None:
            return
        if is_last := done not in self._steps:
            device.synchronize()
        with self._output.attempt():  # the last step writes the trace
            self._trace.step()
        if is_last:
            self.close()

    def _start(self) -> Any:
        flags = self.flags
        trace = device.profiler(
            str(self.folder),
            f"rank{collectives.world().rank}",
            len(self._steps),
            with_host=flags.profile_with_cpu,
            level=flags.profile_level,
            export_type=flags.profile_export_type,
            data_simplification=flags.profile_data_simplification,
            record_shapes=flags.profile_record_shapes,
            profile_memory=flags.profile_with_memory,
            with_stack=flags.profile_with_stack,
        )
        trace.start()
        return trace

    def close(self) -> None:
        """Write the trace, if one is being recorded."""
        if (trace := self._trace) is not None:
            self._trace = None
            device.synchronize()
            with self._output.attempt():
                trace.stop()
