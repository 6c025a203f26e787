"""The distributed optimizer gives the serial model's gradients, norm and weights, in less memory."""

import math

import pytest
import torch
import torch.distributed as dist

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import finalize_model_grads
from megatron_npu.core.distributed.flat_buffer import Bucket
from megatron_npu.core.parameters.sharding import sharding_of
from tests.core.optimizer.helpers import DISTRIBUTED, EMA, OVERLAPPED, Trainer, bare, wrap
from tests.equivalence import ADAM, micro_batches, reference_optimizer, reference_step
from tests.launcher import run_on_ranks
from tests.models import (
    GRADIENT_TOLERANCE,
    MOE,
    OVERLAP,
    WEIGHT_TOLERANCE,
    assert_figures_close,
    assert_shards_equal,
    grads_of,
    tiny_config,
    use_layout,
    widened,
)

SHARED = {"n_shared_experts": 2, "moe_shared_expert_overlap": True}


def whole_grad(model, param):
    """Joins the ranges that the replicas own."""
    chunk = next(chunk for chunk in model if any(param is own for own in chunk.parameters()))
    group, owned = sharding_of(param).data_group, chunk.owned_grad(param)
    parts = [None] * group.size
    dist.all_gather_object(parts, owned.tolist(), group.handle)
    return torch.tensor([value for part in parts for value in part]).view(param.shape)


def check_against_serial(settings, steps=2):
    trainer = Trainer({**MOE, **settings})
    weights = widened(trainer.initial_weights)
    trained, plain = reference_optimizer(weights)
    for step in range(steps):
        plain.zero_grad()
        reference_step(weights, trainer.config, micro_batches(4, seed=step), 1.0)
        trainer.backward(step)
        for module in trainer.modules if step == 0 else ():
            assert assert_shards_equal(module, grads_of(weights), lambda param: whole_grad(trainer.model, param))
        norm = torch.nn.utils.clip_grad_norm_(trained, ADAM["clip_grad"]).item()
        plain.step()
        succeeded, our_norm, _ = trainer.optimizer.step()
        assert succeeded and norm > ADAM["clip_grad"]
        assert_figures_close({"grad norm": our_norm}, {"grad norm": norm}, GRADIENT_TOLERANCE)
    for chunk, module in zip(trainer.model, trainer.modules, strict=True):
        chunk.finish_param_sync()
        assert_shards_equal(module, weights, torch.Tensor.detach, WEIGHT_TOLERANCE)
    tied = (module.shared_embedding_or_output_weight() for module in trainer.modules)
    return next(weight.tolist() for weight in tied if weight is not None)


@pytest.mark.parametrize(
    ("world", "settings"),
    [
        (2, DISTRIBUTED),
        (4, DISTRIBUTED),
        (4, {"ep": 2, **OVERLAP, **SHARED, **OVERLAPPED}),
        (4, {"ep": 4, **DISTRIBUTED}),
        (4, {"tp": 2, "ep": 2, **DISTRIBUTED}),
        (4, {"tp": 2, "etp": 1, "moe_grouped_gemm": False, "swap_optimizer": True, **OVERLAPPED}),
    ],
    ids=["dp2", "dp4", "ep2", "ep4", "tp2-ep2", "tp2-etp1"],
)
def test_gradients_norm_and_weights_are_the_serial_ones(world, settings):
    run_on_ranks(world, check_against_serial, settings)


@pytest.mark.parametrize("settings", [DISTRIBUTED, {"vpp": 2, "num_layers": 4, **OVERLAPPED}], ids=["plain", "virtual"])
def test_tied_embeddings_stay_bit_equal_across_stages(settings):
    first, *others = run_on_ranks(4, check_against_serial, {"pp": 2, **settings}, steps=5)
    assert all(other == first for other in others)


class LateGather:
    """Spoils the weights of other ranks until it is waited for, so that a read before then cannot go unnoticed."""

    def __init__(self, bucket, log):
        self.bucket, self.log, self.gathered = bucket, log, Bucket.start_gather(bucket).wait().clone()
        bucket.weights.fill_(math.nan)

    def wait(self):
        self.log.append("wait")
        self.bucket.weights.copy_(self.gathered)


def check_late_gathers():
    settings = {**MOE, **OVERLAP, **SHARED, **OVERLAPPED, "ep": 2, "bucket_size": 1}
    prompt, late, log = Trainer({**settings, "overlap_param_gather": False}), Trainer(settings), []
    (model,) = late.model
    for bucket in model.buckets:
        bucket.start_gather = lambda bucket=bucket: LateGather(bucket, log)
    late.modules[0].decoder.layers[0].register_forward_hook(lambda *_: log.append("layer"))
    assert late.train(range(2)) == prompt.train(range(2))
    assert "wait" in log[log.index("layer", log.index("wait")) :], "nothing travelled while the first layer ran"
    for read in (model.state_dict, model.sharded_state_dict, late.optimizer.state_dict):
        assert any(param.isnan().any() for param in model.parameters())
        read()
        assert all(map(torch.equal, model.parameters(), prompt.model[0].parameters()))
        model.start_param_sync()


def test_whatever_reads_a_weight_waits_for_its_gather():
    run_on_ranks(4, check_late_gathers)


def check_memory_savers():
    results = []
    for saver in ({}, {"reuse_fp32_param": True}, {"swap_optimizer": True, "swap_optimizer_times": 5}):
        trainer = Trainer({**MOE, **OVERLAPPED, "bf16": True, **saver})
        results.append((trainer.train(range(3)), trainer.weights().tolist()))
    assert results[0] == results[1] == results[2]


def test_reuse_and_swap_change_no_bit():
    run_on_ranks(2, check_memory_savers)


def bytes_per_element(**settings):
    use_layout(tiny_config())
    params, optimizer = bare([torch.ones(64, 64).bfloat16()] * 16, bf16=True, **settings)
    held = [value for state in optimizer._states for value in (*vars(state).values(), *state.flats.values())]
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in held if torch.is_tensor(t)}
    for model_tensor in (params[0], params[0].main_grad):
        del sizes[model_tensor.untyped_storage().data_ptr()]
    return sum(sizes.values()) / 2**16


@pytest.mark.parametrize("world", [1, 2, 4])
def test_optimizer_bytes_fall_with_the_number_of_replicas(world):
    assert run_on_ranks(world, bytes_per_element) == [12] * world
    assert run_on_ranks(world, bytes_per_element, **DISTRIBUTED) == [12 / world] * world
    reused = run_on_ranks(world, bytes_per_element, reuse_fp32_param=True, **DISTRIBUTED)
    assert reused == pytest.approx([10.125 / world] * world, abs=1e-3)


def check_fp16():
    norms = Trainer(DISTRIBUTED).train([0])
    trainer = Trainer({**DISTRIBUTED, "fp16": True, "initial_loss_scale": 1024, "hysteresis": 1})
    before = trainer.weights()
    trainer.backward(0)
    if dist.get_rank() == 1:
        max(map(trainer.model[0].owned_grad, trainer.model[0].parameters()), key=len)[0] = math.inf
    assert trainer.optimizer.step() == (False, None, None) and trainer.optimizer.get_loss_scale() == 512
    assert torch.equal(trainer.weights(), before)
    assert trainer.train([0]) == pytest.approx(norms, rel=0.02)


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    run_on_ranks(2, check_fp16)


def check_ema_weights():
    trainer = Trainer({**OVERLAPPED, **EMA})
    initial = trainer.weights()
    trainer.train([0])
    trained = trainer.weights()
    with trainer.optimizer.ema_weights():
        torch.testing.assert_close(trainer.weights(), initial * 2 / 11 + trained * 9 / 11)
    assert torch.equal(trainer.weights(), trained)


def test_all_ranks_see_the_whole_average():
    run_on_ranks(2, check_ema_weights)


def check_stage_without_parameters():
    use_layout(tiny_config(pp=2))
    has_params = parallel_state.is_pipeline_last_stage()
    model, optimizer = wrap(torch.nn.Linear(4, 1, bias=False) if has_params else torch.nn.Identity(), **OVERLAPPED)
    model(torch.ones(4, requires_grad=True)).sum().backward()
    finalize_model_grads([model])
    assert optimizer.step() == (True, 2, None)
    assert optimizer.sharded_state_dict(model.sharded_state_dict())["step"] == 1
    if has_params:
        with pytest.raises(ValueError, match="already scattered"):
            model(torch.ones(4)).sum().backward()


def test_a_stage_may_have_no_parameters():
    run_on_ranks(4, check_stage_without_parameters)
