"""The all-to-all dispatch and combine of one forward pass, as autograd nodes that start and finish them separately.

    start_dispatch -> finish_dispatch -> (any experts) -> start_combine -> finish_combine      the plain path
    start_dispatch -> run_overlapped -> finish_combine                                         the overlap

An empty `dependency` tensor chains the nodes. Autograd runs them in reverse, where each does the reverse transfer, so
whatever the caller computes between two of them (a shared expert) hides a transfer in both passes.

With paired passes, the overlap switches to the other pass before each of its four waits, however many groups it has:

    in flight                         the other pass computes
    the gradients going to experts    attention and the router
    the rows going to experts         the experts' input gradients
    the gradients coming back         the experts, after this pass's deferred weight gradients
    the rows coming back              the input gradients of the router and of attention
"""

import dataclasses
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.ops.permute import Permuter, Routing
from megatron_npu.core.runtime import turns
from megatron_npu.core.runtime.collectives import Pending
from megatron_npu.core.tensor_parallel.saved_tensors import is_trained
from megatron_npu.core.transformer.moe.counts import PendingCounts
from megatron_npu.core.transformer.moe.exchange import ExchangePlan, RowExchange
from megatron_npu.core.transformer.moe.expert_kernel import ExpertBackward, ExpertKernel
from megatron_npu.core.transformer.moe.overlap_groups import default_group_count

ZeroMemory = Literal["disable", "level0", "level1"]


class _Transfers:
    """The transfers in flight, shared by the nodes. It holds no tensor with a graph, and none between the passes."""

    def __init__(self, zero_memory: ZeroMemory, tokens: Tensor, probs: Tensor) -> None:
        self.zero_memory = zero_memory
        self.wants_token_grad, self.wants_probs_grad = tokens.requires_grad, probs.requires_grad
        self._probs: list[Pending] = []
        self.takes_turns = False

    def hand_over(self, direction: turns.Direction, is_long_wait: bool = False) -> None:
        """Let the other pass of a pair run. The plain path never does: it may keep its state in the dispatcher."""
        if self.takes_turns:
            turns.hand_over(direction, is_long_wait)

    def start_dispatch(self, plan: ExchangePlan, rows: Iterable[Tensor], probs: Tensor) -> None:
        self.plan, self.groups, self._what = plan, range(len(plan.all_to_alls)), f"the router weights of {plan.name}"
        self.rows, self.grads, self.resent = (RowExchange(plan, c) for c in ("rows", "gradients", "recomputed rows"))
        self._probs.append(plan.probs_all_to_all.start_dispatch(probs, self._what))
        for group, own in enumerate(rows):  # all at once, so that the link never idles
            self.rows.start_dispatch(group, own)

    def finish_probs_dispatch(self) -> Tensor:
        return self.plan.probs_all_to_all.finish_dispatch(self._probs.pop(), self._what)

    def start_probs_grad_combine(self, grad: Tensor) -> None:
        if self.wants_probs_grad:
            self._probs.append(self.plan.probs_all_to_all.start_combine(grad, None, f"the gradient of {self._what}"))

    def start_rows_grad_combine(self, group: int, grad: Tensor) -> None:
        if self.wants_token_grad:
            self.grads.start_combine(group, grad)

    def finish_grad_combines(self) -> tuple[Tensor | None, Tensor | None]:
        return (
            self.grads.finish_combine() if self.wants_token_grad else None,
            self.plan.by_expert.slots_of(self._probs.pop().wait()) if self.wants_probs_grad else None,
        )


class _StartDispatch(torch.autograd.Function):
    """This node is made before the rows are sent, so that backward waits for their gradients as late as it can."""

    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, tokens: Tensor, probs: Tensor) -> Tensor:
        ctx.transfers = transfers
        return tokens.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dependency: Tensor) -> tuple[Tensor | None, ...]:
        ctx.transfers.hand_over("backward", is_long_wait=True)  # the other pass's rows are on the link before these
        return None, *ctx.transfers.finish_grad_combines()


class _FinishDispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, dependency: Tensor) -> tuple[Tensor, Tensor]:
        ctx.transfers = transfers
        return transfers.rows.finish_dispatch(0), transfers.finish_probs_dispatch()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_rows: Tensor, grad_probs: Tensor) -> tuple[None, Tensor]:
        ctx.transfers.start_rows_grad_combine(0, grad_rows)
        ctx.transfers.start_probs_grad_combine(grad_probs)
        return None, grad_rows.new_empty(0)


class _StartCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, output: Tensor) -> Tensor:
        ctx.transfers = transfers
        transfers.rows.start_combine(0, output.detach())
        return output.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dependency: Tensor) -> tuple[None, Tensor]:
        return None, ctx.transfers.grads.finish_dispatch(0)


class _OverlappedExperts(torch.autograd.Function):
    """While one group computes, later ones are dispatched and earlier ones are combined."""

    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, kernel: ExpertKernel, dependency: Tensor, *weights: Tensor) -> Tensor:
        plan, level, kept = transfers.plan, transfers.zero_memory, []
        all_probs = transfers.finish_probs_dispatch().unsqueeze(1)
        for group, batch in enumerate(plan.batches):
            rows, probs = transfers.rows.finish_dispatch(group), all_probs[plan.arrived_rows[group]]
            hidden = kernel.expand(rows, probs, batch)
            transfers.rows.start_combine(group, kernel.contract(hidden, probs, batch))
            if any(ctx.needs_input_grad):
                kept += [rows if level == "disable" else None, hidden if level != "level1" else None]
        ctx.transfers, ctx.kernel = transfers, kernel
        ctx.save_for_backward(all_probs, *kept, *weights)
        return dependency.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dependency: Tensor) -> tuple[Tensor | None, ...]:
        ctx.transfers.hand_over("backward")
        transfers, kernel, (all_probs, *kept) = ctx.transfers, ctx.kernel, ctx.saved_tensors
        plan, grads, backward = transfers.plan, transfers.grads, ExpertBackward(kernel, ctx.needs_input_grad[3:])
        all_grad_probs = torch.empty_like(all_probs)
        for group, batch in enumerate(plan.batches):
            backward.flush()  # the previous group's weight gradients, while its input gradients are in flight
            (rows, hidden), probs = kept[2 * group : 2 * group + 2], all_probs[plan.arrived_rows[group]]
            rows = transfers.resent.finish_dispatch(group) if rows is None else rows
            hidden = kernel.expand(rows, probs, batch) if hidden is None else hidden
            grad_rows, grad_probs = backward.input_grads(grads.finish_dispatch(group), rows, hidden, probs, batch)
            assert grad_probs is not None
            all_grad_probs[plan.arrived_rows[group]] = grad_probs
            transfers.start_rows_grad_combine(group, grad_rows)
        transfers.start_probs_grad_combine(all_grad_probs.squeeze(1))
        return None, None, dependency, *backward.finish()


class _FinishCombine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, dependency: Tensor, tokens_to_resend: Tensor | None) -> Tensor:
        ctx.transfers = transfers
        ctx.save_for_backward(tokens_to_resend)
        return transfers.rows.finish_combine()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        transfers, (tokens,), grad = ctx.transfers, ctx.saved_tensors, grad.contiguous()
        resent = None if tokens is None else transfers.plan.outgoing(tokens)
        grads = transfers.plan.outgoing(grad)
        for group in transfers.groups:
            if resent is not None:
                transfers.resent.start_dispatch(group, next(resent))
            transfers.grads.start_dispatch(group, next(grads))
        return None, grad.new_empty(0), None


class AllToAllHandle:
    """The dispatch and the combine of one forward pass. The constructor sorts the routing by expert.

    Queue other work before calling `start_dispatch`, which may wait for `counts`. `tokens` is [T, h]. If `groups` is
    None, the number of groups follows from the message size, estimated at `topk` rows for each token.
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
        # With one group the order of the rows does not depend on the counts, so permute while the counts are in flight.
        is_known = groups == 1 and not routing.has_empty_slots
        self._rows = [permuter.spread(self._tokens, self._order)] if is_known else None
        self._transfers = _Transfers(zero_memory, tokens, routing.weights)
        self._dependency = _StartDispatch.apply(self._transfers, tokens, routing.weights)

    def _plan(self) -> ExchangePlan:
        if self._counts is None:
            return ExchangePlan.local(self._name, self._permuter, self._routing, self._order)
        counts, placement = self._counts.wait(), self._counts.placement
        if self._routing.is_padded and counts.capacity != self._routing.capacity:
            self._order, self._probs = self._permuter.sort(dataclasses.replace(self._routing, capacity=counts.capacity))
        most_bytes = counts.most_tokens * self._topk * self._tokens.shape[1] * self._tokens.itemsize
        groups = self._groups or default_group_count(most_bytes // placement.owners.size)
        return ExchangePlan.among_ranks(self._name, self._permuter, counts, self._order, placement, groups)

    def start_dispatch(self) -> None:
        plan, rows, self._rows = self._plan(), self._rows, None
        self._transfers.start_dispatch(plan, rows or plan.outgoing(self._tokens), self._probs[: plan.permutation.rows])

    def finish_dispatch(self) -> tuple[Tensor, RowGroups, Tensor]:
        """With a plan of one group: the rows sorted by local expert, how many each has, and the rows' probs."""
        (batch,) = self._transfers.plan.batches
        rows, probs = _FinishDispatch.apply(self._transfers, self._dependency)
        return rows, batch.groups, probs

    def start_combine(self, output: Tensor) -> None:
        self._dependency = _StartCombine.apply(self._transfers, output)

    def run_overlapped(self, kernel: ExpertKernel) -> None:
        """Finish the dispatch, run the experts and start the combine, group by group."""
        # A step function may run an extra pass without grad, with adapters off or in eval mode. That pass is never
        # interrupted, because the paired backward pass would recompute its layers under those settings.
        self._transfers.takes_turns = is_trained()
        self._transfers.hand_over("forward")
        self._dependency = _OverlappedExperts.apply(self._transfers, kernel, self._dependency, *kernel.parameters)

    def finish_combine(self) -> Tensor:
        """Each token's sum over its experts, [T, h]."""
        self._transfers.hand_over("forward")
        tokens_to_resend = None if self._transfers.zero_memory == "disable" else self._tokens
        return _FinishCombine.apply(self._transfers, self._dependency, tokens_to_resend)

    def finish_dispatch_with_counts(self) -> tuple[Tensor, Tensor, Tensor]:
        """`finish_dispatch` with Megatron's `tokens_per_expert`, which is on the host."""
        rows, groups, probs = self.finish_dispatch()
        return rows, groups.as_tensor(), probs

    # The public method `depart` returns this handle, so programs may call its steps by their earlier names.
    arrive, leave, pipeline, land = finish_dispatch_with_counts, start_combine, run_overlapped, finish_combine
