"""Trains the example's model with AdamW and with Muon, and says when Muon reaches AdamW's final validation loss.

Each run is pretrain_moe_npu.sh on one rank, for half of its steps. Finished runs are kept, and all are compared.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).resolve().parent
STEPS, LOSS = 200, "lm loss validation"
RUNS = ["adam:0.001", "adam:0.002", "adam:0.004", "muon:0.004", "muon:0.008", "muon:0.016"]
# With this factor Muon's updates are about as large as AdamW's, so one rate and one weight decay suit both.
FLAGS = {"adam": [], "muon": ["--muon-extra-scale-factor", "0.2"]}

Curve = dict[int, float]  # the validation loss, by step


def parse_run(text: str) -> tuple[str, float]:
    optimizer, _, rate = text.partition(":")
    if optimizer not in FLAGS:
        raise argparse.ArgumentTypeError(f"{text} is neither adam:RATE nor muon:RATE")
    return optimizer, float(rate)


def train(optimizer: str, rate: float, folder: Path) -> None:
    result, unfinished = folder / f"{optimizer}_{rate}.jsonl", folder / "unfinished"
    if result.exists():
        return
    unfinished.unlink(missing_ok=True)
    flags = f"--optimizer {optimizer} --lr {rate} --min-lr {rate / 10} --train-iters {STEPS} --micro-batch-size 16"
    flags += " --eval-interval 10 --eval-iters 4 --num-workers 0 --save= --plot-dir="
    command = ["bash", str(EXAMPLES / "pretrain_moe_npu.sh"), *flags.split(), *FLAGS[optimizer]]
    environment = {"NPROC_PER_NODE": "1", "OUTPUT_DIR": str(folder), "PYTHON": sys.executable}
    subprocess.run([*command, "--metrics-file", str(unfinished)], env=os.environ | environment, check=True)
    unfinished.rename(result)


def curves_of(optimizer: str, folder: Path) -> dict[float, Curve]:
    curves = {}
    for path in folder.glob(f"{optimizer}_*.jsonl"):
        records = map(json.loads, path.read_text().splitlines())
        scores = (record for record in records if LOSS in record)
        curves[float(path.stem.partition("_")[2])] = {score["iteration"]: score[LOSS] for score in scores}
    return dict(sorted(curves.items()))


def report(folder: Path) -> None:
    best: dict[str, Curve] = {}
    for optimizer in FLAGS:
        for rate, curve in curves_of(optimizer, folder).items():
            print(f"{optimizer} at rate {rate}: validation loss {curve[STEPS]:.3f} after {STEPS} steps")
            best[optimizer] = min(best.get(optimizer, curve), curve, key=lambda each: each[STEPS])
    if len(best) == len(FLAGS):
        goal = best["adam"][STEPS]
        step = min((step for step, loss in best["muon"].items() if loss <= goal), default=None)
        print(f"Each at its best rate, Muon {f'reaches by step {step}' if step else 'misses'} AdamW's final {goal:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=parse_run, help=f"default: {' '.join(RUNS)}")
    parser.add_argument("--output-dir", type=Path, default=EXAMPLES.parent / "outputs/compare_optimizers")
    args = parser.parse_args()
    for optimizer, rate in args.runs or map(parse_run, RUNS):
        train(optimizer, rate, args.output_dir.resolve())
    report(args.output_dir)


if __name__ == "__main__":
    main()
