"""Sparse attention, shared choices and the indexer's loss give the plain reference's results on each layout."""

import itertools

import pytest
import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.transformer.indexer import LOSS, collect_indexer_loss
from tests import reference
from tests.core.transformer.sparse.reference import SparsePass
from tests.equivalence import MICRO_BATCH, build_chunks, forward_step, micro_batches
from tests.launcher import run_on_ranks
from tests.models import (
    LENGTH,
    MLA,
    MOE,
    MTP,
    assert_figures_close,
    assert_shards_equal,
    grads_of,
    main_grad,
    randomize,
    tiny_config,
    tiny_gpt,
    use_layout,
    widened,
)

# With two heads, a quarter of the indexer's scores are exactly 0.
SPARSE = MLA | {"enable_dsa_indexer": True, "index_topk": 3, "index_n_heads": 2, "index_head_dim": 10}
SPARSE |= {"indexer_loss_coeff": 0.7, "kv_lora_rank": 7}
SHARED = {"num_layers": 4, "index_topk_freq": 2, "index_skip_topk_offset": 1, "apply_rope_no_in_complex": True}
SHARED_MTP = MTP | {"index_share_for_mtp_iteration": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
SELECTIVE = {"recompute_granularity": "selective"}
PER_TOKEN = {"calculate_per_token_loss": True}
EXPERTS = MOE | {"moe_aux_loss_coeff": 0.0, "moe_z_loss_coeff": None, "ep": 2}
PAIRED = EXPERTS | {"moe_fb_overlap": True, "moe_alltoall_overlap_comm": True, "pp": 2, "vpp": 2, "num_layers": 8}
OFFLOAD = {"swap_attention": True, "offload_min_bytes": 0, "recompute_norm": True}
# In the last micro-batch, only the first of four ranks has any tokens.
SEGMENTS = [
    [[1, 1, 1, 1, 1, 1, 2, 2], [1, 2, 2, 2, 2, 2, 2, 0]],
    [[1] * 8, [1] * 8],
    [[1, 1, 1, 1, 1, 0, 0, 0], [0] * 8],
    [[1, 1, 0, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0]],
]


def packed(batch, segments):
    segments = torch.tensor(segments)
    documents = 1 + segments + LENGTH * torch.arange(len(segments))[:, None]
    mask = (documents[:, None, :, None] != documents[:, None, None]) | torch.ones(LENGTH, LENGTH).triu(1).bool()
    inputs = {"attention_mask": mask, "documents": documents, "is_real": segments > 0}
    return (
        batch
        | inputs
        | {"loss_mask": (segments > 0).float(), "packed_seq_params": PackedSeqParams.from_segments(segments)}
    )


def plain_step(weights, config, batches):
    """Leaves the gradients on `weights`. Returns the logged loss, and how often a tie decided a choice."""
    logged, ties, targets = 0, 0, sum(batch["loss_mask"].sum() for batch in batches)
    for batch in batches:
        plain, documents = (
            SparsePass(batch.get("is_real", torch.ones(MICRO_BATCH, LENGTH).bool())),
            batch.get("documents"),
        )
        losses, _ = plain.run(
            weights, config, batch["tokens"], batch["labels"], batch.get("attention_mask"), documents=documents
        )
        total = (
            config.indexer_loss_coeff
            * sum(plain.losses)
            * (plain.is_real.sum() if config.calculate_per_token_loss else 1)
        )
        for depth, each in enumerate(losses):
            mask = reference.shifted(batch["loss_mask"], depth, documents)
            weight = config.mtp_loss_scaling_factor / (len(losses) - 1) if depth else 1
            total = total + weight * (each * mask).sum() / (
                1 if config.calculate_per_token_loss else max(mask.sum(), 1)
            )
        (total / (targets if config.calculate_per_token_loss else len(batches))).backward()
        logged, ties = logged + sum(plain.losses).item() / len(plain.losses) / len(batches), ties + plain.ties
    return logged, ties


def check(settings, is_packed):
    config = tiny_config(**SPARSE | settings, finalize_model_grads_func=finalize_model_grads)
    use_layout(config)
    modules = build_chunks(lambda: tiny_gpt(config))
    weights = widened(randomize(modules))
    ddp_config = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=300)
    model = [DistributedDataParallel(config, ddp_config, module) for module in modules]
    batches, data = micro_batches(4, seed=0), parallel_state.get_group("dp")
    batches = list(map(packed, batches, SEGMENTS)) if is_packed else batches
    batches *= data.size if config.pipeline_model_parallel_size > 1 else 1
    logged, ties = plain_step(weights, config, batches)
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=[iter(batches[data.rank :: data.size]) for _ in model],
        model=model,
        num_microbatches=len(batches) // data.size,
        seq_length=LENGTH,
        micro_batch_size=MICRO_BATCH,
    )
    assert all(assert_shards_equal(module, grads_of(weights), main_grad) for module in modules)
    assert_figures_close(collect_indexer_loss(model, config), {LOSS: logged} if config.indexer_loss_coeff else {})
    assert ties


CASES = {
    "one rank, MTP": (1, MTP | SELECTIVE | {"noop_layers": [1], "num_layers": 4, "index_topk_pattern": "FFS"}, False),
    "tp": (2, {"tp": 2, "sequence_parallel": False, "recompute_mla_up_proj": True, **PER_TOKEN}, True),
    "sp, cp, shared": (4, SHARED | SHARED_MTP | FULL | {"tp": 2, "cp": 2, "mla_mm_split": True}, True),
    "paired, shared": (4, SHARED | PAIRED | FULL, False),
}


@pytest.mark.parametrize("case", CASES)
def test_against_the_plain_model(case):
    world, *arguments = CASES[case]
    run_on_ranks(world, check, *arguments)


LAYOUTS = [{"tp": 4}, {"cp": 4}, {"tp": 2, "sequence_parallel": False, "cp": 2}, {"pp": 2, "tp": 2}, PAIRED]
LAYOUTS += [
    EXPERTS | {"pp": 2, "vpp": 2, "num_layers": 8, "schedules_method": "dualpipev", "dualpipev_dw_detach": True}
]
EXTRAS = [SHARED_MTP | PER_TOKEN | SELECTIVE, FULL | {"gradient_accumulation_fusion": True}, OFFLOAD]


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "extra"), list(itertools.product(LAYOUTS, EXTRAS)), ids=str)
def test_sweep(layout, extra):
    run_on_ranks(4, check, SHARED | layout | extra, extra is not OFFLOAD)


@pytest.mark.slow
def test_without_its_loss_the_indexer_is_frozen():
    run_on_ranks(2, check, {"indexer_loss_coeff": 0.0, "optimization_level": 0}, False)
