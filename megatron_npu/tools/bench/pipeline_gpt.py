"""A rank of `bench pipeline` that holds its share of the workload's GPT, on one placement of the stages."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron_npu.core import FeatureConfig, device, parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron_npu.core.ops.weight_gradients import WeightGradientQueue
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.pipeline_parallel.orders import Durations
from megatron_npu.core.transformer import TransformerConfig
from megatron_npu.tools.bench.workloads import Workload

_PASSES_ALONE = 3


def _config(work: Workload, dtype: torch.dtype, ranks: int, is_v_shaped: bool) -> TransformerConfig:
    features = FeatureConfig(gemm_gradient_accumulation_fusion=True, norm_topk_prob=True)
    if is_v_shaped:
        features = dataclasses.replace(features, schedules_method="dualpipev", dualpipev_dw_detach=True)
    return TransformerConfig(
        num_layers=max(work.layers // (2 * ranks), 1) * 2 * ranks,
        hidden_size=work.hidden,
        num_attention_heads=work.heads,
        num_query_groups=work.groups,
        kv_channels=work.head_width,
        num_moe_experts=work.experts,
        moe_ffn_hidden_size=work.expert_width,
        moe_router_topk=work.topk,
        moe_grouped_gemm=True,
        moe_token_dispatcher_type="alltoall",
        normalization="RMSNorm",
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        gradient_accumulation_fusion=True,
        pipeline_model_parallel_size=ranks,
        virtual_pipeline_model_parallel_size=2 if is_v_shaped else None,
        features=features,
    )


def _seconds(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    device.synchronize()
    return time.perf_counter() - start, result


class GptRank:
    def __init__(self, work: Workload, dtype: torch.dtype, micro_batches: int, is_v_shaped: bool) -> None:
        ranks, place = dist.get_world_size(), device.current_device()
        config, self.micro_batches = _config(work, dtype, ranks, is_v_shaped), micro_batches
        count = config.virtual_pipeline_model_parallel_size
        parallel_state.initialize_model_parallel(1, ranks, count, v_shaped_pipeline=is_v_shaped)
        self.stages = parallel_state.get_stage_placement().stages_of(dist.get_rank())
        self.chunks = [self._chunk(config, work, index) for index in range(len(self.stages))]
        self.tokens = torch.randint(work.vocabulary, (work.micro_batch, work.length)).to(place)
        self.hidden = torch.randn(work.length, work.micro_batch, work.hidden).to(place, dtype)
        device.keep_freed_memory()

    def _chunk(self, config: TransformerConfig, work: Workload, index: int) -> DistributedDataParallel:
        parallel_state.set_virtual_pipeline_model_parallel_rank(index)
        ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
        spec = get_gpt_decoder_block_spec(config)
        model = GPTModel(config, spec, work.vocabulary, work.length, *ends, position_embedding_type="rope")
        return DistributedDataParallel(config, DistributedDataParallelConfig(), model.to(device.current_device()))

    def _forward(self, _: None, chunk: DistributedDataParallel) -> tuple[Any, Callable[..., Any]]:
        return chunk(self.tokens, None, None, labels=self.tokens), lambda losses: (losses.mean(), {})

    def _pass_alone(self, chunk: Any) -> Durations:
        """Under 1F1B the backward pass stays whole, as it does in that schedule."""
        chunk.module.set_input_tensor(self.hidden.detach().requires_grad_())
        forward, (output, _) = _seconds(lambda: self._forward(None, chunk))
        grad, queue = torch.full_like(output, 1 / output.numel()), WeightGradientQueue()
        if len(self.chunks) == 1:
            return Durations(forward, _seconds(lambda: output.backward(grad))[0], 0)
        with queue.collecting():
            inputs, _ = _seconds(lambda: output.backward(grad))
        return Durations(forward, inputs, _seconds(queue.run_all)[0])

    def alone(self) -> dict[int, Durations]:
        """The mean durations of each stage's passes, with no schedule and nothing sent."""
        rounds = [[self._pass_alone(chunk) for chunk in self.chunks] for _ in range(_PASSES_ALONE)]
        means = torch.tensor(rounds, dtype=torch.float64).mean(0).tolist()
        return {stage: Durations(*own) for stage, own in zip(self.stages, means, strict=True)}

    def step(self) -> None:
        get_forward_backward_func()(
            forward_step_func=self._forward, data_iterator=None, model=self.chunks, num_microbatches=self.micro_batches
        )
