"""Muon's update rule. The momentum is flat like any other state; only its direction needs whole matrices."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter

from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.ops.adamw import write_copies_
from megatron_npu.core.ops.muon import advance_momenta_, descend_, iteration_flops, orthogonalized, polynomials_of
from megatron_npu.core.optimizer.bucket_state import MASTER
from megatron_npu.core.optimizer.matrix_assignment import Broadcasts, Job, ShardExchange, Span, assign_workers
from megatron_npu.core.optimizer.matrix_batches import MatrixBatch, plan_rounds, transform_round_
from megatron_npu.core.optimizer.optimizer_config import MUON_OPTIONS, OptimizerConfig
from megatron_npu.core.optimizer.rules import Runs, Step, UpdateRule
from megatron_npu.core.parameters.matrices import MatrixWeight, Shards, matrix_weights
from megatron_npu.core.runtime.collectives import ALONE
from megatron_npu.errors import CheckpointError
from megatron_npu.options import fields_by_name, flags_of

MOMENTUM = "muon_momentum"
_MOST_AT_ONCE = 2**26  # elements that a rank moves or orthogonalises; this bounds the temporaries
_WORKING_COPIES = 4  # of a batch, during an iteration: the old and the new X, and two squares that are no larger


class MuonCost(NamedTuple):
    """The cost of one step on this rank."""

    flops: int
    temporary_bytes: int
    sent_bytes: dict[str, int]  # by group: dp and tp for dense weights, edp and etp for experts


class _Team(NamedTuple):
    """This rank's transfers and batches for a set of weights that have the same process groups."""

    is_expert: bool
    delivery: ShardExchange | Broadcasts
    rounds: list[list[MatrixBatch]]


class MuonRule(UpdateRule):
    state = narrow = prepared = (MOMENTUM,)

    def __init__(self, config: OptimizerConfig, chunks: Sequence[DistributedDataParallel]) -> None:
        self.config = config
        self._polynomials = polynomials_of(config.muon_coefficient_type, config.muon_num_ns_steps)
        self._dtype = torch.bfloat16 if config.muon_fp32_matmul_prec == "medium" else torch.float32
        self._buckets = {param: bucket for chunk in chunks for bucket in chunk.buckets for param in bucket.starts}
        # All ranks of a stage find the teams in the same order, and so start their transfers in the same order.
        teams: dict[tuple, list[MatrixWeight]] = {}
        self.params: set[Parameter] = set()
        for weight in (weight for chunk in chunks for weight in matrix_weights(chunk.module)):
            record, bucket = weight.record, self._buckets[weight.params[0]]
            key = record.is_expert, record.tensor_group, bucket.group, bucket.is_sharded, self._is_blockwise(weight)
            teams.setdefault(key, []).append(weight)
            self.params.update(weight.params)
        self._teams = [self._plan(weights) for weights in teams.values()]

    def _is_blockwise(self, weight: MatrixWeight) -> bool:
        return self.config.muon_tp_mode == "blockwise" and weight.record.is_split

    def _shards(self, weight: MatrixWeight) -> list[Shards]:
        found = weight.gradient_shards(self.config.muon_split_qkv)
        return [dataclasses.replace(x, shape=x.local_shape) for x in found] if self._is_blockwise(weight) else found

    def _jobs(self, weight: MatrixWeight, shards: list[Shards]) -> Iterator[Job]:
        """One job for a dense weight, or one for each expert."""
        cost = sum(iteration_flops(*matrices.shape) for matrices in shards)
        for expert in range(weight.count):
            spans = []
            for param in weight.params:
                bucket, size = self._buckets[param], param.numel() // weight.count
                spans.append(Span(bucket, start := bucket.starts[param] + expert * size, start + size))
            yield Job(spans, cost)

    def _plan(self, weights: list[MatrixWeight]) -> _Team:
        first, all_shards = weights[0], [self._shards(weight) for weight in weights]
        bucket = self._buckets[first.params[0]]
        jobs = [job for pair in zip(weights, all_shards, strict=True) for job in self._jobs(*pair)]
        workers = assign_workers(jobs, (replicas := bucket.group).size)
        is_own = (worker == replicas.rank for worker in workers)
        own: list[Shards] = []
        for weight, shards in zip(weights, all_shards, strict=True):
            runs = _true_runs([*itertools.islice(is_own, weight.count)])
            own += [matrices[experts] for experts in runs for matrices in shards]
        group = ALONE if self._is_blockwise(first) else first.record.tensor_group
        rounds = plan_rounds(own, group, self._dtype, _MOST_AT_ONCE)
        if not bucket.is_sharded:
            return _Team(first.record.is_expert, Broadcasts(jobs, workers, replicas), rounds)
        return _Team(first.record.is_expert, ShardExchange(jobs, workers, replicas, self._dtype, _MOST_AT_ONCE), rounds)

    def prepare_(self, runs: Runs, step: Step) -> None:
        options = {"decay": self.config.muon_momentum, "grad_factor": step.grad_factor}
        advance_momenta_(runs.state[MOMENTUM], runs.grads, nesterov=self.config.muon_nesterov, **options)

    def transform_matrices_(self) -> None:
        for team in self._teams:
            team.delivery.to_workers()
            for batches in team.rounds:
                transform_round_(batches, self._orthogonalized)
            team.delivery.to_holders()

    def _orthogonalized(self, matrices: Tensor) -> Tensor:
        _, outputs, inputs = matrices.shape
        squares = {"spectral": max(outputs, inputs), "unit_rms_norm": outputs / inputs}
        squares["shape_scaling"] = max(1, outputs / inputs)
        scale = math.sqrt(squares[self.config.muon_scale_mode]) * self.config.muon_extra_scale_factor
        return orthogonalized(matrices, self._polynomials, scale)

    def update_(self, runs: Runs, step: Step) -> None:
        descend_(runs.state[MASTER], runs.grads, lr=step.lr, weight_decay=step.weight_decay)
        write_copies_(runs.copies, runs.state[MASTER])

    def cost(self) -> MuonCost:
        flops, temporaries, sent = 0, [0], dict.fromkeys(("dp", "tp", "edp", "etp"), 0)
        for team in self._teams:
            packed, to_replicas = team.delivery.cost()
            temporaries.append(packed)
            sent["edp" if team.is_expert else "dp"] += to_replicas
            for batches in team.rounds:
                flops += sum(batch.own * iteration_flops(*batch.shape) for batch in batches)
                sent["etp" if team.is_expert else "tp"] += sum(batch.sent_bytes for batch in batches)
                waiting = sum(batch.stacked_bytes + batch.own_bytes * (batch.group.size > 1) for batch in batches)
                temporaries.append(waiting + _WORKING_COPIES * max(batch.own_bytes for batch in batches))
        return MuonCost(flops * len(self._polynomials), max(temporaries), sent)


def _true_runs(flags: Sequence[bool]) -> Iterator[slice]:
    start = 0
    for flag, run in itertools.groupby(flags):
        stop = start + len(list(run))
        if flag:
            yield slice(start, stop)
        start = stop


def stored_options(config: OptimizerConfig) -> dict[str, Any]:
    """What Muon adds to the plain values of an optimizer's state."""
    return {"muon": {name: getattr(config, name) for name in MUON_OPTIONS}} if config.is_muon else {}


def changed_options(config: OptimizerConfig, stored: dict[str, Any]) -> list[str]:
    """Describes the Muon options that differ from the stored ones. Raises if the state is of another update rule."""
    if config.is_muon != ("muon" in stored):
        was = "--optimizer muon" if "muon" in stored else "--optimizer adam or sgd"
        raise CheckpointError(
            f"the optimizer's state was saved with {was}, and --optimizer {config.optimizer} cannot go on from it; "
            "use that optimizer, or give the checkpoint as --load with --no-load-optim and a new --save"
        )
    changes, fields = [], fields_by_name(OptimizerConfig)
    for name, was in stored.get("muon", {}).items():
        if name in fields and (now := getattr(config, name)) != was:
            switched = "no longer given" if now == fields[name].default else "new"
            change = switched if isinstance(now, bool) else f"{now}, not {was}"
            changes.append(f"{flags_of(fields[name])[0]} is {change}")
    return changes
