"""Forward and backward passes of the blocks whose work is linear in the length, for `bench scaling`."""

from typing import Any

import torch
import torch.nn.functional as F

from megatron_npu.core import device, parallel_state
from megatron_npu.core.models.architecture import Architecture
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron_npu.core.transformer.rotary_embedding import RotaryEmbedding, with_tables
from megatron_npu.core.transformer.spec_utils import ModuleSpec, build_module
from megatron_npu.core.transformer.transformer_config import TransformerConfig
from megatron_npu.tools.bench.workloads import Workload

WINDOW = 128  # GPT-OSS's


class _Pass:
    def __init__(self, work: Workload, dtype: torch.dtype, **options: Any) -> None:
        self.memory_before, self.work = device.peak_memory_bytes(), work
        parallel_state.initialize_model_parallel()
        self.config = TransformerConfig(
            num_layers=1, hidden_size=work.hidden, num_attention_heads=work.heads, params_dtype=dtype, **options
        )
        self.kind = Architecture.of(self.config).layers[0]
        shape = work.length, work.micro_batch, work.hidden
        self.hidden = torch.randn(shape, dtype=dtype, device=device.current_device(), requires_grad=True)

    def _build(self, spec: ModuleSpec, products: float, **inputs: Any) -> None:
        self.block, self.inputs = build_module(spec, config=self.config, layer_number=1), inputs
        self.flops = 6 * self.work.length * self.work.micro_batch * products

    def step(self) -> tuple[float, int, int]:
        """Returns its FLOPs, the parameters, and the most memory that the run has added."""
        self.block(self.hidden, None, **self.inputs)[0].backward(self.hidden.detach())
        parameters = sum(param.numel() for param in self.block.parameters())
        return self.flops, parameters, device.peak_memory_bytes() - self.memory_before


class DeltaNetPass(_Pass):
    """DeltaNet with a value head for each of the workload's heads, and two for each key head as in Qwen3-Next."""

    def __init__(self, work: Workload, dtype: torch.dtype) -> None:
        super().__init__(
            work,
            dtype,
            linear_attention_freq=[1],
            linear_num_key_heads=work.heads // 2,
            linear_num_value_heads=work.heads,
            linear_key_head_dim=work.head_width,
            linear_value_head_dim=work.head_width,
        )
        self._build(self.kind.mixer.spec(self.config), self.kind.mixer.products(work.length))


class WindowedLayerPass(_Pass):
    """A whole layer with RoPE, a window and sinks. Its MLP is dense, and as wide as a token's experts together."""

    def __init__(self, work: Workload, dtype: torch.dtype) -> None:
        super().__init__(
            work,
            dtype,
            num_query_groups=work.groups,
            kv_channels=work.head_width,
            sliding_window=WINDOW,
            softmax_type="learnable",
            ffn_hidden_size=work.topk * work.expert_width,
            gated_linear_unit=True,
            activation_func=F.silu,
            normalization="RMSNorm",
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
        )
        angles = with_tables(RotaryEmbedding(work.head_width, 1.0)(work.length, 0, self.hidden.device))
        self._build(get_gpt_layer_local_spec(), self.kind.products(work.length), rotary_pos_emb=angles)
