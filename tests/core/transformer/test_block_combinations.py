"""Sparse attention, DeltaNet and the shortcut layer with each other, with fixed documents and with padding."""

import pytest
import torch

from megatron_npu.core import InferenceParams
from megatron_npu.core.packed_seq_params import PackedSeqParams
from tests.core.transformer.delta_net.test_commands import SIZES
from tests.core.transformer.sparse import test_commands as sparse
from tests.core.transformer.sparse.test_layouts import SPARSE
from tests.core.transformer.test_shortcut_layer import LONGCAT
from tests.models import MLA, VOCABULARY, assert_close, randomize, tiny_config, tiny_gpt
from tests.training.commands import EP, TP, figures, pretrain_on
from tests.training.engines.fsdp2.commands import word_tokenizer
from tests.training.hugging_face.families.test_families import CASES
from tests.training.tasks import files
from tests.training.tasks.comparison import CP, PP, VARIABLE, assert_gradients_equal, launch_step_on

DELTA_NET = {"full_attention_interval": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 6, "mamba_chunk_size": 4}
MODELS = {
    "DeltaNet, windows": DELTA_NET | {"sliding_window": 3},
    "DeltaNet, latents": DELTA_NET | MLA,
    "DeltaNet, sparse": DELTA_NET | SPARSE,
    "shortcut": LONGCAT | {"full_attention_interval": 1},  # which gives no layer DeltaNet
}
TOKENS = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
RING = f"{CP} --context-parallel-algo megatron_cp_algo"


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_documents_a_padded_cache_and_fixed_lengths_give_the_logits_of_each_text_alone(name):
    model, fixed = (tiny_gpt(tiny_config(**MODELS[name], fix_sub_seq_length=length)).eval() for length in (-1, 7))
    randomize([model, fixed])
    alone = torch.cat([model(part, None, None) for part in TOKENS.split(7, 1)], 1)
    assert_close(fixed(TOKENS, None, None), alone, "fixed lengths", 1e-4)
    packing = PackedSeqParams.from_segments(torch.tensor([[1] * 7 + [2] * 3 + [0] * 2] * 2))
    assert_close(model(TOKENS, None, None, packed_seq_params=packing)[:, :10], alone[:, :10], "packed", 1e-4)

    cache, is_padding, parts = InferenceParams(2, 12), (torch.arange(12) < 7).expand(2, 1, 1, 12), []
    for part in TOKENS.split([9, 1, 2], 1):
        end = cache.sequence_len_offset + part.shape[1]
        parts.append(model(part, None, is_padding[..., :end], inference_context=cache))
        cache.sequence_len_offset = end
    assert_close(torch.cat(parts, 1)[:, 7:], alone[:, 7:], "cached", 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (4, f"{TP} {RING} --recompute-granularity selective"),
        (4, f"{EP} {PP} --schedules-method dualpipev --moe-fb-overlap {FULL}"),
    ],
)
def test_delta_net_with_sparse_attention_zero_experts_and_mtp_trains_as_on_one_rank(ranks, layout):
    flags = f"""{sparse.SPARSE} {SIZES} --num-layers 4 --full-attention-interval 2 --mtp-num-layers 1 --vocab-size 15
        --reset-attention-mask --num-experts 4 --num-zero-experts 2 --moe-ffn-hidden-size 16 --moe-grouped-gemm
        --moe-token-dispatcher-type alltoall --micro-batch-size 1 --adam-eps 1e-3 --lr 1e-3 --norm-epsilon 1e-2"""
    assert figures(pretrain_on(ranks, f"{flags} {layout}")) == pytest.approx(figures(pretrain_on(1, flags)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_next", "glm52", "longcat_flash"])
def test_dpo_does_not_depend_on_padding_or_the_ring(name, tmp_path):
    CASES[name].random_model().save_pretrained(folder := tmp_path / "model")
    word_tokenizer().save_pretrained(folder)
    files.write_pairs(data := tmp_path / "pairs.jsonl")
    flags = f"{files.RUN} --stage dpo --train-iters 1 --no-shuffle --load {folder} --data-path {data}"
    flags += " --moe-token-dispatcher-type alltoall"
    padded, spread = launch_step_on(1, flags), launch_step_on(2, f"{flags} {VARIABLE} {RING} {FULL}")
    assert_gradients_equal(spread.gradients, padded.gradients)
