"""Running a user's script on the pooled ranks, as `torchrun SCRIPT FLAGS` would."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

from tests.launcher import run_on_ranks


def _run(script, flags):
    argv, path, modules = sys.argv, sys.path, set(sys.modules)
    sys.argv, sys.path = [str(script), *flags.split()], [str(script.parent), *path]
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(script), run_name="__main__")
    finally:
        sys.argv, sys.path = argv, path
        for name in {file.stem for file in script.parent.glob("*.py")} - modules:
            sys.modules.pop(name, None)
    return output.getvalue()


def run_script(world_size, script, flags):
    """What all ranks printed."""
    return "".join(run_on_ranks(world_size, _run, Path(script), flags))
