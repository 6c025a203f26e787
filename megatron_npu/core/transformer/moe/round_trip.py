"""One forward pass's trip to the experts and back, as autograd nodes that start and finish transfers apart.

    send -> arrive -> (any experts) -> leave -> land        the plain path
    send -> pipeline -> land                                the overlap

An empty "ticket" tensor chains the nodes. Autograd runs them in reverse, where each does its mirror image, so
whatever the caller computes between two of them (a shared expert) hides a transfer in both passes.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.collectives import Pending
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.permute import Permuter, Routing
from megatron_npu.core.transformer.moe.counts import PendingCounts
from megatron_npu.core.transformer.moe.exchange import ExchangePlan, Shuttle
from megatron_npu.core.transformer.moe.expert_kernel import ExpertBackward, ExpertKernel
from megatron_npu.core.transformer.moe.overlap_groups import default_group_count

ZeroMemory = Literal["disable", "level0", "level1"]


class _Transfers:
    """What is in flight. The nodes share it; it holds no tensor with a graph, and none at all between the passes."""

    def __init__(self, zero_memory: ZeroMemory, tokens: Tensor, probs: Tensor) -> None:
        self.zero_memory, self.wants_token_grad, self.wants_probs_grad = (
            zero_memory,
            tokens.requires_grad,
            probs.requires_grad,
        )
        self._probs: list[Pending] = []

    def send(self, plan: ExchangePlan, rows: Iterable[Tensor], probs: Tensor) -> None:
        self.plan, self.groups, self._what = plan, range(len(plan.legs)), f"the router weights of {plan.name}"
        self.rows, self.grads, self.resent = (Shuttle(plan, c) for c in ("rows", "gradients", "recomputed rows"))
        self._probs.append(plan.probs_leg.start(probs, self._what))
        for group, own in enumerate(rows):  # all at once, so that the link never idles
            self.rows.send(group, own)

    def receive_probs(self) -> Tensor:
        return self.plan.probs_leg.finish(self._probs.pop(), self._what)

    def send_back_probs_grad(self, grad: Tensor) -> None:
        if self.wants_probs_grad:
            self._probs.append(self.plan.probs_leg.start_back(grad, None, f"the gradient of {self._what}"))

    def send_back_rows_grad(self, group: int, grad: Tensor) -> None:
        if self.wants_token_grad:
            self.grads.send_back(group, grad)

    def collect_grads(self) -> tuple[Tensor | None, Tensor | None]:
        return (
            self.grads.collect() if self.wants_token_grad else None,
            self.plan.by_expert.slots_of(self._probs.pop().wait()) if self.wants_probs_grad else None,
        )


class _Depart(torch.autograd.Function):
    """It is made before the rows are sent, so that in backward it waits for their gradients as late as it can."""

    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, tokens: Tensor, probs: Tensor) -> Tensor:
        ctx.transfers = transfers
        return tokens.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.transfers.collect_grads()


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, ticket: Tensor) -> tuple[Tensor, Tensor]:
        ctx.transfers = transfers
        return transfers.rows.receive(0), transfers.receive_probs()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_rows: Tensor, grad_probs: Tensor) -> tuple[None, Tensor]:
        ctx.transfers.send_back_rows_grad(0, grad_rows)
        ctx.transfers.send_back_probs_grad(grad_probs)
        return None, grad_rows.new_empty(0)


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, output: Tensor) -> Tensor:
        ctx.transfers = transfers
        transfers.rows.send_back(0, output.detach())
        return output.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, ticket: Tensor) -> tuple[None, Tensor]:
        return None, ctx.transfers.grads.receive(0)


class _Pipeline(torch.autograd.Function):
    """While one group computes, later ones arrive and earlier ones go back."""

    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, kernel: ExpertKernel, ticket: Tensor, *weights: Tensor) -> Tensor:
        plan, level, kept = transfers.plan, transfers.zero_memory, []
        all_probs = transfers.receive_probs().unsqueeze(1)
        for group, batch in enumerate(plan.batches):
            rows, probs = transfers.rows.receive(group), all_probs[plan.arrived_rows[group]]
            hidden = kernel.expand(rows, probs, batch)
            transfers.rows.send_back(group, kernel.contract(hidden, probs, batch))
            if any(ctx.needs_input_grad):
                kept += [rows if level == "disable" else None, hidden if level != "level1" else None]
        ctx.transfers, ctx.kernel = transfers, kernel
        ctx.save_for_backward(all_probs, *kept, *weights)
        return ticket.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, ticket: Tensor) -> tuple[Tensor | None, ...]:
        transfers, kernel, (all_probs, *kept) = ctx.transfers, ctx.kernel, ctx.saved_tensors
        plan, backward = transfers.plan, ExpertBackward(kernel, ctx.needs_input_grad[-2:])
        all_grad_probs = torch.empty_like(all_probs)
        for group, batch in enumerate(plan.batches):
            backward.flush()  # the last group's weight gradients, while its rows' gradients travel
            (rows, hidden), probs = kept[2 * group : 2 * group + 2], all_probs[plan.arrived_rows[group]]
            rows = transfers.resent.receive(group) if rows is None else rows
            hidden = kernel.expand(rows, probs, batch) if hidden is None else hidden
            grad_rows, grad_probs = backward.input_grads(transfers.grads.receive(group), rows, hidden, probs, batch)
            assert grad_probs is not None
            all_grad_probs[plan.arrived_rows[group]] = grad_probs
            transfers.send_back_rows_grad(group, grad_rows)
        transfers.send_back_probs_grad(all_grad_probs.squeeze(1))
        return None, None, ticket, *backward.finish()


class _Land(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, ticket: Tensor, tokens_to_resend: Tensor | None) -> Tensor:
        ctx.transfers = transfers
        ctx.save_for_backward(tokens_to_resend)
        return transfers.rows.collect()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        transfers, (tokens,), grad = ctx.transfers, ctx.saved_tensors, grad.contiguous()
        resent = None if tokens is None else transfers.plan.outgoing(tokens)
        grads = transfers.plan.outgoing(grad)
        for group in transfers.groups:
            if resent is not None:
                transfers.resent.send(group, next(resent))
            transfers.grads.send(group, next(grads))
        return None, grad.new_empty(0), None


class RoundTrip:
    """Sorts the slots when it is built. Queue other work before `send`, where the host may wait for the `counts`.

    `tokens` is [T, h]. `groups` None picks a count from the message size, for which a token has `topk` rows.
    """

    def __init__(
        self,
        name: str,
        permuter: Permuter,
        tokens: Tensor,
        routing: Routing,
        counts: PendingCounts | None,
        topk: int,
        groups: int | None = 1,
        zero_memory: ZeroMemory = "disable",
    ) -> None:
        if counts is not None:
            counts.fetch()
        self._name, self._permuter, self._routing, self._counts = name, permuter, routing, counts
        self._tokens, self._topk, self._groups = tokens.detach(), topk, groups
        self._order, self._probs = permuter.sort(routing)
        # One group's order does not depend on the counts, so its rows are made while those travel.
        is_known = groups == 1 and not routing.has_empty_slots
        self._rows = [permuter.spread(self._tokens, self._order)] if is_known else None
        self._transfers = _Transfers(zero_memory, tokens, routing.weights)
        self._ticket = _Depart.apply(self._transfers, tokens, routing.weights)

    def _plan(self) -> ExchangePlan:
        if self._counts is None:
            return ExchangePlan.local(self._name, self._permuter, self._routing, self._order)
        counts, placement = self._counts.wait(), self._counts.placement
        if self._routing.is_padded and (capacity := int(counts.sent.max())) != self._routing.capacity:
            self._order, self._probs = self._permuter.sort(dataclasses.replace(self._routing, capacity=capacity))
        most_bytes = counts.most_tokens * self._topk * self._tokens.shape[1] * self._tokens.itemsize
        groups = self._groups or default_group_count(most_bytes // placement.owners.size)
        return ExchangePlan.among_ranks(self._name, self._permuter, counts, self._order, placement, groups)

    def send(self) -> None:
        plan, rows, self._rows = self._plan(), self._rows, None
        self._transfers.send(plan, rows or plan.outgoing(self._tokens), self._probs[: plan.permutation.rows])

    def receive(self) -> tuple[Tensor, RowGroups, Tensor]:
        """With a plan of one group: the rows sorted by local expert, how many each has, and the rows' probs."""
        (batch,) = self._transfers.plan.batches
        rows, probs = _Arrive.apply(self._transfers, self._ticket)
        return rows, batch.groups, probs

    def arrive(self) -> tuple[Tensor, Tensor, Tensor]:
        """The same with Megatron's `tokens_per_expert`, which is on the host."""
        rows, groups, probs = self.receive()
        return rows, groups.as_tensor(), probs

    def leave(self, output: Tensor) -> None:
        self._ticket = _Leave.apply(self._transfers, output)

    def pipeline(self, kernel: ExpertKernel) -> None:
        """Arrive, compute and leave, group by group."""
        self._ticket = _Pipeline.apply(self._transfers, kernel, self._ticket, *kernel.parameters)

    def land(self) -> Tensor:
        """Each token's sum over its experts, [T, h]."""
        return _Land.apply(
            self._transfers, self._ticket, None if self._transfers.zero_memory == "disable" else self._tokens
        )
