"""Megatron's building blocks for schedules that users write, over the code that the executor runs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_npu.core import parallel_state
from megatron_npu.core.compat import p2p_communication
from megatron_npu.core.pipeline_parallel import passes
from megatron_npu.core.pipeline_parallel.shapes import as_tensors, without_unsent
from megatron_npu.core.transformer.auxiliary_loss import MoEAuxLossAutoScaler, MTPLossAutoScaler


def forward_step(
    forward_step_func: Callable[..., Any],
    data_iterator: Any,
    model: Any,
    num_microbatches: int,
    input_tensor: Any,
    forward_data_store: list[Any],
    config: Any,
    collect_non_loss_data: bool = False,
    checkpoint_activations_microbatch: bool | None = None,
    is_first_microbatch: bool = False,
    current_microbatch: int | None = None,
    encoder_decoder_xattn: bool = False,
) -> tuple[Any, Tensor]:
    """The output, which on the last stage is the loss, and its tokens. A list in gives a list out."""
    inputs, tokens = as_tensors(input_tensor, "input_tensor"), torch.zeros((), dtype=torch.int64)
    output, loss_func = passes.run_step_function(
        forward_step_func, data_iterator, model, inputs, config, checkpoint_activations_microbatch
    )
    for scaler in (MoEAuxLossAutoScaler, MTPLossAutoScaler):
        scaler.set_loss_scale(passes.router_loss_scale(config, config.grad_scale_func, num_microbatches))
    if not parallel_state.is_pipeline_last_stage():
        if isinstance(output, list | tuple):
            return list(output), tokens
    elif collect_non_loss_data:
        forward_data_store.append(loss_func(output, non_loss_data=True))
    else:
        output, count, report = passes.loss_and_report(output, loss_func, config, num_microbatches)
        tokens = torch.as_tensor(count)
        forward_data_store.append(report)
    return [output] if isinstance(input_tensor, list | tuple) else output, tokens


def backward_step(input_tensor: Any, output_tensor: Any, output_tensor_grad: Any, model_type: Any, config: Any) -> Any:
    """The gradient of each input. Without `output_tensor_grad`, the last stage's output is the loss."""
    inputs, outputs = as_tensors(input_tensor, "input_tensor"), as_tensors(output_tensor, "output_tensor")
    gradients = as_tensors(output_tensor_grad, "output_tensor_grad")
    for tensor in inputs:
        if tensor is not None and tensor.requires_grad:
            tensor.retain_grad()
    if any(gradient is not None for gradient in gradients):
        passes.OutputGraph(outputs).backward(gradients)
    elif (loss := outputs[0]) is not None and (loss.requires_grad or parallel_state.is_pipeline_last_stage()):
        (config.grad_scale_func(loss) if config.grad_scale_func else loss).backward()
    found = passes.take_gradients(inputs)
    return found if isinstance(input_tensor, list | tuple) else found[0]


def get_tensor_shapes(
    *,
    seq_length: int,
    micro_batch_size: int,
    config: Any,
    rank: int | None = None,
    model_type: Any = None,
    decoder_seq_length: int | None = None,
    encoder_decoder_xattn: bool = False,
) -> list[Any]:
    """`pipeline_tensor_shapes` if there is such a list, or else the shape of this rank's hidden states."""
    if (declared := config.features.pipeline_tensor_shapes) is not None:
        return list(declared)
    shares = parallel_state.get_group("tp-cp" if config.sequence_parallel else "cp").size
    return [(seq_length // shares, micro_batch_size, config.hidden_size)]


def _to_send(value: Any, tensor_shapes: Sequence[Any]) -> list[Any]:
    return without_unsent(value if isinstance(value, list | tuple) else [value], tuple(tensor_shapes))


def recv_forward(tensor_shapes: Sequence[Any], config: Any) -> list[Tensor | None]:
    return p2p_communication.recv_forward(tensor_shapes, config)


def recv_backward(tensor_shapes: Sequence[Any], config: Any) -> list[Tensor | None]:
    return p2p_communication.recv_backward(tensor_shapes, config)


def send_forward(output_tensors: Any, tensor_shapes: Sequence[Any], config: Any) -> None:
    p2p_communication.send_forward(_to_send(output_tensors, tensor_shapes), config)


def send_backward(input_tensor_grads: Any, tensor_shapes: Sequence[Any], config: Any) -> None:
    p2p_communication.send_backward(_to_send(input_tensor_grads, tensor_shapes), config)


def send_forward_recv_backward(output_tensors: Any, tensor_shapes: Sequence[Any], config: Any) -> list[Tensor | None]:
    return p2p_communication.send_forward_recv_backward(_to_send(output_tensors, tensor_shapes), tensor_shapes, config)


def send_backward_recv_forward(
    input_tensor_grads: Any, tensor_shapes: Sequence[Any], config: Any
) -> list[Tensor | None]:
    gradients = _to_send(input_tensor_grads, tensor_shapes)
    return p2p_communication.send_backward_recv_forward(gradients, tensor_shapes, config)
