"""DeltaNet in a model: documents, masks, the cache, and what it keeps."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_npu.core import InferenceParams, parallel_state
from megatron_npu.core.context_parallel.ulysses import own_positions
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.parameters.matrices import matrix_weights
from megatron_npu.core.runtime import collectives
from megatron_npu.core.transformer import TransformerConfig
from megatron_npu.errors import ConfigError
from tests.counting import kept_for_backward
from tests.launcher import run_on_ranks
from tests.models import assert_close, named_shards, randomize, use_layout
from tests.tools.plan.measuring import Meter

SIZES = {"num_layers": 2, "hidden_size": 16, "num_attention_heads": 2, "hidden_dropout": 0, "attention_dropout": 0}
SIZES |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
SIZES |= {"full_attention_interval": 2, "init_method_std": 0.3, "mamba_chunk_size": 4}
TOKENS = torch.randint(30, (2, 14), generator=torch.Generator().manual_seed(0))


def build(spec=None, **changes):
    config = TransformerConfig(**SIZES | changes)
    model = GPTModel(config, spec or get_gpt_decoder_block_spec(config), 30, 64, position_embedding_type="rope")
    model.decoder.layers[0].self_attention.A_log.data -= 5  # so that what should be forgotten would show
    return model.eval()


def logits(model, tokens, mask=None, **inputs):
    return model(tokens, None, mask, **inputs)


def test_documents_are_kept_apart_by_their_lengths_and_by_a_square_mask():
    model, segments = build(), torch.tensor([[1] * 5 + [2] + [3] * 8, [1] * 12 + [2] * 2])
    documents = TOKENS.flatten().split([5, 1, 8, 12, 2])
    alone = torch.cat([logits(model, document[None])[0] for document in documents]).unflatten(0, (2, -1))
    assert_close(logits(model, TOKENS, packed_seq_params=PackedSeqParams.from_segments(segments)), alone, "packed")
    mask = (segments[:, None, :, None] != segments[:, None, None]) | torch.ones(14, 14, dtype=torch.bool).triu(1)
    assert_close(logits(model, TOKENS, mask), alone, "masked")
    assert (logits(model, TOKENS) - alone).abs().max() > 0.01

    mask[0, 0, 9, 7] = True
    with pytest.raises(ConfigError, match="hide only other documents and padding"):
        logits(model, TOKENS, mask)


def test_a_packing_that_inference_has_used_can_be_trained_on():
    model, packing = build(), PackedSeqParams.from_segments(torch.tensor([[1] * 5 + [2] * 9] * 2))
    with torch.inference_mode():
        expected = logits(model, TOKENS, packed_seq_params=packing)
    (actual := logits(model, TOKENS, packed_seq_params=packing)).sum().backward()
    assert_close(actual, expected, "logits")


def in_float64(**layout):
    """A layer and its output on this rank's positions, after backward."""
    layout |= {"num_attention_heads": 4}  # one for each rank
    use_layout(TransformerConfig(**SIZES | layout))
    layer = build(**layout, layernorm_epsilon=1e-6, add_bias_linear=False, params_dtype=torch.float64)
    randomize([layer := layer.decoder.layers[0].self_attention])
    wholes = torch.randn(2, 16, 2, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x, grad = (own_positions(whole, 0, parallel_state.get_group("cp")) for whole in wholes)
    packing = PackedSeqParams.from_segments(torch.tensor([[1] * 5 + [2] + [3] * 10, [1] * 14 + [0] * 2]))
    (output := layer(x, None, packed_seq_params=packing)[0]).backward(grad)
    return layer, output


def check_layout_in_float64():
    whole, expected = in_float64()
    layer, output = in_float64(tensor_model_parallel_size=2, context_parallel_size=2)
    tensor, context = map(parallel_state.get_group, ("tp", "cp"))
    assert_close(output, own_positions(expected, 0, context), "the output", 1e-11)
    for name, param, sharding in named_shards(layer):
        grad = collectives.all_reduce(param.grad, context, any_dtype=True).wait()
        grad = collectives.all_reduce(grad, tensor, any_dtype=True).wait() if sharding.has_partial_grad else grad
        for box in sharding.boxes:
            assert_close(box.view(grad), whole.get_parameter(name).grad[box.region], name, 1e-11)


@pytest.mark.slow
def test_at_a_real_epsilon_layouts_differ_only_by_rounding():
    """`verify` raises the norm's epsilon, so this shows that no fault hides behind that."""
    run_on_ranks(4, check_layout_in_float64)


@pytest.mark.parametrize("steps", [[6, 1, 1, 5, 1], [1] * 14])
@pytest.mark.parametrize("padding", [0, 5])
def test_a_cache_gives_the_logits_of_each_prompt_alone(steps, padding):
    model, cache = build(), InferenceParams(2, 14)
    is_padding = (torch.arange(14) < torch.tensor([[0], [padding]]))[:, None, None]
    for _ in range(2):
        cache.reset()
        parts = []
        for tokens in TOKENS.split(steps, 1):
            end = cache.sequence_len_offset + tokens.shape[1]
            parts.append(logits(model, tokens, is_padding[..., :end] if padding else None, inference_context=cache))
            cache.sequence_len_offset = end
        for row, first in enumerate((0, padding)):
            assert_close(torch.cat(parts, 1)[row, first:], logits(model, TOKENS[row : row + 1, first:])[0], "logits")


def test_what_a_state_cannot_do_is_refused():
    model, cache = build(), InferenceParams(2, 14)
    logits(model, TOKENS[:, :6], inference_context=cache)
    cache.sequence_len_offset = 4
    with pytest.raises(ConfigError, match="holds 6 tokens"):
        logits(model, TOKENS[:, 4:5], inference_context=cache)
    with pytest.raises(ConfigError, match="pad prompts on the left"):
        logits(model, TOKENS, (torch.arange(14) == 6).expand(2, 1, 1, 14))
    with pytest.raises(ConfigError, match="get_gpt_decoder_block_spec"):
        build(get_gpt_layer_local_spec())


def test_muon_gets_each_projection_as_a_matrix_and_not_the_convolution():
    layer = build().decoder.layers[0].self_attention
    for param in layer.parameters():
        param.main_grad = torch.zeros_like(param)
    shapes = {each.name: [shards.shape[0] for shards in each.gradient_shards(True)] for each in matrix_weights(layer)}
    assert shapes == {"in_proj.weight": [16, 16, 24, 24, 4, 4], "out_proj.weight": [16]}


def test_ten_times_the_length_takes_ten_times_the_memory_and_the_flops_at_most():
    layer = build(mamba_chunk_size=16).decoder.layers[0].self_attention

    def kept_and_peak(length):
        x = torch.randn(length, 1, 16, requires_grad=True)
        with FlopCounterMode(display=False) as flops, Meter() as meter:
            with kept_for_backward(layer) as kept:
                output, _ = layer(x, None)
            output.sum().backward()
        return sum(kept.values()), meter.peak, flops.get_total_flops()

    short, long = kept_and_peak(64), kept_and_peak(640)
    assert all(0 < more <= 10 * less for less, more in zip(short, long, strict=True))
    # The input, the projection, the convolution's output, two outputs, and a few numbers for each head.
    assert long[0] <= 640 * 4 * (16 + 88 + 56 + 2 * 24 + 5 * 4)
