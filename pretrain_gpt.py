"""Pre-train a GPT or Mixture-of-Experts model. Copy this file to change the model, the loss or the data."""

if __name__ == "__main__":
    from megatron_npu.installation import exit_unless_torch_imports

    exit_unless_torch_imports()  # names the cause where torch_npu is installed and CANN is not

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from megatron_npu.core.enums import ModelType
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.training import gpt, pretrain


def model_provider(pre_process: bool = True, post_process: bool = True) -> GPTModel:
    """One pipeline stage of the model. Pass a `layer_spec` to swap in layers of your own."""
    return gpt.model_provider(pre_process, post_process, layer_spec=None)


def forward_step(data_iterator: Iterator[dict[str, Tensor]], model: GPTModel) -> tuple[Tensor, Callable[..., Any]]:
    """Run one micro-batch; return the model's output and the function that turns it into a loss."""
    return gpt.forward_step(data_iterator, model)


def train_valid_test_datasets_provider(sample_counts: list[int]) -> list[Any]:
    """Three map-style datasets of at least these lengths, or None for a split without data."""
    return gpt.datasets_provider(sample_counts)


if __name__ == "__main__":
    pretrain(
        train_valid_test_datasets_provider,
        model_provider,
        ModelType.encoder_or_decoder,
        forward_step,
        task_provider=gpt.task_provider,  # with --stage, it takes the place of the datasets and of forward_step
    )
