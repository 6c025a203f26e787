"""One forward pass's trip to the experts and back, as autograd nodes that start and finish transfers apart.

    depart -> arrive -> (any experts) -> leave -> land        the plain path
    depart -> pipeline -> land                                the overlap

An empty "ticket" tensor chains the nodes. Autograd runs them in reverse, where each does its mirror image, so
whatever the caller computes between two of them (a shared expert) hides a transfer in both passes.
"""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from megatron_npu.core.collectives import Pending
from megatron_npu.core.transformer.moe.exchange import ExchangePlan, Shuttle
from megatron_npu.core.transformer.moe.expert_kernel import ExpertBackward, ExpertKernel

ZeroMemory = Literal["disable", "level0", "level1"]


class _Transfers:
    """What is in flight. The nodes share it; it holds no tensor with a graph, and none at all between the passes."""

    def __init__(self, plan: ExchangePlan, zero_memory: ZeroMemory, tokens: Tensor, probs: Tensor) -> None:
        self.plan, self.zero_memory, self.groups = plan, zero_memory, range(len(plan.legs))
        self.rows, self.grads, self.resent = (Shuttle(plan, c) for c in ("rows", "gradients", "recomputed rows"))
        self.wants_token_grad, self.wants_probs_grad = tokens.requires_grad, probs.requires_grad
        self._probs: list[Pending] = []
        self._what = f"the router weights of {plan.name}"

    def send_probs(self, probs: Tensor) -> None:
        self._probs.append(self.plan.probs_leg.start(probs.detach(), self._what))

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
            self._probs.pop().wait() if self.wants_probs_grad else None,
        )


class _Depart(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, transfers: _Transfers, tokens: Tensor, probs: Tensor) -> Tensor:
        ctx.transfers = transfers
        transfers.send_probs(probs)
        for group, rows in enumerate(transfers.plan.outgoing(tokens)):  # all at once, so that the link never idles
            transfers.rows.send(group, rows)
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
    """Departs when it is built. `tokens` is [T, h] and `probs` [T, experts]."""

    def __init__(self, plan: ExchangePlan, tokens: Tensor, probs: Tensor, zero_memory: ZeroMemory = "disable") -> None:
        row_probs = probs.reshape(-1).index_select(0, plan.probs_index)
        self._transfers = _Transfers(plan, zero_memory, tokens, row_probs)
        self._tokens_to_resend = None if zero_memory == "disable" else tokens.detach()
        self._ticket = _Depart.apply(self._transfers, tokens, row_probs)

    def arrive(self) -> tuple[Tensor, Tensor, Tensor]:
        """With a plan of one group: the rows sorted by local expert, `tokens_per_expert`, and the rows' probs."""
        (batch,) = self._transfers.plan.batches
        rows, probs = _Arrive.apply(self._transfers, self._ticket)
        return rows, batch.groups.as_tensor(), probs

    def leave(self, output: Tensor) -> None:
        self._ticket = _Leave.apply(self._transfers, output)

    def pipeline(self, kernel: ExpertKernel) -> None:
        """Arrive, compute and leave, group by group."""
        self._ticket = _Pipeline.apply(self._transfers, kernel, self._ticket, *kernel.parameters)

    def land(self) -> Tensor:
        """Each token's sum over its experts, [T, h]."""
        return _Land.apply(self._transfers, self._ticket, self._tokens_to_resend)
