"""Ulysses, packed documents and the KV cache, against plain attention under the equivalent mask."""

import pytest
import torch

from megatron_npu.core import InferenceParams, parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.utils import get_batch_on_this_cp_rank
from megatron_npu.errors import ConfigError
from tests import reference
from tests.core.models.test_training_equivalence import GPT2, LEARNED_AND_TIED
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import (
    LENGTH,
    MOE,
    OVERLAP,
    assert_close,
    assert_shards_equal,
    grads_of,
    main_grad,
    randomize,
    tiny_config,
    tiny_gpt,
    use_layout,
)

EOD = 0
TOKENS = torch.tensor([[3, 4, EOD, 5, 6, 7, EOD, 8], [EOD, 9, 1, 2, 3, 4, 5, EOD]])


@pytest.mark.parametrize(
    ("world", "settings"),
    [
        (2, {"cp": 2}),
        (2, {"cp": 2, "ep": 2, **OVERLAP}),
        (4, {"cp": 2, "ep": 2, "recompute_granularity": "selective"}),
        (4, {"cp": 4}),
        (4, {"cp": 4, "num_attention_heads": 12, "num_query_groups": 3, "kv_channels": 4}),
        (4, {"cp": 2, "tp": 2, "ep": 2}),
    ],
    ids=str,
)
def test_moe_models_also_with_fewer_groups_than_ranks(world, settings):
    run_on_ranks(world, check_training, {**MOE, **settings})


def test_learned_positions():
    run_on_ranks(4, check_training, {**GPT2, "cp": 2, "tp": 2}, LEARNED_AND_TIED)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("balancing", ["aux_loss", "seq_aux_loss"])
@pytest.mark.parametrize("tp", [1, 2])
def test_router_losses_do_not_depend_on_context_parallelism(tp, balancing, per_token):
    settings = {"moe_aux_loss_coeff": 5.0, "moe_z_loss_coeff": 1.0, "calculate_per_token_loss": per_token}
    run_on_ranks(4, check_training, {**MOE, **settings, "moe_router_load_balancing_type": balancing, "cp": 2, "tp": tp})


def own_chunks():
    parallel_state.initialize_model_parallel(context_parallel_size=2)
    return get_batch_on_this_cp_rank({"tokens": torch.arange(8)[None], "nothing": None})["tokens"][0].tolist()


def test_a_rank_holds_a_chunk_from_each_end():
    assert run_on_ranks(2, own_chunks) == [[0, 1, 6, 7], [2, 3, 4, 5]]


def check_documents(layout, packed):
    use_layout(config := tiny_config(**layout))
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), tiny_gpt(config))
    weights = randomize([model.module])
    documents = (TOKENS == EOD).cumsum(1) - (TOKENS == EOD).long()
    mask = ((documents[:, :, None] != documents[:, None]) | torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))[
        :, None
    ]
    expected, _ = reference.gpt(weights, config, TOKENS, TOKENS.flip(1), mask)
    expected.sum().backward()

    batch = get_batch_on_this_cp_rank(
        {"tokens": TOKENS, "labels": TOKENS.flip(1), "attention_mask": mask, "loss": expected}
    )
    params = PackedSeqParams.from_tokens(TOKENS, EOD) if packed else None
    losses = model(
        batch["tokens"],
        None,
        None if packed else batch["attention_mask"],
        labels=batch["labels"],
        packed_seq_params=params,
    )
    assert_close(losses, batch["loss"], "the loss")
    (losses.sum() * config.context_parallel_size).backward()
    finalize_model_grads([model])
    assert assert_shards_equal(model.module, grads_of(weights), main_grad)


@pytest.mark.parametrize("packed", [True, False], ids=["packed", "mask"])
@pytest.mark.parametrize(("world", "layout"), [(1, {}), (2, {"cp": 2}), (4, {"cp": 2, "tp": 2})], ids=str)
def test_documents_attend_only_to_themselves(world, layout, packed):
    run_on_ranks(world, check_documents, layout, packed)


def test_document_lengths_must_cover_the_batch():
    with pytest.raises(ConfigError, match="ends at 8; make it cover all 16"):
        tiny_gpt(tiny_config())(TOKENS, None, None, packed_seq_params=PackedSeqParams("thd", torch.tensor([0, 3, 8])))


@torch.no_grad()
def test_a_kv_cache_gives_the_logits_of_the_whole_sequence():
    model, cache, logits = tiny_gpt(tiny_config(**MOE)).eval(), InferenceParams(3, LENGTH), []
    randomize([model])
    for piece in TOKENS.split([3, 1, 3, 1], 1):
        logits.append(model(piece, None, None, inference_context=cache))
        cache.sequence_len_offset += piece.shape[1]
    assert_close(torch.cat(logits, 1), model(TOKENS, None, None), "the logits")
    with pytest.raises(ConfigError, match="larger InferenceParams"):
        model(TOKENS[:, :1], None, None, inference_context=cache)
