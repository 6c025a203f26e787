"""The options for saving, loading and leaving."""

import dataclasses

from megatron_npu.options import option


@dataclasses.dataclass
class CheckpointFlags:
    save: str | None = option(None, "The folder for checkpoints. A run resumes from it if it holds one.")
    save_interval: int | None = option(None, "Steps between checkpoints. One also ends the run.", least=1)
    load: str | None = option(None, "The checkpoint folder to start from, if --save holds none.")
    exit_on_missing_checkpoint: bool = option(False, "Stop if there is nothing to load, instead of starting afresh.")
    exit_interval: int | None = option(None, "Save and exit at each step that is a multiple of this.", least=1)
