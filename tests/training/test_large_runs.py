"""The features of large runs together, as real scripts have them."""

from unittest import mock

import pytest

from megatron_npu.core.runtime import turns
from tests.core.transformer.memory.copies import late_copies
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, MTP, OVERLAP
from tests.training import commands
from tests.training.commands import EP, FAST, figures, pretrain_on
from tests.training.fp8.test_runs import FP8, GATHER, LATENT, WIDE
from tests.training.hugging_face.models import command

MUON = "--optimizer muon --muon-fp32-matmul-prec highest --muon-extra-scale-factor 0.2"
PAIRED = f"{EP} {FAST} --moe-fb-overlap"
SWAPPED = "--swap-attention --recompute-num-layers 1 --recompute-norm --offload-min-bytes 0"
PP = "--pipeline-model-parallel-size 2"
DUALPIPEV = f"{PP} --schedules-method dualpipev --dualpipev-dw-detach"
RING = "--context-parallel-size 2 --context-parallel-algo megatron_cp_algo"
GATHERED = "--context-parallel-size 2 --context-parallel-algo kvallgather_cp_algo"
DEEPSEEK = f"{WIDE} {LATENT} {MUON} --num-layers 4 --micro-batch-size 1"


def _paired_and_offloaded(function, *args, **options):
    with late_copies() as copies, mock.patch.object(turns, "run_in_turns", wraps=turns.run_in_turns) as pairs:
        result = function(*args, **options)
    assert pairs.called and copies.fetched and not copies.on_host
    assert not isinstance(result, Exception), result
    return result


def with_everything(world_size, flags):
    return "".join(run_on_ranks(world_size, _paired_and_offloaded, commands._train, f"{flags} {PAIRED} {SWAPPED}"))


@pytest.mark.parametrize(
    "layouts",
    [[(2, RING)], pytest.param([(2, RING), (4, f"{DUALPIPEV} {GATHERED} {GATHER}")], marks=pytest.mark.slow)],
    ids=["ring", "ring-dualpipev"],
)
def test_muon_takes_a_step_on_each_layout_and_then_resumes_on_one_plain_rank(tmp_path, layouts):
    flags = f"{DEEPSEEK} --train-iters {len(layouts) + 1}"
    run = f"{flags} --save {tmp_path} --load {tmp_path} --exit-interval 1"
    logs = "".join(with_everything(world_size, f"{run} {layout}") for world_size, layout in layouts)
    assert figures(logs + pretrain_on(1, run)) == pytest.approx(figures(pretrain_on(1, flags)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "layout", "schedule"),
    [(2, RING, ""), (4, f"{PP} {GATHER} --global-batch-size 8", DUALPIPEV)],
    ids=["ring", "dualpipev"],
)
def test_mxfp8_quantises_the_same_numbers_when_passes_are_paired_and_offloaded(world_size, layout, schedule):
    """Another order of the sums may move a weight across a rounding boundary, so the second step is less exact."""
    flags = f"{DEEPSEEK} {FP8} {layout} --train-iters 2"
    plain = figures(pretrain_on(world_size, f"{flags} {EP} {FAST} --moe-alltoall-overlap-comm"))
    found = figures(with_everything(world_size, f"{flags} {schedule}"))
    assert found == pytest.approx(plain, rel=2e-2)
    assert all(found[1, name] == pytest.approx(plain[1, name], rel=1e-4) for name in ("lm loss", "grad norm"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world_size", "settings", "options"),
    [
        (2, {"cp": 2, "context_parallel_algo": "megatron_cp_algo", "use_cp_send_recv_overlap": True}, {"packed": True}),
        (2, {"cp": 2, "context_parallel_algo": "kvallgather_cp_algo", "recompute_mla_up_proj": True}, {}),
        (4, {"cp": 4, "context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2}, {}),
        (4, {"cp": 2, "context_parallel_algo": "megatron_cp_algo", "pp": 2, "vpp": 2}, {}),
    ],
    ids=["ring", "all-gather", "hybrid", "interleaved"],
)
def test_every_gradient_under_each_kind_of_context_parallelism(world_size, settings, options):
    memory = {"swap_attention": True, "recompute_num_layers": 1, "recompute_norm": True, "offload_min_bytes": 0}
    settings = {**MOE, **MLA, **MTP, **OVERLAP, "num_layers": 4, "ep": 2, "moe_fb_overlap": True, **memory, **settings}
    options = {"ddp_options": {"overlap_grad_reduce": True, "bucket_size": 500}, "steps": 1, **options}
    run_on_ranks(world_size, _paired_and_offloaded, check_training, settings, **options)


@pytest.mark.slow
def test_generate_opens_a_dualpipev_checkpoint(tmp_path):
    flags = f"{WIDE} --num-layers 4 --train-iters 1 --micro-batch-size 1 --global-batch-size 8"
    with_everything(4, f"{flags} {DUALPIPEV} --save {tmp_path}/v")
    pretrain_on(1, f"{flags} --save {tmp_path}/plain")
    asking = [
        "--prompt",
        "1 2 3",
        "--greedy",
        "--max-new-tokens",
        "8",
        "--tokenizer-type",
        "NullTokenizer",
        "--vocab-size",
        "60",
    ]
    found, expected = (command("generate", "--load", tmp_path / name, *asking) for name in ("v", "plain"))
    assert found.splitlines()[-1] == expected.splitlines()[-1] != ""
