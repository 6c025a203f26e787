"""What a user's script needs at toy size: data that fits the toy, and every kind of parameter of the real model."""

import argparse
import functools
import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu.errors import ConfigError, DataError, UserError
from megatron_npu.tools.plan.build import weigh_stages
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.ranks import RankFailure, run_forked
from megatron_npu.tools.verify.record import Record, record_training, start_amid_training
from megatron_npu.tools.verify.shrink import Shrunk
from megatron_npu.training import gpt
from megatron_npu.training.engines.megatron.engine import MegatronEngine


def unshrunk_flags(toy: Launch) -> list[str]:
    """The script's own flags, with the values that they keep in the toy."""
    if toy.script is None:
        return []
    values = vars(toy.parsed())
    own = {action.dest: action for action in toy.script.own_flags if action.dest not in toy.edited}
    flags = []
    for name, action in own.items():
        value = values.get(name)
        words = value if isinstance(value, list) else [] if value is None or isinstance(value, bool) else [value]
        if words:
            flags.append(shlex.join([max(action.option_strings, key=len, default=name), *map(str, words)]))
    return flags


def _advice(toy: Launch) -> str:
    args, flags = toy.checked(), unshrunk_flags(toy)
    text = (
        f"The toy has {args.num_layers} layers, a hidden size of {args.hidden_size}, {args.num_attention_heads} heads, "
        f"sequences of {args.seq_length} and {args.vocab_size + 1} token ids. Take sizes from the config or get_args()"
    )
    return text + (f", and give the script's own flags values that fit the toy: {' '.join(flags)}" if flags else "")


def _start_on_toy_data(launch: Launch) -> MegatronEngine:
    """Longer samples can pass on one rank, and then fail in a pipeline that is not at fault."""
    engine = start_amid_training(launch)
    sample, length = engine.datasets["train"][0], engine.args.seq_length
    if not engine.task and isinstance(sample, dict) and len(sample.get("tokens", ())) > length + 1:
        raise DataError(f"a sample has {len(sample['tokens'])} tokens, and the toy's sequences have {length}")
    return engine


def _train(serial: Launch, seconds: float) -> Record | str:
    """The record, or why there is none."""
    try:
        return run_forked(1, functools.partial(record_training, serial, _start_on_toy_data), seconds)[0]
    except (RankFailure, UserError) as error:
        return str(error).strip()


def _generated_datasets(sample_counts: Sequence[int]) -> list[Any]:
    """A script's real samples may mask tokens. A loss that is a mean of each rank's mean is wrong only then."""
    tokens = gpt.datasets_provider(sample_counts)[0]
    samples = [dict(tokens[index]) for index in range(sample_counts[0])]
    for index, sample in enumerate(samples):
        mask = sample["loss_mask"]
        sample["loss_mask"] = mask * (torch.arange(len(mask)) > 5 * index % (len(mask) // 2))
    return [samples, None, None]


def train_serial(shrunk: Shrunk, args: argparse.Namespace, seconds: float) -> tuple[Shrunk, Record, str | None]:
    """On the script's data if that works in the toy, or else on generated tokens. Also returns why it does not work.

    A failure on one rank is no mismatch between layouts, so it is raised as a mistake for the user to fix.
    """
    if isinstance(first := _train(shrunk.serial, seconds), Record):
        return shrunk, first, None
    job, cause, failure = shrunk.serial.job, first.splitlines()[-1], first
    if not job.uses_task(args) and job.datasets_provider is not gpt.datasets_provider:
        generated = shrunk.with_providers(datasets_provider=_generated_datasets)
        if isinstance(second := _train(generated.serial, seconds), Record):
            return generated, second, cause
        if second.splitlines()[-1] != cause:
            failure += f"\nOn generated tokens in place of its datasets, it fails too: {second.splitlines()[-1]}"
    raise ConfigError(
        f"the script does not train at toy size on one rank: {failure}\n{_advice(shrunk.serial)}. Under --mock-data, "
        "its datasets should make up samples of these sizes"
    )


def _kinds(names: Iterable[str]) -> set[str]:
    return {re.sub(r"\.\d+\b", ".*", name) for name in names}


def _kinds_at_real_size(launch: Launch, args: argparse.Namespace) -> set[str]:
    dist.destroy_process_group()  # that of `run_forked`; `plan` brings a fake one
    real = launch.detached(args.padded_vocab_size or 1024).on(args.world_size)
    return _kinds(weigh_stages(real, args.pipeline_model_parallel_size)[1])


def require_real_parameters(
    launch: Launch, args: argparse.Namespace, toy: Launch, serial: Record, seconds: float
) -> str | None:
    """Refuses a toy that lacks a part of the user's model, such as a module in layer 20, since it would pass.

    Returns the reason if the real model cannot be built to compare with.
    """

    def kinds_of(launch: Launch) -> set[str]:  # in another process, since a --spec is made once, for the first sizes
        return run_forked(1, functools.partial(_kinds_at_real_size, launch, args), seconds)[0]

    try:
        if missing := kinds_of(launch) - _kinds(piece.name for piece in serial.initial_weights):
            standard = launch.with_providers(model_provider=gpt.model_provider) if launch.script else launch
            missing -= kinds_of(standard.without("spec"))
    except (RankFailure, UserError) as error:
        return str(error).strip().splitlines()[-1]
    if missing:
        raise ConfigError(
            f"the real model has {', '.join(sorted(missing))}, which the toy lacks and so cannot check. {_advice(toy)}"
        )
    return None
