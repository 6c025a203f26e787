"""A four-stage model whose boundaries carry awkward lists, and a serial run of it."""

import torch
from torch import nn

from megatron_npu.core import parallel_state
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from tests.models import assert_close, tiny_config, use_layout

STAGES = 4


def stage_function(stage, weight, inputs, batch):
    if stage == 0:
        hidden = (batch @ weight).tanh()  # autograd saves this very output
        sometimes = hidden.exp() if batch[0, 0] > 0 else torch.zeros_like(hidden)
        unused, empty = hidden * 2, hidden[:0]
        return hidden, sometimes, batch > 0, batch.argmax(1), None, unused, batch.double().t(), hidden.sum(), empty
    if stage == 1:
        hidden, sometimes, mask, index, nothing, _, constant, scalar, empty = inputs
        assert nothing is None and empty.shape == (0, 3)
        mixed = (hidden * mask + sometimes) @ weight + constant.t().float() * scalar
        return [mixed, hidden, mixed, index, *mixed.repeat(10, 1)[:20, None]]  # more than one header's worth
    if stage == 2:
        mixed, hidden, again, index, *rows = inputs
        return (mixed @ weight + again.sin() + sum(rows) / 20).gather(1, index[:, None]) * hidden
    return (inputs[0] @ weight).square().mean()


class Stages(nn.Module):
    def __init__(self, config, stages):
        super().__init__()
        self.config, self.stages = config, stages
        draws = (torch.randn(3, 3, generator=torch.Generator().manual_seed(stage)) / 3 for stage in stages)
        self.weights = nn.ParameterList(draws)

    def set_input_tensor(self, tensors):
        self.inputs = tensors

    def forward(self, batch):
        inputs = self.inputs
        for stage, weight in zip(self.stages, self.weights, strict=True):
            output = stage_function(stage, weight, inputs, batch)
            inputs = [output] if isinstance(output, torch.Tensor) else output
        return output


def batches_of(lengths):
    generator = torch.Generator().manual_seed(1)
    batches = [torch.randn(length, 3, generator=generator) for length in lengths]
    for index, batch in enumerate(batches):
        batch[0, 0] = 1 if index % 2 else -1
    return batches


def step(data_iterator, model):
    return model(next(data_iterator)), lambda loss: (loss, loss.item())


def toy_chunks(**settings):
    config = tiny_config(**{"num_layers": STAGES, "use_multiparameter_pipeline_model_parallel": True, **settings})
    use_layout(config)
    ranks, count = config.pipeline_model_parallel_size, config.virtual_pipeline_model_parallel_size or 1
    size = STAGES // (ranks * count)
    firsts = range(parallel_state.get_pipeline_model_parallel_rank() * size, STAGES, ranks * size)
    return [Stages(config, range(first, first + size)) for first in firsts]


def run(chunks, lengths, step_function=step, **options):
    for chunk in chunks:
        chunk.zero_grad()
    data = [iter(batches_of(lengths)) for _ in chunks]
    return get_forward_backward_func()(
        forward_step_func=step_function, data_iterator=data, model=chunks, num_microbatches=len(lengths), **options
    )


def assert_equals_serial(chunks, lengths, reports):
    serial = Stages(None, range(STAGES))
    serial.set_input_tensor([None])
    losses = torch.stack([serial(batch) for batch in batches_of(lengths)])
    losses.mean().backward()
    is_last = parallel_state.is_pipeline_last_stage(ignore_virtual=True)
    assert_close(torch.tensor(reports), losses if is_last else losses[:0], "the losses")
    for chunk in chunks:
        for stage, weight in zip(chunk.stages, chunk.weights, strict=True):
            assert_close(weight.grad, serial.weights[stage].grad, f"the gradient of stage {stage}")
