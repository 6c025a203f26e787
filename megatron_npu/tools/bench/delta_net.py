"""The forward and backward pass of one DeltaNet block alone, for `bench scaling`."""

import torch

from megatron_npu.core import device
from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.transformer.spec_utils import build_module
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.tools.bench.workloads import Workload


class DeltaNetPass:
    """It has a value head for each of the workload's heads, and two of those share a key head, as in Qwen3-Next."""

    def __init__(self, work: Workload, dtype: torch.dtype) -> None:
        self.memory_before = device.peak_memory_bytes()
        config = TransformerConfig(
            num_layers=1,
            hidden_size=work.hidden,
            num_attention_heads=work.heads,
            params_dtype=dtype,
            linear_attention_freq=[1],
            linear_num_key_heads=work.heads // 2,
            linear_num_value_heads=work.heads,
            linear_key_head_dim=work.head_width,
            linear_value_head_dim=work.head_width,
        )
        kind = Architecture.of(config).layers[0].mixer
        self.block = build_module(kind.spec(config), config=config, layer_number=1)
        self.flops = 6 * work.length * work.micro_batch * kind.products(work.length)
        shape = work.length, work.micro_batch, work.hidden
        self.inputs = torch.randn(shape, dtype=dtype, device=device.current_device(), requires_grad=True)

    def step(self) -> tuple[float, int, int]:
        """Returns its FLOPs, the parameters, and the most memory that the run has added."""
        self.block(self.inputs, None)[0].backward(self.inputs.detach())
        parameters = sum(param.numel() for param in self.block.parameters())
        return self.flops, parameters, device.peak_memory_bytes() - self.memory_before
