"""The two sides of `bench step`: the same model, batch, clipping and AdamW, here and in transformers."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.tools.bench.workloads import Workload
from megatron_npu.training import gpt
from megatron_npu.training.flops import flops_per_token
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.run import Run

LEARNING_RATE, WEIGHT_DECAY, CLIP = 1e-4, 0.01, 1.0


class RandomSamples:
    """Uniformly random tokens, so that neither side's router can learn to favour a few experts."""

    def __init__(self, work: Workload, count: int) -> None:
        self.work, self.count = work, count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        length = self.work.length
        ids = torch.randint(self.work.vocabulary, (length + 1,), generator=torch.Generator().manual_seed(index))
        return {
            "tokens": ids[:-1],
            "labels": ids[1:],
            "loss_mask": torch.ones(length),
            "position_ids": torch.arange(length),
        }


def pretrain_flags(work: Workload, dtype: torch.dtype, expert_ranks: int) -> list[str]:
    return f"""
        --num-layers {work.layers} --hidden-size {work.hidden} --num-attention-heads {work.heads}
        --group-query-attention --num-query-groups {work.groups} --kv-channels {work.head_width} --qk-layernorm
        --normalization RMSNorm --norm-epsilon 1e-6 --position-embedding-type rope --swiglu --disable-bias-linear
        --untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0
        --num-experts {work.experts} --moe-ffn-hidden-size {work.expert_width} --moe-router-topk {work.topk}
        --moe-grouped-gemm --gemm-gradient-accumulation-fusion --moe-token-dispatcher-type alltoall
        --use-flash-attn --use-fused-rmsnorm --use-fused-swiglu --use-fused-rotary-pos-emb --moe-permute-fusion
        --expert-model-parallel-size {expert_ranks} {"--moe-alltoall-overlap-comm" if expert_ranks > 1 else ""}
        --seq-length {work.length} --micro-batch-size {work.micro_batch}
        --global-batch-size {work.micro_batch * work.micro_batches} --train-iters 100000 --eval-iters 0
        --lr {LEARNING_RATE} --lr-decay-style constant --weight-decay {WEIGHT_DECAY} --clip-grad {CLIP}
        --mock-data --tokenizer-type NullTokenizer --vocab-size {work.vocabulary - 1}
        --padded-vocab-size {work.vocabulary} {"--bf16" if dtype == torch.bfloat16 else ""}
    """.split()


class OurTrainer:
    """The step of `pretrain`, with the experts spread over all ranks."""

    def __init__(self, work: Workload, dtype: torch.dtype) -> None:
        def datasets(counts: Sequence[int]) -> list[Any]:
            return [RandomSamples(work, counts[0]), None, None]

        args = initialize_megatron(argv=pretrain_flags(work, dtype, dist.get_world_size()))
        self.run = Run(args, datasets, gpt.model_provider, gpt.forward_step)
        self.flops = work.tokens_per_step * flops_per_token(self.run.config, work.vocabulary, work.length)

    def step(self) -> float:
        """Returns the FLOPs of all ranks."""
        self.run.train_step()
        return self.flops


def transformers_model(work: Workload, experts_implementation: str) -> Any:
    from transformers import AutoModelForCausalLM, Qwen3MoeConfig

    config = Qwen3MoeConfig(
        vocab_size=work.vocabulary,
        hidden_size=work.hidden,
        num_hidden_layers=work.layers,
        num_attention_heads=work.heads,
        num_key_value_heads=work.groups,
        head_dim=work.head_width,
        num_experts=work.experts,
        num_experts_per_tok=work.topk,
        moe_intermediate_size=work.expert_width,
        norm_topk_prob=True,
        tie_word_embeddings=False,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="sdpa", experts_implementation=experts_implementation
    )


class PeerTrainer:
    """Qwen3MoeForCausalLM with SDPA and fused AdamW; under DDP on several ranks. In bf16 it has no master weights."""

    def __init__(self, work: Workload, dtype: torch.dtype, experts_implementation: str, compiled: bool) -> None:
        self.work, self.samples, self.consumed = work, RandomSamples(work, 2**31), 0
        self.model = transformers_model(work, experts_implementation).to(device.current_device(), dtype).train()
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )
        if compiled:
            self.model.compile()
        if dist.get_world_size() > 1:
            self.model = torch.nn.parallel.DistributedDataParallel(self.model, gradient_as_bucket_view=True)

    def step(self) -> None:
        work, ranks = self.work, dist.get_world_size()
        own = range(dist.get_rank(), work.micro_batches, ranks)
        for index in own:
            first = self.consumed + index * work.micro_batch
            ids = device.to_device(torch.stack([self.samples[first + i]["tokens"] for i in range(work.micro_batch)]))
            with self.model.no_sync() if ranks > 1 and index != own[-1] else contextlib.nullcontext():
                (self.model(input_ids=ids, labels=ids).loss / len(own)).backward()
        self.consumed += work.micro_batches * work.micro_batch
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()
