"""Our side of `bench step`, and the samples and settings that it shares with the peers."""

import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist

from megatron_npu.core import device
from megatron_npu.core.models.architecture import flops_per_token
from megatron_npu.tools.bench.workloads import Workload
from megatron_npu.training import gpt
from megatron_npu.training.engines.megatron.engine import MegatronEngine
from megatron_npu.training.initialize import initialize_megatron

LEARNING_RATE = 1e-7  # so low that no router learns to favour a few experts
WEIGHT_DECAY, CLIP = 0.01, 1.0


class RandomSamples:
    """Uniformly random tokens, in more samples than any benchmark reads."""

    def __init__(self, work: Workload) -> None:
        self.work = work

    def __len__(self) -> int:
        return 2**31

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        length = self.work.length
        ids = torch.randint(self.work.vocabulary, (length + 1,), generator=torch.Generator().manual_seed(index))
        return {
            "tokens": ids[:-1],
            "labels": ids[1:],
            "loss_mask": torch.ones(length),
            "position_ids": torch.arange(length),
        }


def peer_batches(work: Workload) -> Iterator[list[torch.Tensor]]:
    """For each step, the ids of this rank's micro-batches. They are those that our side reads."""
    samples, size = RandomSamples(work), work.micro_batch
    for first in itertools.count(0, work.micro_batches * size):
        starts = range(first + dist.get_rank() * size, first + work.micro_batches * size, dist.get_world_size() * size)
        yield [device.to_device(torch.stack([samples[start + i]["tokens"] for i in range(size)])) for start in starts]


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
        args = initialize_megatron(argv=pretrain_flags(work, dtype, dist.get_world_size()))
        datasets = [RandomSamples(work), None, None]
        self.engine = MegatronEngine(args, lambda counts: datasets, gpt.model_provider, gpt.forward_step)
        self.flops = work.tokens_per_step * flops_per_token(self.engine.config, work.vocabulary, work.length)

    def step(self) -> float:
        """Returns the FLOPs of all ranks."""
        self.engine.train_step()
        return self.flops
