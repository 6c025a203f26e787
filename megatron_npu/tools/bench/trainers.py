"""Our side of `bench step`, and the samples and settings that it shares with the peers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from megatron_npu.core.models.architecture import flops_per_token
from megatron_npu.tools.bench.workloads import Workload
from megatron_npu.training import gpt
from megatron_npu.training.initialize import initialize_megatron
from megatron_npu.training.run import Run

LEARNING_RATE = 1e-7  # so low that no router learns to favour a few experts
WEIGHT_DECAY, CLIP = 0.01, 1.0


class RandomSamples:
    """Uniformly random tokens."""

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
