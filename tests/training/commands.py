"""Running `pretrain` from flags, on pooled ranks or as a user would, and reading its log."""

import contextlib
import io
import os
import random
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

from megatron_npu.errors import UserError
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.job import Job
from megatron_npu.training.training import train
from tests.launcher import run_on_ranks

ROOT = Path(__file__).parents[2]
BASE = """--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --micro-batch-size 2
    --global-batch-size 8 --train-iters 5 --lr 1e-2 --log-interval 1 --eval-iters 0 --hidden-dropout 0
    --attention-dropout 0 --tokenizer-type NullTokenizer --vocab-size 60 --make-vocab-size-divisible-by 1"""
DENSE = f"{BASE} --mock-data"
MOE = f"""{DENSE} --num-experts 4 --moe-ffn-hidden-size 16 --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.01 --swiglu
    --disable-bias-linear --normalization RMSNorm --position-embedding-type rope --qk-layernorm --group-query-attention
    --num-query-groups 2 --untie-embeddings-and-output-weights --moe-token-dispatcher-type alltoall"""
LONGCAT = f"""{DENSE} --spec mindspeed_llm.tasks.models.spec.longcat_spec layer_spec --swiglu --disable-bias-linear
    --normalization RMSNorm --position-embedding-type rope --untie-embeddings-and-output-weights --qk-layernorm
    --multi-latent-attention --q-lora-rank 10 --kv-lora-rank 6 --qk-head-dim 4 --qk-pos-emb-head-dim 8 --v-head-dim 6
    --enable-mla-scale-q-lora --enable-mla-scale-kv-lora --mla-norm-epsilon 1e-6 --ffn-hidden-size 48 --num-experts 4
    --num-zero-experts 2 --moe-router-topk 3 --moe-ffn-hidden-size 16 --moe-router-load-balancing-type softmax_topk
    --moe-router-topk-scaling-factor 6 --moe-router-enable-expert-bias --moe-router-dtype fp32
    --moe-token-dispatcher-type alltoall --moe-grouped-gemm"""
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
EP = "--expert-model-parallel-size 2"
FAST = "--moe-grouped-gemm --gemm-gradient-accumulation-fusion"
OVERLAP = "--moe-grouped-gemm --moe-alltoall-overlap-comm"
FIGURES = ("lm loss", "load_balancing_loss", "z_loss", "grad norm", "learning rate", "consumed samples")


def _train(flags):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            train(Job().build_engine(initialize_megatron(argv=flags.split())))
        except UserError as error:
            return error
    return output.getvalue()


def pretrain_on(world_size, flags):
    """What all ranks printed."""
    outputs = run_on_ranks(world_size, _train, flags)
    for output in outputs:
        if isinstance(output, UserError):
            raise output
    return "".join(outputs)


def refusal_on(world_size, flags):
    """The message of the error that every rank must raise alike."""
    errors = run_on_ranks(world_size, _train, flags)
    assert all(isinstance(error, UserError) for error in errors), errors
    (message,) = set(map(str, errors))
    return message


def logged_steps(log):
    """By iteration, each field of its line."""
    lines = re.findall(r"\] iteration +(\d+)/ *\d+ \|(.*)", log)
    steps = {int(i): {k.strip(): float(v) for k, v in re.findall(r"([^|]+): +([^ |]+) \|", rest)} for i, rest in lines}
    assert len(steps) == len(lines), "a line was printed twice"
    return steps


def figures(log, after=0):
    """The results of each step, without its timings, flat so that pytest.approx can compare them."""
    steps = logged_steps(log)
    found = {(i, name): step[name] for i, step in steps.items() for name in FIGURES if name in step and i > after}
    assert found, log
    return found


def launch(command, timeout=120, **environment):
    """Run a command in a session of its own, so that a hang can be ended whole."""
    inherited = {name: value for name, value in os.environ.items() if name not in ("RANK", "WORLD_SIZE")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
    with subprocess.Popen(command, cwd=ROOT, env={**inherited, **environment}, **options) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # torchrun passes it on to the ranks
            raise AssertionError(f"hung for {timeout} s:\n{process.communicate()[0]}") from None
    return process.returncode, output


def torchrun(ranks, flags, script="pretrain_gpt.py"):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    return launch([*launcher, f"--nproc-per-node={ranks}", *script.split(), *flags.split()])


def free_port():
    """Below the ports that the system hands out, so that another test's ranks cannot take it before it is used."""
    for port in random.SystemRandom().sample(range(10_000, 30_000), 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")
