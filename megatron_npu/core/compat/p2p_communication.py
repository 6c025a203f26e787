"""Megatron's sends and receives, for schedules that users write. Each takes a tensor, or a list of them.

A shape is a tuple (of the config's `pipeline_dtype`), an entry of `pipeline_tensor_shapes`, or a list of those and
None. Every message brings a header, which is checked against the shape; a shape of None accepts anything.
"""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from megatron_npu.core import parallel_state
from megatron_npu.core.pipeline_parallel import shapes
from megatron_npu.core.pipeline_parallel.links import Link, Message, closing_links_on_error
from megatron_npu.core.pipeline_parallel.orders import Direction
from megatron_npu.core.pipeline_parallel.passes import as_leaves
from megatron_npu.errors import ConfigError

_is_first, _is_last = parallel_state.is_pipeline_first_stage, parallel_state.is_pipeline_last_stage


def _is_list(shape: Any) -> bool:
    return isinstance(shape, list | tuple) and any(entry is None or hasattr(entry, "__len__") for entry in shape)


def _expected(shape: Any, actual: shapes.Slots, config: Any) -> shapes.Slots:
    def declaration(index: int, entry: Any) -> Any:
        if entry is None or isinstance(entry, Mapping):
            return entry
        sent = actual[index] if index < len(actual) else None
        return {"shape": entry, "dtype": config.pipeline_dtype or (sent.dtype if sent else config.params_dtype)}

    entries = shape if _is_list(shape) else [shape]
    return shapes.declared_slots([declaration(index, entry) for index, entry in enumerate(entries)]) or ()


def _send(direction: Direction, value: Any) -> Message:
    tensors = shapes.as_tensors(value, f"what is sent {direction}")
    header = shapes.encode(shapes.slots_of(tensors))
    return Link.of(direction, is_send=True).send(tensors, f"its {direction} pass", header)


def _receive(direction: Direction, shape: Any, config: Any) -> Any:
    link, purpose = Link.of(direction, is_send=False), f"a {direction} pass"
    actual = shapes.decode(link.receive_header(purpose))
    if shape is not None:
        expected = _expected(shape, actual, config)
        if direction == "backward" and len(expected) == len(actual):  # not every tensor has a gradient
            expected = tuple(have and want for want, have in zip(expected, actual, strict=True))
        if problem := shapes.difference(expected, actual, config.variable_seq_lengths):
            raise ConfigError(f"what rank {link.peer} sends {direction} has another shape: {problem}. Correct either")
    tensors = link.receive(actual, purpose).wait()
    tensors = as_leaves(tensors) if direction == "forward" else tensors
    return tensors if _is_list(shape) or len(tensors) != 1 else tensors[0]


def _exchange(
    config: Any,
    shape: Any = None,
    output: Any = None,
    gradient: Any = None,
    recv_prev: bool = False,
    recv_next: bool = False,
    handles: dict[str, Message] | None = None,
) -> tuple[Any, Any]:
    """The sends start first, so that neighbours can exchange. With `handles` they are left to the caller."""
    if output is None and gradient is None and not (recv_prev or recv_next):
        return None, None
    with closing_links_on_error():
        sends = {} if output is None else {"send_next": _send("forward", output)}
        sends |= {} if gradient is None else {"send_prev": _send("backward", gradient)}
        from_previous = _receive("forward", shape, config) if recv_prev else None
        from_next = _receive("backward", shape, config) if recv_next else None
        if handles is None:
            for message in sends.values():
                message.wait()
        else:
            wanted = {"recv_prev": recv_prev, "recv_next": recv_next}
            handles.update(sends, **{name: Message([], []) for name, is_wanted in wanted.items() if is_wanted})
    return from_previous, from_next


def _nothing(shape: Any) -> list[None] | None:
    return [None] * len(shape) if _is_list(shape) else None


def recv_forward(tensor_shape: Any, config: Any) -> Any:
    return _nothing(tensor_shape) if _is_first() else _exchange(config, tensor_shape, recv_prev=True)[0]


def recv_backward(tensor_shape: Any, config: Any) -> Any:
    return _nothing(tensor_shape) if _is_last() else _exchange(config, tensor_shape, recv_next=True)[1]


def send_forward(output_tensor: Any, config: Any) -> None:
    if not _is_last():
        _exchange(config, output=output_tensor)


def send_backward(input_tensor_grad: Any, config: Any) -> None:
    if not _is_first():
        _exchange(config, gradient=input_tensor_grad)


def send_forward_recv_backward(output_tensor: Any, tensor_shape: Any, config: Any) -> Any:
    if _is_last():
        return _nothing(tensor_shape)
    return _exchange(config, tensor_shape, output=output_tensor, recv_next=True)[1]


def send_backward_recv_forward(input_tensor_grad: Any, tensor_shape: Any, config: Any) -> Any:
    if _is_first():
        return _nothing(tensor_shape)
    return _exchange(config, tensor_shape, gradient=input_tensor_grad, recv_prev=True)[0]


def send_forward_recv_forward(
    output_tensor: Any, recv_prev: bool, tensor_shape: Any, config: Any, overlap_p2p_comm: bool = False
) -> Any:
    """With `overlap_p2p_comm`, also returns handles by name; the caller must wait for them."""
    handles: dict[str, Message] | None = {} if overlap_p2p_comm else None
    received, _ = _exchange(config, tensor_shape, output=output_tensor, recv_prev=recv_prev, handles=handles)
    return (received, handles) if overlap_p2p_comm else received


def send_backward_recv_backward(
    input_tensor_grad: Any, recv_next: bool, tensor_shape: Any, config: Any, overlap_p2p_comm: bool = False
) -> Any:
    handles: dict[str, Message] | None = {} if overlap_p2p_comm else None
    _, received = _exchange(config, tensor_shape, gradient=input_tensor_grad, recv_next=recv_next, handles=handles)
    return (received, handles) if overlap_p2p_comm else received


def send_forward_backward_recv_forward_backward(
    output_tensor: Any, input_tensor_grad: Any, recv_prev: bool, recv_next: bool, tensor_shape: Any, config: Any
) -> tuple[Any, Any]:
    return _exchange(config, tensor_shape, output_tensor, input_tensor_grad, recv_prev, recv_next)


def _batched_p2p_ops(
    *,
    tensor_send_prev: Tensor | None,
    tensor_recv_prev: Tensor | None,
    tensor_send_next: Tensor | None,
    tensor_recv_next: Tensor | None,
    group: dist.ProcessGroup,
    prev_pipeline_rank: int,
    next_pipeline_rank: int,
) -> list[dist.Work]:
    """Bare transfers in the caller's group, with no header."""
    # Forward traffic comes first on both sides, so that the order matches when both neighbours are one rank.
    wanted = [
        (dist.isend, tensor_send_next, next_pipeline_rank),
        (dist.irecv, tensor_recv_prev, prev_pipeline_rank),
        (dist.isend, tensor_send_prev, prev_pipeline_rank),
        (dist.irecv, tensor_recv_next, next_pipeline_rank),
    ]
    operations = [dist.P2POp(call, tensor, peer, group) for call, tensor, peer in wanted if tensor is not None]
    return dist.batch_isend_irecv(operations) if operations else []
