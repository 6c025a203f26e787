"""The ring, the hybrid and the all-gather, against attention on one rank."""

import contextlib

import pytest
import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.context_parallel.attention import shared_attention
from megatron_npu.core.context_parallel.method import Method
from megatron_npu.core.context_parallel.ulysses import own_positions
from megatron_npu.core.ops.attention import Attention
from megatron_npu.core.ops.attention_pattern import Pattern
from megatron_npu.core.ops.kernels import choose_kernels
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.parameters.sharding import sharding_of
from megatron_npu.core.runtime import collectives
from megatron_npu.core.transformer.dot_product_attention import DotProductAttention
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.errors import ConfigError
from tests.core.ops.npu.harness import needs_wheel, stand_in_npu
from tests.core.ops.test_attention_patterns import expected_attention, random_problem
from tests.core.test_context_parallel import check_documents
from tests.counting import kept_for_backward, watching
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, MTP, OVERLAP, assert_close, tiny_config, tiny_gpt, use_layout

RING, GATHER = {"context_parallel_algo": "megatron_cp_algo"}, {"context_parallel_algo": "kvallgather_cp_algo"}
HYBRID = {"context_parallel_algo": "hybrid_cp_algo", "ulysses_degree_in_cp": 2}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
METHODS = {
    2: [Method(ring=2), Method(ring=2, gathers=True), Method(ulysses=2)],
    3: [Method(ring=3), Method(ring=3, point_to_point=True), Method(ring=3, gathers=True)],
    4: [
        *(Method(ring=4, inner_ring=inner, point_to_point=p2p) for inner in (None, 2) for p2p in (False, True)),
        *(Method(ring=4, gathers=True), Method(ulysses=2, ring=2), Method(ulysses=4)),
    ],
    6: [
        *(Method(ring=6, inner_ring=inner, point_to_point=True) for inner in (2, 3)),
        *(Method(ulysses=2, ring=3, point_to_point=True), Method(ulysses=3, ring=2)),
    ],
}


def cp_group():
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(context_parallel_size=torch.distributed.get_world_size())
    return parallel_state.get_group("cp")


def compare(attend, inputs, options, group):
    """`attend` takes this rank's positions, and the sinks."""
    expected = expected_attention(*inputs, **options)
    grad = torch.randn(expected.shape)
    own = [own_positions(x.detach(), 0, group).requires_grad_() for x in inputs[:3]]
    own += [x.detach().requires_grad_() for x in inputs[3:]]
    context = attend(*own)
    found = [context, *torch.autograd.grad(context, own, own_positions(grad, 0, group))]
    for index, whole in enumerate([expected, *torch.autograd.grad(expected, inputs, grad)]):
        is_sinks = index == 4
        ours = collectives.all_reduce(found[index].contiguous(), group).wait() if is_sinks else found[index]
        theirs = whole if is_sinks else own_positions(whole, 0, group)
        assert_close(ours, theirs, f"result {index} of {options}", 2e-5, max(float(whole.detach().abs().max()), 1))


def check_methods(seeds, only_fused=False):
    group, kernel = cp_group(), choose_kernels().attention
    for number, method in enumerate(METHODS[group.size]):
        for seed in range(number * seeds, (number + 1) * seeds):
            inputs, options = random_problem(seed, 6 * group.size, only_fused=only_fused)

            def attend(query, key, value, sinks=None, method=method, options=options):
                return shared_attention(kernel, query, key, value, Pattern(sinks=sinks, **options), group, method)

            compare(attend, inputs, options, group)


@pytest.mark.parametrize(("world", "seeds"), [(2, 12), (4, 6)])
def test_every_method_takes_any_pattern_and_any_heads(world, seeds):
    run_on_ranks(world, check_methods, seeds)


@pytest.mark.slow
@pytest.mark.parametrize("world", [3, 4, 6])
def test_more_patterns_and_odd_rings(world):
    run_on_ranks(world, check_methods, 25)


def on_ascend():
    with stand_in_npu() as npu:
        check_methods(4, only_fused=True)
    assert npu.calls["npu_fusion_attention_grad"] and not npu.fallbacks


@needs_wheel
def test_ascends_kernels_take_every_block():
    run_on_ranks(2, on_ascend)


def short_documents():
    """Documents of 1, 7 and 9 tokens, so that whole blocks are hidden."""
    group = cp_group()
    core = DotProductAttention(tiny_config(cp=group.size, **RING), 1, AttnMaskType.causal)
    with pytest.raises(ConfigError, match=f"17 cannot be split over {group.size}"):
        own_positions(torch.zeros(17), 0, group)
    length = 20 if group.size == 2 else 24
    packing = PackedSeqParams.from_segments(torch.tensor([[1] + [2] * 7 + [3] * 9 + [0] * (length - 17)]))
    torch.manual_seed(0)
    inputs = [torch.randn(length, 1, heads, 4, requires_grad=True) for heads in (4, 2, 2)]

    def attend(*own):
        return core(*own, None, packed_seq_params=packing).unflatten(2, (4, 4))

    compare(attend, inputs, {"scale": 0.5, "documents": [1, 7, length - 8]}, group)
    unpadded = expected_attention(*(x[:17] for x in inputs), scale=0.5, documents=[1, 7, 9])
    padded = expected_attention(*inputs, scale=0.5, documents=packing.document_lengths)
    assert_close(padded[:17], unpadded, "the real tokens")


@pytest.mark.parametrize("world", [2, 4])
def test_documents_that_hide_whole_blocks(world):
    run_on_ranks(world, short_documents)


def layer_with_everything():
    group, config = cp_group(), tiny_config(cp=2, fix_sub_seq_length=5, **RING)
    core = DotProductAttention(config, 1, AttnMaskType.causal, window=3, sinks=True, cap=2.0)
    assert sharding_of(core.sinks).global_shape == (4,) and not core.sinks.any()
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(12, 2, 4, 4), (12, 2, 2, 4), (12, 2, 2, 4), (4,)]]

    def attend(query, key, value, sinks):
        return torch.func.functional_call(core, {"sinks": sinks}, (query, key, value, None)).unflatten(2, (4, 4))

    compare(attend, inputs, {"scale": 0.5, "window": 3, "cap": 2.0, "documents": [5, 5, 2] * 2}, group)


def test_the_layer_takes_a_window_sinks_a_cap_and_fixed_documents():
    run_on_ranks(2, layer_with_everything)


_QUICK = [
    (
        2,
        {
            "cp": 2,
            "ep": 2,
            **RING,
            **OVERLAP,
            **FULL,
            "num_attention_heads": 3,
            "num_query_groups": 1,
            "kv_channels": 4,
        },
    ),
    (4, {"cp": 4, "cp_comm_type": ["a2a+p2p", "all_gather"], "hierarchical_context_parallel_sizes": [2, 2]}),
    (4, {"cp": 2, "tp": 2, **RING, **MLA}),
]
_WIDE = [
    (4, {"cp": 4, **RING, **MLA, **MTP, "mla_mm_split": True, "recompute_mla_up_proj": True, "cp_window_size": 2}),
    (4, {"cp": 4, **HYBRID, **MLA, "recompute_granularity": "selective"}),
    (2, {"cp": 2, **GATHER, **MLA, "q_lora_rank": None, "gradient_accumulation_fusion": True, **FULL}),
    (4, {"cp": 2, "pp": 2, **RING, "recompute_granularity": "selective"}),
]


@pytest.mark.parametrize(
    ("world", "settings"), [*_QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in _WIDE)], ids=str
)
def test_training_equals_the_serial_one(world, settings):
    run_on_ranks(world, check_training, {**MOE, **settings})


def a_users_mask(layout):
    with pytest.warns(UserWarning, match="no square mask, so attention runs as Ulysses"):
        check_documents(layout, packed=False)


@pytest.mark.parametrize("model", [{"num_attention_heads": 1, "num_query_groups": 1}, MLA], ids=["one head", "latent"])
def test_a_square_mask_runs_as_ulysses(model):
    run_on_ranks(2, a_users_mask, {"cp": 2, **RING, **model})


class Doubling(Attention):
    """A user's op that knows of no blocks, window, sinks or cap."""

    def __init__(self):
        self.factor = 2

    def __call__(self, query, key, value, *, scale, causal=True, mask=None, dropout=0.0, documents=None):
        return super().__call__(query, key, value * self.factor, scale=scale, causal=causal)


def a_users_op():
    group = cp_group()
    core = DotProductAttention(tiny_config(cp=group.size, **RING), 1, AttnMaskType.causal)
    core.kernel = Doubling()
    torch.manual_seed(0)
    inputs = [torch.randn(8, 1, heads, 4, requires_grad=True) for heads in (4, 2, 2)]
    with pytest.warns(UserWarning, match="your own attention op") if group.size > 1 else contextlib.nullcontext():
        compare(lambda *own: core(*own, None).unflatten(2, (4, 4)) / 2, inputs, {"scale": 0.5}, group)
    windowed = core.kernel.attend(*inputs, Pattern(0.5, window=3))
    assert_close(windowed, expected_attention(*inputs, scale=0.5, window=3), "the plain blocks")


@pytest.mark.parametrize("world", [1, 2])
def test_a_users_op_is_always_called(world):
    run_on_ranks(world, a_users_op)


def kept_and_order(method):
    group = cp_group()
    inputs = [torch.randn(6, 1, heads, 4, requires_grad=True) for heads in (4, 2, 2)]
    with kept_for_backward(torch.nn.Module()) as kept, watching() as activity:
        context = shared_attention(choose_kernels().attention, *inputs, Pattern(0.5), group, method)
        context.sum().backward()
    assert sum(kept.values()) == sum(x.nbytes for x in (*inputs, context)) + 6 * 4 * 4  # and the log-sum-exp
    assert not activity.syncs
    marks = ["A" if "flash" in name else "t" * name.endswith("base_") for name in activity.order]
    return "".join(marks), sum(x.nbytes for x in activity.sent) / (inputs[1].nbytes + inputs[2].nbytes)


def test_a_rank_keeps_only_its_own_keys_and_values_and_attends_after_starting_each_transfer():
    forward, backward = "ttAAA" + "ttA" * 2 + "A", "ttA" + "ttA" + "ttttA" + "ttA" + "ttAA"
    assert run_on_ranks(4, kept_and_order, Method(ring=4)) == [(forward + backward, 9)] * 4
    assert run_on_ranks(4, kept_and_order, Method(ring=4, gathers=True))[0][0] == "ttAAAAAA" + "ttAAAA" + "ttAA"


def sent_widths():
    use_layout(config := tiny_config(cp=2, **RING, **MLA))
    with watching() as activity:
        tiny_gpt(config)(torch.zeros(1, 4, dtype=torch.long), None, None).sum().backward()
    return {x.numel() // 4 for x in activity.sent}


def test_latent_attention_sends_only_its_latent_and_its_rotary_key():
    assert run_on_ranks(2, sent_widths) == [{MLA["kv_lora_rank"], MLA["qk_pos_emb_head_dim"]}] * 2
