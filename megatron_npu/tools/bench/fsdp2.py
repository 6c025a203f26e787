"""Time the FSDP2 engine with EP beside `fully_shard` on the same transformers model: plain, and at its fastest."""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from megatron_npu.core import device
from megatron_npu.core.fsdp2 import FSDPPlanConfig, ParallelEngine, ParallelEngineConfig
from megatron_npu.errors import ConfigError
from megatron_npu.installation import LOWEST_VERSIONS
from megatron_npu.options import option, parse_options
from megatron_npu.tools.bench.measure import Figure, WorkloadFlags, alternate, print_table
from megatron_npu.tools.bench.peer_models import transformers_model
from megatron_npu.tools.bench.peers import check_settings, try_alone
from megatron_npu.tools.bench.team import Team
from megatron_npu.tools.bench.trainers import CLIP, LEARNING_RATE, WEIGHT_DECAY, peer_batches
from megatron_npu.tools.bench.workloads import Workload, workload_named

_TRANSFORMERS = f"transformers>={LOWEST_VERSIONS['transformers']}"


@dataclasses.dataclass(frozen=True)
class Setting:
    """`keeps_weights` keeps gathered weights until backward. `reduces_once` reduces gradients once in each step."""

    experts: str = "grouped_mm"
    keeps_weights: bool = False
    reduces_once: bool = False


PEER_SETTINGS = {
    "grouped_mm": Setting(),
    "grouped_mm-kept": Setting(keeps_weights=True),
    "grouped_mm-once": Setting(keeps_weights=True, reduces_once=True),
    "eager": Setting("eager"),
}


@dataclasses.dataclass
class FSDP2Flags(WorkloadFlags):
    ranks: Literal[2, 4] = option(2, "The number of ranks. Both sides shard over all of them, and we also use EP.")
    peer_settings: list[str] = option(list(PEER_SETTINGS), "The settings of fully_shard to choose the fastest from.")


class _Trainer:
    """What the sides share: the batches, fp32 master weights, torch's fused AdamW and the allocator's setting."""

    def __init__(self, work: Workload, model: Any) -> None:
        self.model, self.batches = model.train(), peer_batches(work)
        self.optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        device.keep_freed_memory()

    def micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def clip(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)

    def step(self) -> None:
        for ids in (own := next(self.batches)):
            with self.micro_batch(is_last=ids is own[-1]):
                (self.model(input_ids=ids, labels=ids).loss / len(own)).backward()
        self.clip()
        self.optimizer.step()
        self.optimizer.zero_grad()


class EngineTrainer(_Trainer):
    def __init__(self, work: Workload, dtype: torch.dtype, setting: Setting) -> None:
        torch.manual_seed(0)
        self.setting, reshards = setting, not setting.keeps_weights
        config = ParallelEngineConfig(
            fully_shard_parallel_size=dist.get_world_size(),
            expert_parallel_size=dist.get_world_size(),
            fsdp_plan=FSDPPlanConfig(param_dtype=dtype, reduce_dtype=torch.float32, reshard_after_forward=reshards),
            use_fused_rmsnorm=True,
            use_flash_attn=True,
        )
        super().__init__(work, ParallelEngine(config, transformers_model(work, setting.experts)))

    def micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        return self.model.no_sync() if self.setting.reduces_once and not is_last else contextlib.nullcontext()

    def clip(self) -> None:
        self.model.clip_grad_norm_(CLIP)


class FullyShardTrainer(_Trainer):
    def __init__(self, work: Workload, dtype: torch.dtype, setting: Setting) -> None:
        torch.manual_seed(0)
        self.setting, model = setting, transformers_model(work, setting.experts)
        mesh = init_device_mesh(device.device_type(), (dist.get_world_size(),))
        policy = MixedPrecisionPolicy(dtype, torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=not setting.keeps_weights)
        super().__init__(work, model)

    def micro_batch(self, is_last: bool) -> contextlib.AbstractContextManager[Any]:
        if self.setting.reduces_once:
            self.model.set_requires_gradient_sync(is_last)
            self.model.set_reshard_after_backward(is_last)
        return contextlib.nullcontext()


def _fastest(flags: FSDP2Flags, work: Workload, names: Sequence[str]) -> str:
    seconds = {}
    for name in names:
        build = functools.partial(FullyShardTrainer, work, flags.dtype, PEER_SETTINGS[name])
        start = functools.partial(Team, flags.ranks, build)
        if outcome := try_alone(f"fully_shard, {name}", start, work.tokens_per_step, 2):
            seconds[name] = outcome.timing.best
    if not seconds:
        raise ConfigError(f"fully_shard runs in none of its settings; install a {_TRANSFORMERS} that fits torch")
    return min(seconds, key=seconds.__getitem__)


def _compare(flags: FSDP2Flags, work: Workload, name: str) -> Figure:
    setting = PEER_SETTINGS[name]  # our side keeps weights and gradients as long as the peer does
    with (
        Team(flags.ranks, functools.partial(EngineTrainer, work, flags.dtype, setting)) as ours,
        Team(flags.ranks, functools.partial(FullyShardTrainer, work, flags.dtype, setting)) as peer,
    ):
        timings = alternate({team: team.time for team in (ours, peer)}, flags.rounds)
    print(flags.heading(flags.ranks, ours.threads))
    rows = [["", "s/step", "spread", "tokens/s", "peak MiB per rank"]]
    for side, team in {f"ParallelEngine, EP={flags.ranks}, fused kernels": ours, f"fully_shard, {name}": peer}.items():
        best, memory = timings[team].best, f"{team.peak_bytes / 2**20:.0f}"
        rows.append([side, f"{best:.3f}", timings[team].spread, f"{work.tokens_per_step / best:.0f}", memory])
    print_table(rows)
    speed, kind = timings[peer].best / timings[ours].best, "tuned" if setting.keeps_weights else "plain"
    print(f"speed over {kind} fully_shard: {speed:.2f}x")
    print(f"peak memory over {kind} fully_shard: {ours.peak_bytes / peer.peak_bytes:.2f}x")
    return Figure(f"FSDP2, EP={flags.ranks}: speed over {kind} fully_shard", speed, least=1.2)


def main(argv: Sequence[str]) -> None:
    flags = parse_options(FSDP2Flags, "bench fsdp2", __doc__, argv)
    if importlib.util.find_spec("transformers") is None:
        raise ConfigError(f"this benchmark runs a transformers model; run `pip install '{_TRANSFORMERS}'`")
    work = workload_named(flags.model)
    check_settings(PEER_SETTINGS, flags.peer_settings)
    figures = []
    for is_tuned in (False, True):
        if names := [name for name in flags.peer_settings if PEER_SETTINGS[name].keeps_weights == is_tuned]:
            figures.append(_compare(flags, work, _fastest(flags, work, names) if len(names) > 1 else names[0]))
    flags.record(figures)
