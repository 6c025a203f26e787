import shlex
import sys

from tests.training.commands import launch


def test_an_environment_that_inherits_torch_gets_a_torchrun_of_its_own(tmp_path):
    python = tmp_path / "my env/bin/python"
    python.parent.mkdir(parents=True)
    # It has every module, so nothing is installed, and it says how else it is started.
    python.write_text(f'#!/bin/sh\n[ "$1" = -c ] && exec {shlex.quote(sys.executable)} "$@"\necho "own python $*"\n')
    python.chmod(0o755)
    script = 'source examples/environment.sh; PATH="$VENV/bin:$PATH"; torchrun --nproc-per-node 2 job.py'
    status, output = launch(["bash", "-euc", script], ALWAYS_VENV="1", VENV=str(python.parents[1]))
    assert (status, output) == (0, "own python -m torch.distributed.run --nproc-per-node 2 job.py\n")
