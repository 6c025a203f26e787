"""The cache, masks, memory and refusals of sparse attention, and Ascend's kernels under it."""

import inspect
import warnings

import pytest
import torch

from megatron_npu.core.inference_params import InferenceParams
from megatron_npu.core.lora import LoraConfig, apply_lora
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron_npu.core.ops.cases import TOLERANCES
from megatron_npu.core.ops.fallback import FallbackWarning
from megatron_npu.core.ops.sparse_cases import SPARSE_CASES
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.transformer.indexer import LOSS, collect_indexer_loss
from megatron_npu.errors import ConfigError
from tests.core.ops.npu.harness import each_wheel, stand_in_npu
from tests.core.ops.npu.sparse_kernels import KERNELS
from tests.core.transformer.sparse.test_layouts import SEGMENTS, SHARED, SPARSE
from tests.counting import kept_for_backward, watching
from tests.device.vector_cores import VectorCoresOnly
from tests.models import VOCABULARY, assert_close, randomize, tiny_config, tiny_gpt

FUSED = dict.fromkeys(
    ("use_fused_lightning_indexer", "use_fused_lightning_indexer_loss", "use_sparse_flash_attn"), True
)
ASCEND_SIZES = {"kv_lora_rank": 512, "qk_pos_emb_head_dim": 64, "num_attention_heads": 32, "num_layers": 1}
ASCEND_SIZES |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 1024}


def model_of(**settings):
    randomize([model := tiny_gpt(tiny_config(**SPARSE | settings))])
    return model


def tokens_of(*shape):
    return torch.randint(VOCABULARY, shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def test_a_cache_and_masks_give_the_logits_of_whole_sequences():
    model, tokens, cache = model_of(**SHARED).eval(), tokens_of(2, 80), InferenceParams(2, 80)
    whole, parts = model(tokens, None, None), []
    for part in tokens.split([70, 1, 4, 1, 4], 1):
        parts.append(model(part, None, None, inference_context=cache))
        cache.sequence_len_offset += part.shape[1]
    assert_close(torch.cat(parts, 1), whole, "the logits", 1e-4)

    is_padding = torch.arange(80) < torch.tensor([[0], [5]])
    padded = model(tokens, None, is_padding[:, None, None])
    assert_close(padded[0], whole[0], "the unpadded row")
    assert_close(padded[1, 5:], model(tokens[1:, 5:], None, None)[0], "the padded row", 1e-4)
    with pytest.raises(ConfigError, match="one run of keys"):
        model(tokens, None, (torch.arange(80) == 3)[None, None, None])


def test_at_ten_times_the_length_memory_grows_at_most_twelvefold_and_the_host_never_waits():
    model, sizes = model_of(num_layers=1, index_topk=16), []
    for length in (128, 1280):
        tokens = tokens_of(1, length)
        with torch.no_grad():  # the host lays out a shape's segments once
            model(tokens, None, None)
        with watching() as activity:
            with kept_for_backward(model) as kept:
                loss = model(tokens, None, None, labels=tokens).sum()
            loss.backward()
        assert not activity.syncs
        sizes.append((sum(kept.values()), max(activity.allocations)))
    (kept, made), (more_kept, more_made) = sizes
    assert more_kept <= 12 * kept and more_made <= 12 * made and more_made < 1280**2, sizes


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"q_lora_rank": None}, "needs --multi-latent-attention and --q-lora-rank"),
        ({"index_head_dim": 6}, "channels that RoPE rotates"),
        ({"attention_dropout": 0.1}, "set --attention-dropout 0"),
        ({"index_topk_pattern": "FSF"}, "one F or S for each of the 2 layers"),
        ({"index_topk_freq": 2, "index_skip_topk_offset": 0}, "the first layer has no earlier one"),
        (SHARED | {"index_skip_topk_offset": 2, "pp": 2}, "layer 2 reuses the keys that layer 1 .* layers 0, 1, 3,"),
        (SHARED | {"full_attention_interval": 2}, "in a model with DeltaNet layers"),
        ({"interleave_sliding_window": 4}, "--interleave-sliding-window cannot be combined"),
        ({"linear_attention_type": "dsa"}, "use --enable-dsa-indexer"),
        (SHARED | {"pp": 2, "vpp": 2}, "layer 1 reuses the keys that layer 0"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ConfigError, match=message):
        tiny_config(**SPARSE | settings)


@pytest.mark.parametrize("coefficient", [0.0, 0.7])
def test_an_indexers_adapters_are_trained_only_if_its_loss_is(coefficient):
    model, tokens = model_of(indexer_loss_coeff=coefficient), tokens_of(1, 16)
    apply_lora(model, LoraConfig(["wk", "linear_proj"]))
    model(tokens, None, None, labels=tokens).sum().backward()
    trained = {name: param for name, param in model.named_parameters() if param.requires_grad}
    assert all(param.grad is not None for param in trained.values())
    assert any("indexer" in name for name in trained) == bool(coefficient)


def test_a_dense_spec_is_refused():
    with pytest.raises(ConfigError, match="get_gpt_decoder_block_spec"):
        GPTModel(tiny_config(**SPARSE), get_gpt_layer_local_spec(multi_latent_attention=True), VOCABULARY, 8)


@pytest.mark.parametrize("case", SPARSE_CASES, ids=lambda case: case.name)
def test_the_portable_ops(case):
    assert case.error("cpu", torch.float32) < TOLERANCES[torch.float32]


@each_wheel
def test_the_ops_run_in_ascends_kernels(wheel):
    with stand_in_npu(wheel) as npu:
        for case in SPARSE_CASES:
            assert all(case.error("cpu", dtype) < TOLERANCES[dtype] for dtype in (torch.bfloat16, torch.float16))
        assert set(npu.calls) == set(KERNELS) and not npu.fallbacks
        for name, kernel in KERNELS.items():
            declared = {argument.name: argument for argument in getattr(torch.ops.npu, name).default._schema.arguments}
            for own in inspect.signature(kernel).parameters.values():
                assert own.default == (
                    each.default_value if (each := declared[own.name]).has_default_value() else own.empty
                )


def step(**settings):
    model, tokens = model_of(**settings, fp16=True, params_dtype=torch.float16), tokens_of(2, 8)
    packing = PackedSeqParams.from_segments(torch.tensor(SEGMENTS[0]))
    model(tokens, None, None, labels=tokens, packed_seq_params=packing).mean().backward()
    grads = {name: param.grad.float() for name, param in model.named_parameters()}
    return grads | {LOSS: torch.tensor(collect_indexer_loss([model], model.config)[LOSS])}


@each_wheel
def test_a_model_takes_the_kernels_or_says_why_not(wheel):
    with VectorCoresOnly():
        expected = step(**ASCEND_SIZES)
    with stand_in_npu(wheel) as npu, warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        for name, actual in step(**ASCEND_SIZES, **FUSED).items():
            assert_close(actual, expected[name], name, 2e-2)
        assert [npu.calls[name] for name in KERNELS] == [1] * 4 and not npu.fallbacks
        step(**FUSED)
        assert [npu.calls[name] for name in KERNELS] == [1] * 4
        assert dict(npu.fallbacks.keys()) == {
            "The indexer": "--index-head-dim 128",
            **dict.fromkeys(
                ("Sparse attention", "The indexer's loss"), "--kv-lora-rank 512 and --qk-pos-emb-head-dim 64"
            ),
        }
