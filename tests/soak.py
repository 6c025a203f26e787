"""A long run on 4 ranks, killed at random, must end at the unbroken run's loss with flat memory.

Run `python -m tests.soak` from the checkout, on Linux. Two torchrun agents on loopback stand in for two nodes.
"""

import argparse
import contextlib
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.training.commands import EP, MOE, OVERLAP, ROOT, free_port

FLAGS = f"""{MOE} {EP} {OVERLAP} --pipeline-model-parallel-size 2 --use-distributed-optimizer --overlap-grad-reduce
    --hidden-dropout 0.1 --lr 1e-3 --log-interval 10 --save-interval 20 --async-save --keep-last-n-checkpoints 2"""
MOST_GROWTH = 0.02
PATIENCE_SECONDS = 300


class Job:
    def __init__(self, folder, steps, restarts):
        folder.mkdir()
        self.log = folder / "log"
        command = f"""-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --max-restarts {restarts}
            --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-id soak --local-addr 127.0.0.1
            pretrain_gpt.py {FLAGS} --train-iters {steps} --save {folder}/checkpoints"""
        environment = {**os.environ, "PYTHONUNBUFFERED": "1", "MEGATRON_NPU_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
        with self.log.open("a") as log:
            options = {"cwd": ROOT, "env": environment, "stdout": log, "stderr": log}
            self.agents = [subprocess.Popen([sys.executable, *command.split()], **options) for _ in range(2)]

    def losses(self):
        """Each logged step and its loss, in the order of the log: a restart repeats some."""
        lines = re.findall(r"\] iteration +(\d+)/.*? lm loss: (\S+)", self.log.read_text())
        return [(int(step), loss) for step, loss in lines]

    def ranks(self):
        lists = (path for agent in self.agents for path in Path(f"/proc/{agent.pid}/task").glob("*/children"))
        return [int(pid) for path in lists for pid in path.read_text().split()]

    def resident_mib(self):
        return [int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{p}/status").read_text())[1]) >> 10 for p in self.ranks()]

    def wait_until(self, step):
        """For a new line of the log, at that step or later."""
        seen, since = len(self.losses()), time.monotonic()
        before = seen
        while len(lines := self.losses()) == before or lines[-1][0] < step:
            if len(lines) > seen:
                seen, since = len(lines), time.monotonic()
            if time.monotonic() - since > PATIENCE_SECONDS or any(agent.poll() is not None for agent in self.agents):
                sys.exit(f"the job hung or ended before step {step}; see {self.log}")
            time.sleep(0.05)

    def finish(self):
        if any(agent.wait(PATIENCE_SECONDS) for agent in self.agents):
            sys.exit(f"an agent failed; see {self.log}")

    def close(self):
        for agent in self.agents:
            agent.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"steps": 1000, "kills": 6, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    folder, chance = Path(tempfile.mkdtemp(prefix="soak-")), random.Random(args.seed)

    with contextlib.closing(Job(folder / "unbroken", args.steps, 0)) as unbroken:
        unbroken.wait_until(args.steps // 4)
        early = unbroken.resident_mib()
        unbroken.wait_until(args.steps - 30)
        late = unbroken.resident_mib()
        unbroken.finish()
    print(f"resident MiB per rank: {early} after a quarter of the run, {late} at its end", flush=True)

    # One kill can cost several restarts, as the two agents learn of it at different times.
    with contextlib.closing(Job(folder / "killed", args.steps, 4 * args.kills)) as killed:
        for step in sorted(chance.sample(range(1, args.steps - 100), args.kills)):
            killed.wait_until(step)
            time.sleep(chance.random())  # so that some kills meet a save
            os.kill(chance.choice(killed.ranks()), signal.SIGKILL)
            print(f"killed a rank after step {killed.losses()[-1][0]}", flush=True)
            time.sleep(2)
        killed.wait_until(args.steps)
        killed.finish()

    expected, found = dict(unbroken.losses()), killed.losses()
    print(f"last loss: {expected[args.steps]} unbroken, {found[-1][1]} after {args.kills} kills")
    if differing := [step for step, loss in found if loss != expected[step]]:
        sys.exit(f"the losses differ from step {differing[0]} on; see {folder}")
    if any(after > before * (1 + MOST_GROWTH) for before, after in zip(early, late, strict=True)):
        sys.exit(f"a rank's memory grew by more than {MOST_GROWTH:.0%}")
    print(f"all {len(found)} logged losses are equal, and memory is flat")


if __name__ == "__main__":
    main()
