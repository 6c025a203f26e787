"""Whole bf16 training steps through the NPU kernels, on two ranks, against plain ones."""

import collections
import contextlib
import functools
import warnings
from unittest import mock

import pytest
import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.ops.grouped_matmul import RowGroups
from megatron_npu.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.training.gpt import loss_func
from megatron_npu.training.metrics.losses import mean_losses, sum_reports
from tests.core.ops.npu.harness import each_wheel, needs_wheel, stand_in_npu
from tests.core.ops.npu.wheel import VERSIONS
from tests.core.transformer.moe import costs
from tests.core.transformer.moe.costs import FUSED_GRADS
from tests.core.transformer.moe.layers import check_layer
from tests.device.hccl import Recorder, assert_hccl_supports
from tests.device.vector_cores import SlowOpError, VectorCoresOnly
from tests.equivalence import MICRO_BATCH, micro_batches, reference_step
from tests.launcher import run_on_ranks
from tests.models import (
    LENGTH,
    MLA,
    MOE,
    MTP,
    assert_close,
    assert_shards_equal,
    fill,
    grads_of,
    main_grad,
    randomize,
    tiny_config,
    tiny_gpt,
    use_layout,
)

FLAGS = {
    "use_flash_attn": {"npu_fusion_attention", "npu_fusion_attention_grad"},
    "use_fused_rmsnorm": {"npu_rms_norm", "npu_add_rms_norm", "npu_rms_norm_backward"},
    "use_fused_swiglu": {"npu_swiglu", "npu_swiglu_backward"},
    "use_fused_rotary_pos_emb": {"npu_rotary_mul"},
    "moe_permute_fusion": {"npu_moe_token_permute", "npu_moe_token_unpermute"},
    "moe_grouped_gemm": {"npu_grouped_matmul"},
}
ALL_KERNELS = dict.fromkeys(FLAGS, True)
LAYERS, EXPERTS, GROUPS = 2, 8, 2  # two experts in a group: with one, counts are running totals too
MODEL = {
    **MOE,
    "num_moe_experts": EXPERTS,
    **{"num_layers": LAYERS, "hidden_size": 64, "moe_ffn_hidden_size": 32, "moe_shared_expert_intermediate_size": 32},
    **{"bf16": True, "params_dtype": torch.bfloat16, "ep": 2, "finalize_model_grads_func": finalize_model_grads},
}
OVERLAP = {"moe_alltoall_overlap_comm": True, "moe_overlap_groups": GROUPS, "moe_shared_expert_overlap": True}
# With so large an epsilon, the update is nearly proportional to the gradient, and to its clipping.
ADAM = {"lr": 100.0, "adam_eps": 1.0, "weight_decay": 0.0, "clip_grad": 0.2}
TOLERANCE = 0.06


def decisive_weights(module):
    """Rounding must not change a token's experts, so its first channels rank them, and no layer writes there."""
    weights = {name: whole.detach() for name, whole in randomize([module]).items()}
    for name, whole in weights.items():
        if name.endswith("word_embeddings.weight"):
            whole[:, :EXPERTS] = whole[:, :EXPERTS].argsort(1) * 0.25
        elif whole.dim() > 1:
            whole *= 0.25
        if name.endswith(("linear_proj.weight", "linear_fc2.weight")):
            whole[..., :EXPERTS, :] = 0
        elif name.endswith(("linear_proj.bias", "linear_fc2.bias", "router.bias")):
            whole[..., :EXPERTS] = 0
        elif name.endswith("pre_mlp_layernorm.weight"):
            whole[:EXPERTS] = 1
        elif name.endswith("router.weight"):
            whole.mul_(0.03).add_(torch.eye(*whole.shape))
        if name.endswith("norm.weight") and module.config.layernorm_zero_centered_gamma:
            whole -= 1
    weights = {name: whole.bfloat16().float() for name, whole in weights.items()}
    fill(module, weights)
    return {name: whole.requires_grad_() for name, whole in weights.items()}


def packed(batch):
    """Tokens below 8 end a document. The reference reads the mask, and the model the lengths."""
    ends = batch["tokens"] < 8
    document = ends.cumsum(1) - ends.long()
    hidden = (document[:, :, None] != document[:, None]) | torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
    return {**batch, "attention_mask": hidden[:, None], "packed": PackedSeqParams.from_tokens(ends.long(), 1)}


def forward_step(data_iterator, model):
    batch = next(data_iterator)
    inputs = batch["tokens"], batch["position_ids"], None
    output = model(*inputs, labels=batch["labels"], packed_seq_params=batch.get("packed"))
    return output, functools.partial(loss_func, batch["loss_mask"])


def train_step(settings, is_packed=False, rule=contextlib.nullcontext):
    """Checks the gradients against the serial fp32 reference. Returns the loss, the norm, gradients and updates."""
    config = tiny_config(**{**MODEL, **settings})
    use_layout(config)
    module = tiny_gpt(config)
    weights, data = decisive_weights(module), parallel_state.get_group("dp")
    model = [DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), module)]
    optimizer = get_megatron_optimizer(OptimizerConfig(**ADAM, bf16=True, params_dtype=torch.bfloat16), model)
    batches = [packed(batch) if is_packed else batch for batch in micro_batches(data.size, seed=0)]
    reference_step(weights, config, batches, 1.0)
    optimizer.zero_grad()
    with Recorder() as recorder, rule():
        reports = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=[iter(batches[data.rank :])],
            model=model,
            num_microbatches=1,
            seq_length=LENGTH,
            micro_batch_size=MICRO_BATCH,
        )
    assert assert_shards_equal(module, grads_of(weights), main_grad, TOLERANCE)
    results = {f"{name}.grad": param.main_grad.clone() for name, param in module.named_parameters()}
    before = torch.cat([param.detach().float().flatten() for param in module.parameters()])
    with recorder, rule():
        _, norm, _ = optimizer.step()
    assert_hccl_supports(recorder.calls)
    assert norm > 2 * ADAM["clip_grad"]
    results["update"] = torch.cat([param.detach().float().flatten() for param in module.parameters()]) - before
    return mean_losses([sum_reports(reports)])["lm loss"], norm, results


def check_step(wheel, settings, is_packed=False, model=None):
    """Both steps take the settings of `model`."""
    settings = {**settings, **(model or {})}
    plain = {name: value for name, value in settings.items() if name in ("tp", "ep", "etp", *(model or ()))}
    loss, norm, expected = train_step({**plain, "optimization_level": 0}, is_packed)
    with stand_in_npu(wheel) as npu:
        *figures, actual = train_step({**ALL_KERNELS, **settings}, is_packed, VectorCoresOnly)
    assert figures == [pytest.approx(loss, rel=3e-3), pytest.approx(norm, rel=2e-2)]
    for name in expected:
        assert_close(actual[name], expected[name], name, TOLERANCE)
    assert not npu.fallbacks
    return npu.calls


def expected_calls(zero_memory, fuses_grads):
    """For one micro-batch. A layer has four norms, and five dense linears with the shared expert's."""
    again = zero_memory == "level1"  # fc1 and the shared expert run a second time
    per_layer = {
        **{"npu_fusion_attention": 1, "npu_fusion_attention_grad": 1, "npu_rotary_mul": 4},
        **{"npu_rms_norm": 3, "npu_add_rms_norm": 1, "npu_rms_norm_backward": 4},
        **{"npu_swiglu": 2 * GROUPS + 1 + again, "npu_swiglu_backward": GROUPS + 1},
        **{"npu_moe_token_permute": 3 + (zero_memory != "disable"), "npu_moe_token_unpermute": 2},
        "npu_grouped_matmul": (4 + again + 2 * (not fuses_grads)) * GROUPS,
        "npu_grouped_matmul_add_": (2 * GROUPS + 5) * fuses_grads,
    }
    outside = {"npu_rms_norm": 1, "npu_rms_norm_backward": 1, "npu_grouped_matmul_add_": int(fuses_grads)}
    outside |= {"npu_fused_linear_online_max_sum": 1, "npu_fused_cross_entropy_loss_with_max_sum": 1}
    return collections.Counter({name: LAYERS * count for name, count in per_layer.items()}) + collections.Counter(
        outside
    )


@each_wheel
@pytest.mark.parametrize(
    ("zero_memory", "fuses_grads", "is_packed"),
    [("disable", True, False), ("level0", False, True), ("level1", True, True)],
)
def test_a_step_with_overlap_equals_the_plain_one(wheel, zero_memory, fuses_grads, is_packed):
    settings = {**OVERLAP, "moe_zero_memory": zero_memory, **dict.fromkeys(FUSED_GRADS, fuses_grads)}
    for calls in run_on_ranks(2, check_step, wheel, settings, is_packed):
        assert calls.pop("_fused_adamw_") > 0
        assert calls == expected_calls(zero_memory, fuses_grads)


@needs_wheel
@pytest.mark.parametrize(
    "settings",
    [{"tp": 2, "ep": 1, **FUSED_GRADS}, {"tp": 2, "ep": 1, "moe_token_dispatcher_type": "allgather"}],
    ids=["alltoall", "allgather"],
)
def test_a_step_with_tensor_parallelism_equals_the_plain_one(settings):
    for calls in run_on_ranks(2, check_step, VERSIONS[0], settings):
        assert set(calls) >= set().union(*FLAGS.values())


NO_KERNELS = {**dict.fromkeys(FLAGS, False), "moe_grouped_gemm": True}


def step_on_the_vector_cores(settings):
    """Without a reference, which rounding would part from where tokens compete for a capacity."""
    with stand_in_npu():
        config = tiny_config(**{**MODEL, **settings})
        use_layout(config)
        model = DistributedDataParallel(
            config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), tiny_gpt(config)
        )
        optimizer = get_megatron_optimizer(OptimizerConfig(**ADAM, bf16=True, params_dtype=torch.bfloat16), [model])
        batches = micro_batches(2, seed=0)
        with VectorCoresOnly(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            sizes = {"num_microbatches": 2, "seq_length": LENGTH, "micro_batch_size": MICRO_BATCH}
            get_forward_backward_func()(
                forward_step_func=forward_step, data_iterator=[iter(batches)], model=[model], **sizes
            )
            return optimizer.step()[0]


@needs_wheel
@pytest.mark.parametrize("kernels", [ALL_KERNELS, NO_KERNELS], ids=["flags", "no flags"])
@pytest.mark.parametrize(
    "settings",
    [
        {**OVERLAP, **FUSED_GRADS, "moe_router_dtype": "fp32"},
        {"ep": 1, "moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True, **MLA, **MTP},
        {"moe_token_dispatcher_type": "allgather", "moe_router_num_groups": 4, "moe_router_group_topk": 2},
        {"moe_expert_capacity_factor": 0.8, "moe_router_load_balancing_type": "seq_aux_loss", "tp": 2, "ep": 1},
        {"moe_expert_capacity_factor": 1.2, "moe_pad_expert_input_to_capacity": True, "loss_compute_mode": "chunk"},
        {"moe_grouped_gemm": False, "optimization_level": 0},
    ],
    ids=["overlap", "DeepSeek", "allgather", "dropped tokens", "padded", "level 0"],
)
def test_nothing_of_a_step_runs_on_the_ai_cpu_or_the_host(kernels, settings):
    assert run_on_ranks(2, step_on_the_vector_cores, {**kernels, **settings}) == [True, True]


def scanning_in_int64():
    def scanning(self, counts, device, padded_to=None):
        self.device, self.size, self.ends = device, len(counts), counts.cumsum(0).int()

    return mock.patch.object(RowGroups, "__init__", scanning)


def step_with_an_int64_scan():
    with scanning_in_int64(), pytest.raises(SlowOpError, match=r"cumsum .* AI CPU"):
        step_on_the_vector_cores({**ALL_KERNELS, "ep": 1})


@needs_wheel
def test_one_int64_scan_fails_such_a_step():
    run_on_ranks(1, step_with_an_int64_scan)


def kernels_of(settings):
    config = tiny_config(**{**MOE, "moe_grouped_gemm": False, "gradient_accumulation_fusion": False, **settings})
    use_layout(config)
    (batch,) = micro_batches(1, seed=0)
    with stand_in_npu() as npu:
        forward_step(iter([batch]), tiny_gpt(config))[0].sum().backward()
    return set(npu.calls)


@needs_wheel
def test_each_flag_selects_its_kernels_and_level_0_none():
    for flag, kernels in FLAGS.items():
        assert run_on_ranks(1, kernels_of, {flag: True, "optimization_level": 1}) == [kernels]
    assert run_on_ranks(1, kernels_of, {**ALL_KERNELS, "optimization_level": 0}) == [set()]


def check_layer_on_npu(settings, **options):
    with stand_in_npu() as npu:
        check_layer({**ALL_KERNELS, **settings}, **options)
    return {op for op, _ in npu.fallbacks}, npu.calls["npu_moe_token_permute"]


@needs_wheel
@pytest.mark.parametrize(
    ("settings", "options", "is_uneven"),
    [
        ({"moe_alltoall_overlap_comm": True, "moe_overlap_groups": 5}, {"lengths": (7, 3), "in_flight": 2}, False),
        ({"moe_alltoall_overlap_comm": True, "moe_overlap_groups": 3}, {"starved": (2, 3)}, False),
        ({"moe_expert_capacity_factor": 0.7}, {"lengths": (8,)}, True),
        ({"moe_token_dispatcher_type": "allgather"}, {"lengths": (5, 3)}, True),
    ],
    ids=["groups-within-experts", "a-rank-without-rows", "dropped-tokens", "allgather"],
)
def test_a_layer_is_exact_in_fp32_on_awkward_routings(settings, options, is_uneven):
    for fallbacks, permutations in run_on_ranks(2, check_layer_on_npu, {"ep": 2, **settings}, **options):
        assert fallbacks == ({"The token permutation"} if is_uneven else set())
        assert bool(permutations) != is_uneven


def costs_on_npu(settings):
    with stand_in_npu(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a capacity passes Ascend's permutation by
        return costs.of_a_pass(torch.bfloat16, settings)


@needs_wheel
def test_a_layer_takes_at_most_45_launches_whatever_the_number_of_experts():
    few, many = (run_on_ranks(1, costs_on_npu, {"num_moe_experts": n})[0] for n in (4, 128))
    assert few.launches == many.launches and len(few.launches) <= 45


@needs_wheel
@pytest.mark.parametrize("name", costs.SYNCS)
def test_host_syncs(name):
    world, settings, syncs = costs.SYNCS[name]
    assert [len(counts.syncs) for counts in run_on_ranks(world, costs_on_npu, settings)] == [syncs] * world
