"""The launches and host syncs of one MoE layer's forward and backward pass, in whichever kernels the process has."""

from unittest import mock

import torch

from megatron_npu.core import device
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.ops.kernels import FLAGS
from megatron_npu.core.transformer.auxiliary_loss import auxiliary_losses_scaled_by
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from tests.models import MOE, OVERLAP, tiny_config, use_layout

FUSED_GRADS = {"gradient_accumulation_fusion": True, "gemm_gradient_accumulation_fusion": True}
_DROPPING = {"moe_expert_capacity_factor": 0.8}
_PADDED = {**_DROPPING, "moe_pad_expert_input_to_capacity": True}
_GATHER = {"moe_token_dispatcher_type": "allgather"}
# The ranks, the settings, and the host syncs of a pass.
SYNCS = {
    "EP=1": (1, {}, 0),
    "EP=1, allgather": (1, _GATHER, 0),
    "EP=1, gradients through autograd": (1, dict.fromkeys(FUSED_GRADS, False), 0),
    "EP=1, dropped tokens": (1, _DROPPING, 0),
    "EP=2, fixed capacity": (2, {"ep": 2, **_PADDED}, 0),
    "EP=2, fixed capacity, overlap": (2, {"ep": 2, **_PADDED, **OVERLAP}, 0),
    "EP=2, fixed capacity, allgather": (2, {"ep": 2, **_PADDED, **_GATHER}, 0),
    "EP=2": (2, {"ep": 2}, 1),
    "EP=2, overlap": (2, {"ep": 2, **OVERLAP}, 1),
    "EP=2, allgather": (2, {"ep": 2, **_GATHER}, 1),
}


def of_a_pass(dtype, settings, packing=None):
    """Of the second pass, with a balance loss that is scaled as a schedule scales it."""
    fast = {**MOE, **dict.fromkeys(FLAGS.values(), True), **FUSED_GRADS, "moe_z_loss_coeff": None}
    config, place = tiny_config(**{**fast, "params_dtype": dtype, **settings}), device.current_device()
    use_layout(config)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), MoELayer(config).to(place))
    x, grad = torch.randn(2, 3, 2, config.hidden_size).to(place, dtype)
    as_on_an_accelerator = mock.patch.object(device, "has_fast_matmul", return_value=True)  # a CPU may widen first
    costly_reads = mock.patch("megatron_npu.core.transformer.moe.counts.is_free_to_read", return_value=False)
    with auxiliary_losses_scaled_by(torch.full((), 0.25, device=place)), as_on_an_accelerator, costly_reads:
        for _ in range(2):
            with counted() as counts:
                model(x.detach().requires_grad_(), packing)[0].backward(grad)
    return counts
