"""Muon's update is that of whole logical matrices, however they are cut."""

import math
import zlib
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.distributed import DistributedDataParallel
from megatron_npu.core.lora import LoraConfig, apply_lora
from megatron_npu.core.ops.counting import counted
from megatron_npu.core.ops.muon import orthogonalized, polynomials_of
from megatron_npu.core.optimizer import get_megatron_optimizer, muon
from megatron_npu.core.parameters.sharding import describe, set_sharding
from megatron_npu.core.runtime import collectives
from megatron_npu.errors import CheckpointError, ConfigError
from tests.core.optimizer.helpers import DISTRIBUTED, EMA, OVERLAPPED, Trainer, _configs, bare, wrap
from tests.core.optimizer.muon_reference import Reference, direction
from tests.core.optimizer.test_resume import REUSE, SEQUENTIAL, SWAP, stored
from tests.counting import watching
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, assert_close, named_shards, randomize, tiny_config, tiny_gpt, use_layout

MUON = {"optimizer": "muon", "muon_fp32_matmul_prec": "highest"}
SHARED = {"moe_shared_expert_intermediate_size": 8, "moe_layer_freq": [0, 1]}
LORA = LoraConfig(lora_target_modules=["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"], lora_r=4)


class Rig:
    """A GPT whose gradients are set, not computed, so that every layout has the very same ones."""

    def __init__(self, settings, lora=None, **model_options):
        self.config, ddp_config, self.options = _configs({**MUON, **settings})
        use_layout(self.config)
        self.module = tiny_gpt(self.config, **model_options)
        if lora:
            apply_lora(self.module, lora)
        weights = randomize([self.module])
        self.initial = {name: whole.detach() for name, whole in weights.items() if not lora or ".lora." in name}
        self.model = DistributedDataParallel(self.config, ddp_config, self.module)
        self.optimizer = get_megatron_optimizer(self.options, [self.model])

    def set_gradients(self, step):
        """As a reduction leaves them: what a rank does not own is not a number."""
        grads = {
            name: torch.randn(x.shape, generator=torch.Generator().manual_seed(step + 1 + zlib.crc32(name.encode())))
            for name, x in self.initial.items()
        }
        self.optimizer.zero_grad()
        for name, param, record in named_shards(self.module):
            for box in record.boxes if param.requires_grad else ():
                box.view(param.main_grad).copy_(grads[name][box.region])
        for bucket in self.model.buckets:
            bucket.grads[: bucket.owned.start] = bucket.grads[bucket.owned.stop :] = math.nan
        return grads

    def assert_moved_to(self, expected, tolerance=1e-4):
        """Relative to the largest change of each tensor."""
        self.model.finish_param_sync()
        for name, param, record in named_shards(self.module):
            for box in record.boxes if param.requires_grad else ():
                change = (expected[name] - self.initial[name]).abs().max()
                assert_close(box.view(param).double(), expected[name][box.region], name, tolerance, change)


def check_steps(settings, most=muon._MOST_AT_ONCE, **options):
    with mock.patch.object(muon, "_MOST_AT_ONCE", most):
        rig = Rig(settings, **options)
    reference = Reference(rig.initial, rig.config, rig.options)
    for step in range(2):
        norm = reference.step(rig.set_gradients(step))
        assert rig.optimizer.step() == (True, pytest.approx(norm, rel=1e-5), None)
        rig.assert_moved_to(reference.weights)


def case(name, world, settings, *marks, **options):
    return pytest.param(world, settings, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("world", "settings", "options"),
    [
        case("serial", 1, {**MOE, **SHARED}, position_embedding_type="learned_absolute"),
        case("biases", 1, {"gated_linear_unit": False, "add_bias_linear": True, "muon_scale_mode": "unit_rms_norm"}),
        case("expert-biases", 2, {**MOE, "tp": 2, "add_bias_linear": True}),
        case("tp", 2, {**MOE, **SHARED, "tp": 2, "muon_nesterov": True, "muon_scale_mode": "shape_scaling"}),
        case("ep", 2, {**MOE, "ep": 2, "muon_split_qkv": False, "muon_num_ns_steps": 3, "muon_momentum": 0.5}),
        case("dp3", 3, {**MOE, **DISTRIBUTED, "muon_coefficient_type": "simple", "muon_extra_scale_factor": 0.2}),
        case("replicas", 4, {**MOE, **SHARED, "tp": 2, "num_moe_experts": 6, "moe_ffn_hidden_size": 6}),
        case("small-rounds", 4, {**MOE, "tp": 2, **OVERLAPPED, **SWAP}, most=200),
        case("tp-ep-edp", 4, {**MOE, **SEQUENTIAL, "tp": 2, "etp": 1, "ep": 2, **DISTRIBUTED}),
        case("pp-etp", 4, {**MOE, **SEQUENTIAL, "pp": 2, "etp": 2, **DISTRIBUTED, **EMA}),
        case("gates", 2, {"tp": 2, "attention_output_gate": True, "num_attention_heads": 8, "num_query_groups": 4}),
        case("latent", 4, {**MLA, "tp": 2, "mla_mm_split": True, **OVERLAPPED}),
        case("lora", 4, {**MOE, **SHARED, "tp": 2, **DISTRIBUTED}, lora=LORA),
        case("lora-sequential", 2, {**MOE, **SEQUENTIAL, "tp": 2}, pytest.mark.slow, lora=LORA),
        case("cp-latent", 4, {**MLA, **MOE, "cp": 2, "ep": 2, **OVERLAPPED}, pytest.mark.slow, most=100),
        case("everything", 8, {**MOE, **SHARED, "tp": 2, "ep": 2, **OVERLAPPED}, pytest.mark.slow, most=500),
    ],
)
def test_the_same_gradients_give_the_update_of_whole_matrices(world, settings, options):
    run_on_ranks(world, check_steps, settings, **options)


def steps_beside_torch(precision):
    use_layout(tiny_config())
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in ((48, 128), (160, 64))]
    alike = {"muon_coefficient_type": "simple", "muon_nesterov": True, "muon_extra_scale_factor": 0.2, "clip_grad": 0}
    ours, optimizer = bare(values, optimizer="muon", muon_fp32_matmul_prec=precision, **alike)
    theirs = [torch.nn.Parameter(value.clone()) for value in values]
    oracle = torch.optim.Muon(theirs, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            other.grad = own.main_grad.normal_(generator=generator).clone()
        optimizer.step()
        oracle.step()
    return [((x - y).norm() / (y - value).norm()).item() for x, y, value in zip(ours, theirs, values, strict=True)]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_it_agrees_with_torchs_muon():
    medium, highest = (run_on_ranks(1, steps_beside_torch, precision)[0] for precision in ("medium", "highest"))
    assert max(medium + highest) < 0.02 and medium != highest


@given(st.integers(1, 12), st.integers(1, 12), st.integers(5, 12), st.integers(0, 2**31))
def test_any_number_of_iterations_from_five_brings_singular_values_near_one(rows, columns, steps, seed):
    noise = torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    left, values, right = torch.linalg.svd(noise, full_matrices=False)
    batch = torch.stack([left * values.clamp(min=0.1 * values[0]) @ right, torch.zeros(rows, columns)])
    result = orthogonalized(batch, polynomials_of("quintic", steps), 1.0)
    assert torch.linalg.matrix_norm(result[0] - left @ right, 2) < 0.05 and not result[1].any()


def check_records():
    """A layer of the user's own, which says what its matrices are."""
    use_layout(tiny_config(tp=2))
    fused = (("query", 2), ("gate", 2), ("query", 2), ("gate", 2), ("key", 1))
    records = {
        "fused": describe((18, 12), 0, matrices=fused),
        "halves": describe((6, 8), 1, 2),
        "convolution": describe((6, 4), 0, matrices=()),
        "expert_bias": describe((6,), is_expert=True).stacked(0, 1),
    }
    shapes = {"fused": (18, 12), "halves": (6, 8), "convolution": (6, 4), "expert_bias": (1, 6)}
    module = torch.nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})
    module["table"] = torch.nn.Embedding(5, 4)
    for name, record in records.items():
        set_sharding(module[name], record)
    _, optimizer = wrap(module, **MUON, tp=2, clip_grad=0)
    assert optimizer.muon.params == {module["fused"], module["halves"]}
    kinds = {"fused": torch.tensor([0, 0, 1, 1, 0, 0, 1, 1, 2] * 4), "halves": torch.zeros(6)}
    grads = {name: torch.randn(records[name].global_shape, generator=torch.manual_seed(0)) for name in kinds}
    for name in kinds:
        for box in records[name].boxes:
            box.view(module[name].main_grad).copy_(grads[name][box.region])
    optimizer.step()
    for name, kind in kinds.items():
        expected = torch.zeros_like(grads[name])
        for rows in (kind == each for each in kind.unique()):
            expected[rows] = -0.01 * direction(grads[name][rows], optimizer.config)
        for box in records[name].boxes:
            assert_close(box.view(module[name]), expected[box.region], name, 1e-4)

    uneven = torch.nn.ParameterDict({"weight": torch.zeros(3, 4)})
    set_sharding(uneven["weight"], describe((3, 4), 0, matrices=(("query", 4), ("key", 2))))
    with pytest.raises(ConfigError, match=r"cannot join the matrices of weight: .* equal shares"):
        wrap(uneven, **MUON, tp=2)


def test_a_record_says_what_the_matrices_are():
    run_on_ranks(2, check_records)


def check_blockwise():
    rig = Rig({"tp": 2, "muon_tp_mode": "blockwise", "weight_decay": 0.0})
    rig.set_gradients(0)
    weight = rig.module.decoder.layers[0].mlp.linear_fc1.weight
    before, halves = weight.detach().clone(), weight.main_grad.clone().chunk(2)
    rig.optimizer.step()
    assert_close(before - weight, 0.01 * torch.cat([direction(half, rig.options) for half in halves]), "blocks", 1e-4)


def test_blockwise_takes_each_share_alone():
    run_on_ranks(2, check_blockwise)


def costs_of(settings, most=muon._MOST_AT_ONCE):
    with mock.patch.object(muon, "_MOST_AT_ONCE", most):
        rig = Rig({**MOE, **settings})
    rig.set_gradients(0)
    done = []

    def counting(matrices, polynomials, scale):
        short, long = sorted(matrices.shape[1:])
        done.append(len(polynomials) * len(matrices) * (4 * short * short * long + 2 * short**3))
        return orthogonalized(matrices, polynomials, scale)

    with counted() as counts:
        rig.optimizer.step()
    rig.set_gradients(1)
    with mock.patch.object(muon, "orthogonalized", counting), watching() as activity:
        rig.optimizer.muon.transform_matrices_()
    assert rig.optimizer.muon.cost().flops == sum(done)
    return counts, sum(done), rig.optimizer.held_bytes()[0], max(activity.allocations)


def test_launches_do_not_grow_with_the_experts():
    few, many = (run_on_ranks(1, costs_of, {"num_moe_experts": count})[0][0] for count in (12, 28))
    assert sorted(few.launches) == sorted(many.launches) and len(many.syncs) == 1
    # Five batches: queries and the output projection; keys and values; the router; gate and up; down.
    assert many.launches.count("bmm") + many.launches.count("baddbmm") == 5 * 5 * 3


def test_ranks_divide_the_state_and_the_iterations_within_bounded_memory():
    ((_, flops, state, largest),) = run_on_ranks(1, costs_of, {"num_moe_experts": 16})
    parts = run_on_ranks(4, costs_of, {"num_moe_experts": 16, "tp": 2, **DISTRIBUTED}, 512)
    assert sum(part[1] for part in parts) == flops and max(part[1] for part in parts) < 1.2 * flops / 4
    assert sum(part[1] for part in run_on_ranks(2, costs_of, {"num_moe_experts": 16})) == flops
    assert max(part[2] for part in parts) < 1.5 * state / 4
    assert max(part[3] for part in parts) <= 4 * 512 < largest / 10


def check_skipped_steps():
    rig = Rig({**MOE, **DISTRIBUTED})
    rig.set_gradients(5)
    assert not rig.optimizer.step(norm_limit=1.0)[0]
    rig.set_gradients(6)
    if collectives.world().rank == 1:
        rig.model.buckets[0].grads.fill_(math.inf)
    assert not rig.optimizer.step()[0]
    reference = Reference(rig.initial, rig.config, rig.options)
    reference.step(rig.set_gradients(0))
    rig.optimizer.step()
    rig.assert_moved_to(reference.weights)


def test_a_skipped_step_leaves_no_trace():
    run_on_ranks(2, check_skipped_steps)


def check_memory_savers():
    def change(**settings):
        start = [torch.randn(40, 24, generator=torch.manual_seed(n)).bfloat16() for n in range(3)]
        params, optimizer = bare(start, optimizer="muon", bf16=True, muon_nesterov=True, **DISTRIBUTED, **settings)
        for step in range(3):
            for index, param in enumerate(params):
                param.main_grad.copy_(torch.randn(40, 24, generator=torch.manual_seed(10 * step + index + 5)))
            optimizer.step()
        masters = torch.cat([state["fp32_param"].flatten() for state in optimizer.state_dict()["state"].values()])
        return masters, torch.stack(params).detach(), torch.stack(start), optimizer.held_bytes()

    use_layout(tiny_config())
    masters, weights, start, (size, _) = change()
    owned = size // 8
    assert owned == 1472 and not torch.equal(weights, start)  # half of the buffer
    for settings, sizes in ((SWAP, (0, size)), ({"reuse_fp32_param": True}, (6.125 * owned, 0))):
        found = change(**settings)
        assert torch.equal(found[0], masters) and torch.equal(found[1], weights) and found[3] == sizes
    rounded = change(o2_optimizer=True, o2_gradient=True)
    assert rounded[3] == (6 * owned, 0) and 0 < (rounded[0] - masters).abs().max() < 0.05 * 0.03 * 4


def test_memory_savers_change_no_bit_or_only_round():
    run_on_ranks(2, check_memory_savers)


def two_steps_apart(settings, folder, is_resumed):
    trainer = Trainer({**MOE, **MUON, **settings}, seed=int(is_resumed))
    if is_resumed:
        trainer.load(folder / "first")
    else:
        trainer.train([0])
        trainer.save(folder / "first")
    norms = trainer.train([1])
    trainer.save(folder / ("resumed" if is_resumed else "unbroken"))
    return norms


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ((4, {"tp": 2, **OVERLAPPED}), (2, {"ep": 2, **SEQUENTIAL})),
        pytest.param((1, {}), (4, {"pp": 2, **DISTRIBUTED, **SWAP}), marks=pytest.mark.slow),
        pytest.param((2, {**OVERLAPPED, **REUSE}), (2, {**DISTRIBUTED, "bf16": True}), marks=pytest.mark.slow),
    ],
)
def test_another_layout_resumes_to_the_same_step(before, after, tmp_path):
    norms = run_on_ranks(before[0], two_steps_apart, before[1], tmp_path, False)[0]
    assert run_on_ranks(after[0], two_steps_apart, after[1], tmp_path, True)[0] == pytest.approx(norms, rel=1e-5)
    first, unbroken, resumed = (stored(tmp_path / name) for name in ("first", "unbroken", "resumed"))
    assert first["optimizer.state.muon_momentum.decoder.layers.1.mlp.experts.experts.linear_fc1.weight"].shape[0] == 4
    assert "optimizer.state.exp_avg_sq.embedding.word_embeddings.weight" in first
    assert not [key for key in first if "exp_avg" in key and "linear" in key]
    for key, whole in unbroken.items():
        # Real gradients lack full rank, and there the iterations magnify rounding up to 500 times.
        tolerance = 1e-4 if "moment" in key or "exp_avg" in key else 5e-3
        assert_close(resumed[key].float(), whole.float(), key, tolerance, (whole - first[key]).abs().max())


def check_foreign_state():
    use_layout(tiny_config())
    optimizers = [bare([torch.ones(4, 4)], optimizer=name)[1] for name in ("muon", "adam", "sgd")]
    for source, target in ((0, 1), (1, 0), (0, 2), (2, 0)):
        with pytest.raises(CheckpointError, match=r"saved with --optimizer .* cannot go on from it"):
            optimizers[target].load_state_dict(optimizers[source].state_dict())


def test_the_state_of_another_rule_is_refused():
    run_on_ranks(1, check_foreign_state)
