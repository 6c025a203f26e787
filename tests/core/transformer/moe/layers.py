"""One MoE layer on some layout, against the plain reference, in outputs and all gradients."""

import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from tests import reference
from tests.models import (
    MOE,
    assert_close,
    assert_shards_equal,
    fill,
    grads_of,
    main_grad,
    randomize,
    tiny_config,
    use_layout,
)

BATCH = 2


def build_layer(settings, seed=0):
    config = tiny_config(**{**MOE, **settings})
    use_layout(config)
    layer = MoELayer(config)
    return config, layer, randomize([layer], seed)


def check_layer(settings, lengths=(4,), starved=(), frozen=(), seed=0, in_flight=1, input_grad=True, prepare=None):
    """Run on every rank. Data-parallel rank r has lengths[r % len(lengths)] positions on each of its TP ranks.

    `prepare` is first called with the layer.
    """
    config, layer, weights = build_layer(settings, seed)
    if prepare:
        prepare(layer)
    with torch.no_grad():  # the first channel of every token is 1
        weights["router.weight"][list(starved), 0] = -12
    fill(layer, weights)
    for name, param in layer.named_parameters():
        param.requires_grad_(not name.startswith(tuple(frozen)))
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
    data, tensor = parallel_state.get_group("dp"), parallel_state.get_group("tp")
    generator, passes = torch.Generator().manual_seed(seed), []

    for _ in range(in_flight):
        for rank in range(data.size):
            length = lengths[rank % len(lengths)]
            x, grad = torch.randn(2, length * tensor.size, BATCH, config.hidden_size, generator=generator)
            x[..., 0] = 1
            expected, losses, counts = reference.moe(x.requires_grad_(), weights, config)
            assert not counts[list(starved)].any()
            ((expected * grad).sum() + reference.weighted_router_loss(losses, config)).backward()
            if rank == data.rank:
                own = slice(tensor.rank * length, (tensor.rank + 1) * length)
                inputs = x.detach()[own].requires_grad_(input_grad)
                passes.append((inputs, model(inputs)[0], expected[own], grad[own], x.grad[own]))

    for inputs, output, expected, grad, expected_grad in passes:  # oldest first, as in a pipeline
        assert_close(output, expected, "the output")
        output.backward(grad)
        if input_grad:
            assert_close(inputs.grad, expected_grad, "the input's gradient")
    finalize_model_grads([model])
    assert assert_shards_equal(layer, {name: grad / data.size for name, grad in grads_of(weights).items()}, main_grad)

    if not config.moe_router_enable_expert_bias:  # which has just moved
        with torch.no_grad():
            assert_close(layer.eval()(passes[0][0])[0], passes[0][2], "the output in evaluation")
