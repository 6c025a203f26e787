"""What each flag of context parallelism selects, what start-up says, and that checkpoints do not depend on it."""

import pytest

from megatron_npu.core.context_parallel.method import Method, method_in_training
from megatron_npu.errors import ConfigError
from megatron_npu.training.arguments import core_transformer_config_from_args, inert_flags, parse_args, validate_args
from tests.tools.plan.launches import plan
from tests.training.commands import DENSE, MOE, figures, pretrain_on

RING, HYBRID = "--context-parallel-algo megatron_cp_algo", "--context-parallel-algo hybrid_cp_algo"
ULYSSES = Method(ulysses=4)


def checked(flags):
    args = parse_args(argv=f"{DENSE} --context-parallel-size 4 {flags}".split())
    validate_args(args, 4)
    return args


@pytest.mark.parametrize(
    ("flags", "method", "notice"),
    [
        ("", ULYSSES, ""),
        (f"{RING} --num-attention-heads 2 --use-fused-ring-attention-update", Method(ring=4), "runs as a ring of 4"),
        (f"{RING} --cp-window-size 2 --use-cp-send-recv-overlap", Method(1, 4, False, 2, True), "inner rings of 2"),
        (f"{RING} --cp-window-size 3", Method(ring=4), "--cp-window-size 3 does not divide"),
        (f"{RING} --attention-dropout 0.1", ULYSSES, "--attention-dropout is 0.1 and a ring of 4 has none"),
        (f"{RING} --cp-comm-type a2a", Method(ring=4), "wins over --cp-comm-type a2a"),
        (f"{HYBRID} --ulysses-degree-in-cp 2", Method(2, 2), "Ulysses over 2 ranks, and a ring of 2"),
        (f"{HYBRID} --ulysses-degree-in-cp 3", ULYSSES, "runs as Ulysses"),
        (HYBRID, ULYSSES, "runs as Ulysses"),
        ("--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 2", Method(2, 2), "a ring of 2"),
        ("--cp-comm-type all_gather p2p", Method(ring=4, gathers=True), "or by layer as a ring of 4"),
        ("--cp-comm-type post", ULYSSES, "post is none of"),
        ("--use-cp-send-recv-overlap", ULYSSES, "Ulysses has no use for --use-cp-send-recv-overlap"),
        ("--fix-sub-seq-length 5", ULYSSES, "cuts attention every 5 tokens"),
    ],
)
def test_the_method_and_what_start_up_says(flags, method, notice):
    args = checked(flags)
    assert method_in_training(core_transformer_config_from_args(args), 4) == method
    assert notice in " ".join(args.notices) and bool(args.notices) == bool(notice) and not inert_flags(args)


def test_only_the_ulysses_degree_must_divide_the_heads():
    with pytest.raises(ConfigError, match=r"x --context-parallel-size 4.*megatron_cp_algo takes any number of heads"):
        checked("--num-attention-heads 2")
    with pytest.raises(ConfigError, match="x --ulysses-degree-in-cp 2"):
        checked(f"--num-attention-heads 1 {HYBRID} --ulysses-degree-in-cp 2")


def test_plan_counts_the_communicators_of_sends_and_receives(capsys):
    flags = f"--world-size 4 {DENSE} --context-parallel-size 4 {RING}"
    plain, apart = (plan(capsys, f"{flags} {more}")["stages"][0] for more in ("", "--use-cp-send-recv-overlap"))
    assert apart["hccl_buffers"] == {**plain["hccl_buffers"], "ring": 2 * 2 * 20 * 2**20}
    # Three hops for each pass and for the gradients, of 2 x 4 tokens, in 2 layers and 4 micro-batches.
    assert plain["sent_bytes"]["cp"] == 9 * (8 * 64 * 4) * 2 * 4


def test_plan_counts_each_layers_own_method(capsys):
    def stage(kinds):
        flags = f"--world-size 4 {DENSE} --context-parallel-size 4 --use-cp-send-recv-overlap --cp-comm-type {kinds}"
        return plan(capsys, flags)["stages"][0]

    ulysses, ring, both = map(stage, ("a2a", "p2p", "a2a p2p"))
    sent = [each["sent_bytes"]["cp"] for each in (ulysses, ring, both)]
    assert sent[0] != sent[1] and 2 * sent[2] == sent[0] + sent[1]
    assert both["hccl_buffers"] == ring["hccl_buffers"] != ulysses["hccl_buffers"]


def test_a_hop_in_a_large_group_is_never_a_collective():
    assert [Method(ring=ranks).peers for ranks in (8, 9, 64)] == [0, 2, 2]
    assert Method(ulysses=8, ring=8).peers == 2 and Method(ring=64, gathers=True).peers == 0


def test_a_ring_resumes_on_one_rank_and_fixed_documents_change_the_loss(tmp_path):
    flags = f"{MOE} --train-iters 3 --fix-sub-seq-length 5"
    stored, unbroken = f"--save {tmp_path} --load {tmp_path}", pretrain_on(1, flags)
    first = pretrain_on(2, f"{flags} {stored} --context-parallel-size 2 {RING} --exit-interval 2")
    assert figures(first + pretrain_on(1, f"{flags} {stored}")) == pytest.approx(figures(unbroken), rel=1e-4)
    assert figures(pretrain_on(1, f"{flags} --fix-sub-seq-length -1")) != pytest.approx(figures(unbroken), rel=1e-4)
