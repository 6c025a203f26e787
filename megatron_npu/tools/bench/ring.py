"""Time ring attention, forward and backward, against its transfers alone. Also time a sliding window at two lengths."""

import dataclasses
import functools
from collections.abc import Sequence

import torch

from megatron_npu.core import device, parallel_state
from megatron_npu.core.context_parallel.attention import shared_attention
from megatron_npu.core.context_parallel.method import Method
from megatron_npu.core.context_parallel.transport import Ring
from megatron_npu.core.ops.attention_pattern import Pattern
from megatron_npu.core.ops.blockwise_attention import zero_grads
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.errors import raise_config_problems
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench import slow_link
from megatron_npu.tools.bench.measure import Figure, WorkloadFlags, alternate, figure_rows, print_table
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.workloads import Workload, workload_named

_SHARE = 5  # a rank's default part of the sequence, in the model's usual lengths


@dataclasses.dataclass
class RingFlags(WorkloadFlags):
    ranks: int = option(2, "Context-parallel ranks.", least=2)
    seq_length: int | None = option(
        None, f"Tokens over all ranks. Default: {_SHARE} times the model's sequence length for each rank.", least=4
    )
    use_cp_send_recv_overlap: bool = option(False, "As for `pretrain`.")


class _Attention:
    def __init__(self, work: Workload, flags: RingFlags, length: int) -> None:
        parallel_state.initialize_model_parallel(context_parallel_size=flags.ranks)
        device.keep_freed_memory()  # as training does
        self.group, self.kernel = parallel_state.get_group("cp"), choose_kernels(flags.dtype).attention
        self.method = Method(ring=flags.ranks, point_to_point=flags.use_cp_send_recv_overlap)
        self.pattern, self.share = Pattern(work.head_width**-0.5), length // flags.ranks
        make = functools.partial(torch.randn, dtype=flags.dtype, device=device.current_device())
        self.inputs = {
            tokens: [make(tokens, 1, heads, work.head_width) for heads in (work.heads, work.groups, work.groups)]
            for tokens in (self.share, 2 * work.length, 20 * work.length)
        }

    def step(self) -> None:
        query, key, value = (x.detach().requires_grad_() for x in self.inputs[self.share])
        shared_attention(self.kernel, query, key, value, self.pattern, self.group, self.method).backward(query.detach())

    def transfers(self) -> None:
        """The transfers of `step`, without attention."""
        ring, own = Ring(self.group, self.method, "the benchmark"), self.inputs[self.share][1:]
        list(ring.steps(own))
        for step, (_, parts) in enumerate(ring.steps(own)):
            if step:
                ring.send_grads(step, zero_grads(parts))
        ring.wait_for_grads()

    def window(self, tokens: int, window: int) -> None:
        query, key, value = (x.detach().requires_grad_() for x in self.inputs[tokens])
        self.kernel(query, key, value, scale=self.pattern.scale, window=window).backward(query.detach())


def _hidden_share(team: Team, link: slow_link.Link | None, rounds: int) -> list[Figure]:
    def seconds(method: str, is_slow: bool) -> float:
        if link is not None:
            link.set_slow(is_slow)
        return team.time(method)

    sides = [(method, slow) for method in ("step", "transfers") for slow in ((False, True) if link else (False,))]
    times = alternate({side: functools.partial(seconds, *side) for side in sides}, rounds)
    names = {"step": "attention", "transfers": "its transfers alone"}
    rows = [[names[name] + ", slow link" * slow, f"{t.best:.3f}", t.spread] for (name, slow), t in times.items()]
    print_table([["", "seconds", "spread"], *rows])
    best = {side: timing.best for side, timing in times.items()}
    if link is None:
        return [Figure("ring: transfers alone over attention", best["transfers", False] / best["step", False], most=1)]
    exposed, alone = (best[name, True] - best[name, False] for name in names)
    return [Figure("ring: share hidden", 1 - exposed / alone, least=0.8)]


def main(argv: Sequence[str]) -> None:
    flags = parse_options(RingFlags, "bench ring", __doc__, argv)
    work = workload_named(flags.model)
    length = flags.seq_length or _SHARE * work.length * flags.ranks
    raise_config_problems(divisibility_problems("--seq-length", length, "twice --ranks,", 2 * flags.ranks))
    link = slow_link.link_or_rerun(["bench", "ring", *argv])

    with Team(flags.ranks, functools.partial(_Attention, work, flags, length), threads=1) as team:
        print(f"{flags.heading(flags.ranks, team.threads)}; {length} tokens", flush=True)
        figures = _hidden_share(team, link, flags.rounds)
        timers = {n: functools.partial(team.time, "window", n * work.length, work.length // 4) for n in (2, 20)}
        times = alternate(timers, flags.rounds)
    figures.append(Figure("window: time at ten times the length", times[20].best / times[2].best, most=12))
    print_table(figure_rows(figures))
    flags.record(figures)
