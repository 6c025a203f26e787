"""When spikes continue, a run either rolls back to a checkpoint and skips their samples, or stops."""

import json
from pathlib import Path

from megatron_npu.core.dist_checkpointing import ranks
from megatron_npu.errors import CheckpointError, DivergenceError, named
from megatron_npu.training.checkpointing.checkpointer import Checkpointer
from megatron_npu.training.engines.engine import Engine
from megatron_npu.training.health.spikes import Rollback
from megatron_npu.training.metrics.record import Event

# A file beside the checkpoints, because the checkpoint that a rollback loads is older than the decision.
_DECISIONS = "rollbacks.json"


def earlier_rollbacks(checkpoints: Checkpointer) -> list[Rollback]:
    """The rollbacks of the run that is being resumed. All ranks must call it."""
    found = checkpoints.loop_state.get("rollbacks", [])
    if checkpoints.flags.save and not checkpoints.flags.skip_train:
        path = Path(checkpoints.flags.save) / _DECISIONS
        with ranks.together(f"read {path}"):
            if not (checkpoints.origin and checkpoints.origin.is_resumed):  # they are another run's
                path.unlink(missing_ok=True)
            elif path.exists():
                found = _read(path)
    return [Rollback(*pair) for pair in found]


def _read(path: Path) -> list[tuple[int, int]]:
    try:
        return [(int(each["first"]), int(each["end"])) for each in json.loads(path.read_bytes())]
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{path} is damaged ({error!r}); it must list the samples to pass over, as in "
            '[{"first": 800, "end": 848}], or be []'
        ) from None


def roll_back(engine: Engine, checkpoints: Checkpointer) -> Event:
    """Load the newest checkpoint from before the last applied step. All ranks must call it."""
    guard, progress = engine.spikes, engine.progress
    iteration, first = guard.last_applied or (progress.iteration - guard.in_a_row + 1, checkpoints.first_sample)
    cause = f"the {guard.in_a_row} steps up to iteration {progress.iteration} were all spikes, and none was applied"
    if guard.in_a_row == 1:
        cause = f"iteration {progress.iteration} was a spike, and was not applied"
    if guard.flags.on_spike != "rollback":
        raise DivergenceError(
            f"{cause}. To go back to a checkpoint and pass over their samples, resume with {named('--on-spike')} "
            f"rollback. If the new level is expected, resume with {named('--on-spike')} warn"
        )
    if len(guard.rollbacks) >= guard.flags.max_rollbacks:
        raise DivergenceError(
            f"{cause}. The run has already gone back {len(guard.rollbacks)} times, which is "
            f"{named('--max-rollbacks')}; look at the data and at {named('--lr')}, or raise that limit"
        )
    decision = Rollback(first, progress.consumed_train_samples)
    sources, documents = engine.datasets["train"].describe(range(max(first, checkpoints.first_sample), decision.end))
    guard.rollbacks.append(decision)
    path = Path(checkpoints.flags.save or "") / _DECISIONS
    with ranks.together(f"write {path}"):
        if ranks.rank() == 0:
            (draft := path.with_suffix(".tmp")).write_text(json.dumps([each._asdict() for each in guard.rollbacks]))
            draft.replace(path)
    checkpoints.roll_back(before=iteration)
    message = (
        f"{cause}, so the run is back at iteration {engine.progress.iteration} (rollback {len(guard.rollbacks)} of at "
        f"most {guard.flags.max_rollbacks}). It will pass over samples {first} to {decision.end - 1}{sources}"
    )
    if engine.progress.iteration >= iteration:
        message += (
            f". No checkpoint is from before iteration {iteration}, the last that was applied, so the harm may remain; "
            f"a higher {named('--keep-last-n-checkpoints')} keeps older ones"
        )
    return Event("rollback", message, {"documents": documents})
