"""The process that talks to Weights & Biases. It runs as a script, so that it does not import torch.

Its input is JSON lines: the arguments of `wandb.init`, then a step and its figures on each. An empty line ends it.
"""

import json
import sys
from typing import Any


def _start(arguments: dict[str, Any]) -> Any:
    import wandb

    settings = {"console": "off", "quiet": True}
    try:
        return wandb.init(**arguments, settings=settings)
    except Exception as error:  # a missing key, a refusal or no network, each of its own class
        print(
            f"warning: Weights & Biases cannot be reached ({error}). The figures are kept under "
            f"{arguments['dir']}/wandb, from where `wandb sync` uploads them; the run goes on",
            flush=True,
        )
        wandb.teardown()
        return wandb.init(**arguments, settings=settings, mode="offline")


def main() -> None:
    run = _start(json.loads(sys.stdin.readline()))
    for line in sys.stdin:
        if not line.strip() or not line.endswith("\n"):
            break
        step, figures = json.loads(line)
        run.log(figures, step=step)
    run.finish()


if __name__ == "__main__":
    main()
