"""Maps each recorded phase to its rows in the timing table, and to its name in the detection of slow ranks."""

from collections.abc import Iterator

from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.phases import Path, Transfer
from megatron_npu.training.health.stragglers import BULK_GROUPS, COMPUTE

_OWN = {
    "data": "batch-generator",
    "forward": "forward-compute",
    "loss": "forward-compute",
    "backward": "backward-compute",
    "optimizer": "optimizer",
}
_BY_GROUP = {
    **dict.fromkeys(("tp", "etp"), "tensor-parallel-comm"),
    **dict.fromkeys(("ep", "etp-ep"), "expert-parallel-comm"),
    **dict.fromkeys(("dp-cp", "edp", "dp", "replica"), "all-grads-sync"),
    **dict.fromkeys(("fsdp", "efsdp"), "params-all-gather"),
    "cp": "context-parallel-comm",
    "embedding": "embedding-grads-all-reduce",
}
_IN_PASSES = ("tensor-parallel-comm", "context-parallel-comm", "expert-parallel-comm")
_BETWEEN_STEPS = {"save": "save-checkpoint", "evaluate": "evaluate"}

# These rows show a total, and the others a time per step.
TOTALS = tuple(_BETWEEN_STEPS.values())
_LEVEL_1 = (
    *("forward-backward", "batch-generator", "forward-compute", "backward-compute", *_IN_PASSES, "pipeline-comm"),
    *("all-grads-sync", "embedding-grads-all-reduce", "params-all-gather", "other-comm", "optimizer", "other", *TOTALS),
)
_DETAILS = (
    *(f"{direction}-{end}" for direction in ("forward", "backward") for end in ("recv", "send")),
    *(f"{direction}-{name}" for direction in ("forward", "backward") for name in _IN_PASSES),
    "comm-launch",
)
BY_LEVEL = {1: _LEVEL_1, 2: _LEVEL_1 + _DETAILS}


def _transfer_names(transfer: Transfer, path: Path) -> Iterator[str]:
    if transfer.is_start:
        yield "comm-launch"
    if transfer.group.startswith("link-"):
        yield "pipeline-comm"
        yield f"{transfer.group.rpartition('-')[2]}-{'send' if transfer.operation == 'send' else 'recv'}"
        return
    name = _BY_GROUP.get(transfer.group, "other-comm")
    yield "params-all-gather" if (name, transfer.operation) == ("all-grads-sync", "gather") else name
    if name in _IN_PASSES:
        yield from (f"{direction}-{name}" for direction in ("forward", "backward") if direction in path)


def table_names(path: Path) -> Iterator[str]:
    """The rows of the table that this time is a part of."""
    if path[0] != "step":
        yield from (name for phase, name in _BETWEEN_STEPS.items() if phase == path[0])
        return
    if "forward-backward" in path:
        yield "forward-backward"
    if isinstance(path[-1], Transfer):
        yield from _transfer_names(path[-1], path)
    else:
        yield _OWN.get(str(path[-1]), "other")


def judged_name(path: Path) -> str | None:
    """The entry of `stragglers.TIMES`, if any. The loss has none, as many scripts call a torch collective there."""
    if not isinstance(last := path[-1], Transfer):
        return str(last) if last in ("data", *COMPUTE) else None
    if last.is_start:
        return "start"
    if last.group in BULK_GROUPS:
        return last.group
    return "world" if last.group == collectives.world().name else None
