"""A model whose pipeline stages pass four tensors: two streams, a skip connection and an integer mask.

    torchrun --nproc-per-node 2 examples/multi_parameter_pipeline.py [--virtual-stages 2] [--declare-shapes]

Each rank is one pipeline rank. Any number of stages that divides the 8 blocks prints the same losses.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatron_npu.core import FeatureConfig, device, parallel_state
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.transformer import TransformerConfig

BLOCKS, MICRO_BATCH, WORDS, PATCHES, WIDTH, IMAGE_WIDTH = 8, 2, 12, 5, 16, 8
SHAPES = [
    {"shape": (WORDS, MICRO_BATCH, WIDTH), "dtype": torch.float32},  # the text stream
    {"shape": (PATCHES, MICRO_BATCH, IMAGE_WIDTH), "dtype": torch.float32},  # the image stream
    {"shape": (WORDS, MICRO_BATCH, WIDTH), "dtype": torch.float32},  # the skip connection, from first stage to last
    {"shape": (WORDS, MICRO_BATCH), "dtype": torch.int64},  # the mask: 1 for a word, 0 for padding
]


class Block(nn.Module):
    """Each stream reads a summary of the other."""

    def __init__(self) -> None:
        super().__init__()
        self.text, self.image = nn.Linear(WIDTH, WIDTH), nn.Linear(IMAGE_WIDTH, IMAGE_WIDTH)
        self.to_text, self.to_image = nn.Linear(IMAGE_WIDTH, WIDTH), nn.Linear(WIDTH, IMAGE_WIDTH)

    def forward(self, text: Tensor, image: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        image = image + torch.tanh(self.image(image) + self.to_image((text * mask[..., None]).mean(0)))
        return text + torch.tanh(self.text(text) + self.to_text(image.mean(0))), image


class TwoStreamStage(nn.Module):
    def __init__(self, config: TransformerConfig, stage: int, stages: int) -> None:
        super().__init__()
        self.config = config  # the schedule reads its settings here
        self.is_first, self.is_last = stage == 0, stage == stages - 1
        self.parts = nn.ModuleDict()
        blocks = range(stage * BLOCKS // stages, (stage + 1) * BLOCKS // stages)
        if self.is_first:
            self._add("stem", BLOCKS, lambda: nn.Linear(WIDTH, WIDTH))
        self.blocks = [self._add(f"block{index}", index, Block) for index in blocks]
        if self.is_last:
            self._add("head", BLOCKS + 1, lambda: nn.Linear(2 * WIDTH, 1))

    def _add(self, name: str, seed: int, build: Callable[[], nn.Module]) -> nn.Module:
        torch.manual_seed(seed)  # the same weights however the model is cut
        self.parts[name] = build()
        return self.parts[name]

    def set_input_tensor(self, tensors: list[Tensor]) -> None:
        """Called before each forward pass, with the list that the previous stage returned."""
        self.received = tensors

    def forward(self, batch: dict[str, Tensor]) -> list[Tensor] | Tensor:
        if self.is_first:
            text = skip = self.parts["stem"](batch["text"])
            image, mask = batch["image"], batch["mask"]
        else:
            text, image, skip, mask = self.received
        for block in self.blocks:
            text, image = block(text, image, mask)
        if not self.is_last:
            return [text, image, skip, mask]  # a stage returns again what later stages need
        errors = (self.parts["head"](torch.cat([text, skip], -1))[..., 0] - batch["target"]).square()
        return (errors * mask).sum() / mask.sum()


def micro_batches(count: int) -> Iterator[dict[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)
    for _ in range(count):
        text = torch.randn(WORDS, MICRO_BATCH, WIDTH, generator=generator)
        image = torch.randn(PATCHES, MICRO_BATCH, IMAGE_WIDTH, generator=generator)
        mask = (torch.arange(WORDS)[:, None] < torch.randint(1, WORDS, [MICRO_BATCH], generator=generator)).long()
        batch = {"text": text, "image": image, "mask": mask, "target": text[..., 0] + image[0, :, 0]}
        yield {name: device.to_device(tensor) for name, tensor in batch.items()}


def forward_step(data_iterator: Iterator[dict[str, Tensor]], model: nn.Module) -> tuple[Any, Callable[..., Any]]:
    return model(next(data_iterator)), lambda loss: (loss, {"loss": loss.detach()})


def build_chunks(declare_shapes: bool = False) -> list[TwoStreamStage]:
    features = FeatureConfig(
        use_multiparameter_pipeline_model_parallel=True, pipeline_tensor_shapes=SHAPES if declare_shapes else None
    )
    config = TransformerConfig(num_layers=BLOCKS, hidden_size=WIDTH, num_attention_heads=1, features=features)
    rank, ranks = (
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_pipeline_model_parallel_world_size(),
    )
    stages = ranks * (parallel_state.get_virtual_pipeline_model_parallel_world_size() or 1)
    return [TwoStreamStage(config, stage, stages).to(device.current_device()) for stage in range(rank, stages, ranks)]


def run_step(chunks: list[TwoStreamStage], count: int, forward_only: bool = False) -> list[dict[str, Tensor]]:
    run = functools.partial(get_forward_backward_func(), seq_length=WORDS, micro_batch_size=MICRO_BATCH)
    data = [micro_batches(count) for _ in chunks]
    return run(
        forward_step_func=forward_step,
        data_iterator=data,
        model=chunks,
        num_microbatches=count,
        forward_only=forward_only,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--virtual-stages", type=int, help="Chunks on each rank, for the interleaved schedule.")
    parser.add_argument("--declare-shapes", action="store_true", help="Check the tensors against SHAPES.")
    args = parser.parse_args()
    device.set_device(dist.get_node_local_rank(0))
    dist.init_process_group(device.distributed_backend())
    parallel_state.initialize_model_parallel(1, dist.get_world_size(), args.virtual_stages)
    chunks = build_chunks(args.declare_shapes)
    optimizer = torch.optim.SGD([param for chunk in chunks for param in chunk.parameters()], lr=0.01)
    for step in range(1, 6):
        optimizer.zero_grad()
        reports = run_step(chunks, 8)
        optimizer.step()
        if reports:  # on the last stage
            print(f"step {step}: loss {sum(report['loss'] for report in reports) / len(reports):.6f}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
