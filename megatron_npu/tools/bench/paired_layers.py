"""One rank of `bench overlap --paired`: whole layers with narrow experts, run by the training schedule."""

import dataclasses
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_npu.core import FeatureConfig, device, parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.runtime.rng import model_parallel_cuda_manual_seed
from megatron_npu.core.transformer.transformer_block import TransformerBlock
from megatron_npu.tools.bench.experts import moe_config
from megatron_npu.tools.bench.workloads import Workload

Way = Literal["off", "overlap", "paired"]
WAYS: tuple[Way, ...] = ("off", "overlap", "paired")
CPU_LAYERS = Workload(layers=2, experts=8, expert_width=96, groups=8, length=256, micro_batch=1)
MICRO_BATCHES = 10  # the first forward pass and the last backward pass have no partner


class PairedLayers:
    """The layers for each setting in `WAYS`, all with the same weights and tokens."""

    def __init__(self, work: Workload, dtype: torch.dtype, ranks: int, groups: int | None) -> None:
        parallel_state.initialize_model_parallel(expert_model_parallel_size=ranks)
        device.keep_freed_memory()  # as training does
        torch.manual_seed(dist.get_rank())
        self.work, self.dtype, self.ranks, self.groups = work, dtype, ranks, groups
        shape = (work.length, work.micro_batch, work.hidden)
        self.tokens = torch.randn(shape, dtype=dtype, device=device.current_device())
        self.models: dict[Way, DistributedDataParallel] = {}

    def _build(self, way: Way) -> DistributedDataParallel:
        work, overlaps = self.work, way != "off"
        features = FeatureConfig(
            gemm_gradient_accumulation_fusion=True,
            moe_alltoall_overlap_comm=overlaps,
            moe_fb_overlap=way == "paired",
            moe_overlap_groups=self.groups if overlaps else None,
        )
        layout = {"expert_model_parallel_size": self.ranks, "moe_token_dispatcher_type": "alltoall"}
        attention = {"num_query_groups": work.groups, "kv_channels": work.head_width, "normalization": "RMSNorm"}
        no_dropout = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
        config = moe_config(work, self.dtype, features, moe_grouped_gemm=True, **layout, **attention, **no_dropout)
        config = dataclasses.replace(config, num_layers=work.layers)
        model_parallel_cuda_manual_seed(0)
        block = TransformerBlock(config, get_gpt_decoder_block_spec(config), post_layer_norm=False)
        return DistributedDataParallel(config, DistributedDataParallelConfig(), block)

    def _forward_step(self, _: Any, model: Any) -> tuple[Tensor, Any]:
        return model(self.tokens.detach().requires_grad_(), None), lambda output: (output.mean(), {})

    def step(self, way: Way) -> None:
        if way not in self.models:
            self.models[way] = self._build(way)
        get_forward_backward_func()(
            forward_step_func=self._forward_step,
            data_iterator=None,
            model=self.models[way],
            num_microbatches=MICRO_BATCHES,
        )

    def forget(self) -> None:
        self.models.clear()
