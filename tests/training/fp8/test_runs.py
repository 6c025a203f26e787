"""`pretrain` in MXFP8: on any layout, across saves, and on stand-ins for the kernels of an Ascend 950."""

import contextlib
import functools
import io
import math
from unittest import mock

import pytest
import torch

from megatron_npu.core import device
from megatron_npu.core.ops.mxfp8 import MXGroupedProducts
from megatron_npu.core.ops.weight_gradients import WeightGradientQueue
from megatron_npu.core.tensor_parallel.fp8 import quantized_layers
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from megatron_npu.tools.doctor.mxfp8 import MXFP8_CASES
from megatron_npu.tools.plan.launch import Launch
from megatron_npu.tools.verify.compare import compare
from megatron_npu.tools.verify.record import record_training, start_amid_training, start_engine
from megatron_npu.training.training import train
from tests.core.ops.npu import kernels, mx_kernels
from tests.core.ops.npu.harness import needs, stand_in_npu
from tests.core.ops.npu.wheel import VERSIONS
from tests.launcher import run_on_ranks
from tests.tools.plan.launches import command, plan, recorded_launch
from tests.training.checkpointing.runs import metrics
from tests.training.commands import EP, FAST, MOE, OVERLAP, TP, figures, pretrain_on, refusal_on
from tests.training.fp8.test_layers import counting_weights
from tests.training.health.test_spikes import harm_at_step_13, run_with_spikes

FP8 = "--fp8-format e4m3 --fp8-recipe mxfp8"
WIDE = f"{MOE} --hidden-size 64 --kv-channels 32 --moe-ffn-hidden-size 64 --n-shared-experts 1 --global-batch-size 4"
LATENT = """--multi-latent-attention --num-query-groups 4 --q-lora-rank 24 --kv-lora-rank 16 --qk-head-dim 32
    --qk-pos-emb-head-dim 32 --v-head-dim 32 --mtp-num-layers 1 --first-k-dense-replace 1 --ffn-hidden-size 64"""
LORA = "--lora-target-modules linear_qkv linear_fc1 linear_fc2 --lora-r 4"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
SHARDED = "--use-distributed-optimizer"
GATHER = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 2000"
PIECES = f"{EP} {OVERLAP} --moe-overlap-groups 2"


def launch_of(flags):
    return Launch(tuple(flags.split()))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.cache
def recorded(world_size, flags):
    return run_on_ranks(world_size, record_training, launch_of(f"{WIDE} --train-iters 1 {flags}"), start_amid_training)


def errors(records, serial, kind):
    return {finding.name: finding.error for finding in compare(records, serial) if finding.kind == kind}


@pytest.mark.parametrize(
    ("world_size", "model", "layout"),
    [
        (2, "", f"{PIECES} {FAST} --moe-zero-memory level1 {GATHER}"),
        slow(2, LATENT, f"{TP} --moe-grouped-gemm --mla-mm-split {FULL}"),
        slow(2, "", f"{EP} {FAST}"),
        slow(2, "", f"{TP} --use-ascend-mc2 --moe-token-dispatcher-type allgather"),
        slow(2, "", f"--context-parallel-size 2 {PIECES} --moe-zero-memory level0 --moe-overlap-groups 5"),
        slow(4, LATENT, f"--pipeline-model-parallel-size 2 {PIECES} {SHARDED} --recompute-mla-up-proj"),
        slow(4, LORA, f"{TP} {PIECES}"),
        slow(2, "--num-layers 4 --first-last-layers-bf16 --no-use-gmm-fp8", "--pipeline-model-parallel-size 2"),
        slow(2, "--no-fp8-wgrad", f"{PIECES} {FAST}"),
    ],
    ids=range(9),
)
def test_a_layout_gives_one_ranks_step_within_the_quantisations_error(world_size, model, layout):
    (serial,), records = recorded(1, f"{FP8} {model}"), recorded(world_size, f"{FP8} {model} {layout}")
    found, quantisation = errors(records, serial, "gradient"), errors(recorded(1, model), serial, "gradient")
    assert records[-1].steps[0].figures["lm loss"] == pytest.approx(serial.steps[0].figures["lm loss"], rel=1e-4)
    assert max(quantisation.values()) > 0.02
    assert not {name: error for name, error in found.items() if error > max(quantisation[name], 0.01)}


def deferred_gradients():
    engine, results = start_engine(launch_of(f"{WIDE} {FP8} {FAST}")), []
    (model,), tokens = engine.model, torch.arange(32).view(2, 16)
    for queue in (None, WeightGradientQueue()):
        engine.optimizer.zero_grad()
        with contextlib.nullcontext() if queue is None else queue.collecting():
            model(tokens, None, None, labels=tokens).sum().backward()
        if queue is not None:
            assert len(queue) >= 12
            queue.run_all()
        results.append(torch.cat([buffer.grads for buffer in model.flat_buffers]))
    return torch.equal(*results)


def test_deferred_weight_gradients_are_the_same():
    assert run_on_ranks(1, deferred_gradients) == [True]


def quantised_per_step(flags):
    engine = start_engine(launch_of(flags))
    (model,) = engine.model
    elements = sum(weight.numel() for layer in quantized_layers(model) for weight in layer.parameters(False))
    with counting_weights(model) as sizes:
        for _ in range(2):
            engine.train_step()
    return sum(sizes) / elements / 2, elements


def test_each_weight_is_quantised_once_a_step_along_each_axis_and_plan_counts_the_copies(capsys):
    flags = f"{MOE} {FP8} {PIECES} {FULL} {GATHER}"
    times, (elements, _) = zip(*run_on_ranks(2, quantised_per_step, flags), strict=True)
    assert times == (2, 2)
    assert run_on_ranks(1, quantised_per_step, f"{MOE} {FP8} {FAST} --fp8-requantize-weights")[0][0] == 2 * 4
    kept, none = (plan(capsys, f"{flags} --fp8-{how}") for how in ("reuse-quantized-weight", "requantize-weights"))
    extra = kept["peak_bytes_per_rank"] - none["peak_bytes_per_rank"]
    assert extra == kept["stages"][0]["quantized_weights_bytes"] == 2 * elements * 33 / 32
    assert not kept["ignored_flags"]


@pytest.mark.parametrize(
    "flags",
    [
        f"{GATHER} --bf16 --optimizer-selection fused_ema_adamw --ema-decay 0.5 --eval-ema --iterations-to-skip 3",
        slow(f"{SHARDED} --bf16 --reuse-fp32-param"),
        slow("--fp16 --initial-loss-scale 1048576 --hysteresis 1 --train-iters 8"),
    ],
    ids=range(3),
)
def test_kept_copies_are_never_stale(flags):
    flags = f"{MOE} {FP8} {FAST} --num-layers 1 --train-iters 4 --eval-iters 1 --eval-interval 2 {flags}"
    kept, anew = pretrain_on(2, flags), pretrain_on(2, f"{flags} --fp8-requantize-weights")
    assert str(figures(kept)) == str(figures(anew))  # an overflow's norm is not equal to itself
    assert kept.splitlines()[-2:] == anew.splitlines()[-2:]  # the final validation and test
    assert "emulated, which is exact" in kept and "once a step" in kept and "no effect" not in kept


@pytest.mark.slow
def test_kept_copies_do_not_outlive_a_rollback(tmp_path):
    flags = f"{MOE} {FP8} {FAST} {GATHER} --num-layers 1 --train-iters 16"
    guarded = f"{flags} --on-spike rollback --spike-patience 2 --save-interval 1 --save {tmp_path}/guarded"
    log, error = run_with_spikes(guarded, [], functools.partial(harm_at_step_13, None))
    assert error is None and "back at iteration 12" in log
    pretrain_on(2, f"{flags} --fp8-requantize-weights --iterations-to-skip 13 14 15 --save {tmp_path}/listed")
    assert metrics(tmp_path / "guarded" / "metrics.jsonl")[-1] == metrics(tmp_path / "listed" / "metrics.jsonl")[-1]


def starving(module, inputs, output):
    """Expert 3 gets no token, and expert 2 a single one."""
    chosen = torch.zeros_like(output[1])
    chosen[:, 0] = chosen[1:, 1] = chosen[0, 2] = True
    return module.gating(inputs[0]).flatten(0, -2).softmax(-1) * chosen, chosen


def train_starved(flags):
    engine = start_engine(launch_of(flags))
    layers = [module for module in engine.model[0].modules() if isinstance(module, MoELayer)]
    for layer in layers:
        layer.router.register_forward_hook(starving)
    with contextlib.redirect_stdout(io.StringIO()) as log:
        train(engine)
    with engine.model[0].no_sync():  # so that each rank has whole gradients
        engine.optimizer.zero_grad()
        engine.model[0](tokens := torch.arange(16)[None], None, None, labels=tokens).sum().backward()
    for weight in (weight for layer in layers for weight in layer.experts.parameters()):
        assert weight.main_grad.view(4, -1).any(1).tolist() == [True, True, True, False]
    return log.getvalue()


def test_starved_experts_with_each_overlap_and_a_resume(tmp_path):
    def run(more):
        flags = f"{MOE} {FP8} {FAST} {SHARDED} --num-layers 1 --global-batch-size 4 --ddp-bucket-size 2000 {more}"
        return figures("".join(run_on_ranks(2, train_starved, flags)))

    unbroken = run("")
    assert len(unbroken) >= 20 and all(map(math.isfinite, unbroken.values()))
    for overlaps in ("--overlap-grad-reduce", "--overlap-param-gather"):
        assert run(overlaps) == pytest.approx(unbroken, rel=1e-5)
    both = f"{GATHER} --save {tmp_path} --exit-interval 3"
    assert run(both) | run(both) == pytest.approx(unbroken, rel=1e-5)


@pytest.mark.slow
def test_another_layout_resumes(tmp_path):
    flags = f"{WIDE} {FP8} --num-layers 1 --train-iters 3"
    unbroken = figures(pretrain_on(2, f"{flags} {PIECES} {SHARDED}"))
    pretrain_on(2, f"{flags} {PIECES} {SHARDED} --save {tmp_path} --exit-interval 2")
    resumed = figures(pretrain_on(2, f"{flags} {TP} --save {tmp_path}"))
    assert resumed[3, "lm loss"] == pytest.approx(unbroken[3, "lm loss"], rel=1e-3)
    assert resumed[3, "grad norm"] == pytest.approx(unbroken[3, "grad norm"], rel=0.03)


def test_every_rank_refuses_a_cut_block_and_another_recipe():
    dense_first = f"{WIDE} {FP8} {TP} --first-k-dense-replace 1 --ffn-hidden-size 96"
    assert "48 features of --ffn-hidden-size" in refusal_on(2, dense_first)
    assert "--fp8-recipe tensorwise is not supported" in refusal_on(2, f"{MOE} --fp8-recipe tensorwise")


@contextlib.contextmanager
def stand_in_950(wheel):
    def grouped_matmul(*args, **options):
        return (mx_kernels if "scale" in options else kernels).npu_grouped_matmul(*args, **options)

    with (
        stand_in_npu(wheel, mx_kernels.KERNELS | {"npu_grouped_matmul": grouped_matmul}) as npu,
        mock.patch.object(device, "device_name", lambda: "Ascend950PR_9599"),
    ):
        yield npu


def step_on_a_950(wheel, flags):
    with stand_in_950(wheel) as npu, mock.patch("megatron_npu.core.ops.mxfp8.rounded", side_effect=AssertionError):
        engine = start_engine(launch_of(flags))
        result = engine.train_step()
        calls = dict(npu.calls)
        assert max(case.error("cpu", torch.float32) for case in MXFP8_CASES) < 1e-5
    assert not npu.fallbacks
    return engine.mean_losses([result.losses])[0]["lm loss"], result.grad_norm, calls


@pytest.mark.parametrize(
    "wheel",
    [pytest.param(v, marks=[needs(v), *[pytest.mark.slow] * (v != VERSIONS[0])]) for v in VERSIONS],
)
def test_a_950_runs_every_product_on_its_kernels(wheel):
    flags = f"{WIDE} {FP8} {EP} {FAST} --bf16 --num-layers 1 --global-batch-size 8 --train-iters 1"
    emulated = figures(pretrain_on(2, flags))
    loss, norm, calls = run_on_ranks(2, step_on_a_950, wheel, flags)[-1]
    assert loss == pytest.approx(emulated[1, "lm loss"], rel=2e-3)
    assert norm == pytest.approx(emulated[1, "grad norm"], rel=0.03)
    passes, dense, grouped = 2, 4, 2  # micro-batches; linears, with the shared expert's; stacks of two experts
    expected = {
        **{"npu_quant_matmul": 2 * dense * passes, "npu_add_quant_matmul_": dense * passes},
        **{"npu_grouped_matmul": 2 * grouped * passes, "npu_add_quant_gmm_": grouped * passes},
        "npu_dynamic_mx_quant": (4 * dense + 2 * grouped) * passes + 2 * (dense + grouped),
        "npu_grouped_dynamic_mx_quant": 2 * grouped * passes,
    }
    assert {name: calls[name] for name in expected} == expected


@pytest.mark.slow
def test_a_real_launch_is_planned_and_verified(capsys):
    launches = (recorded_launch(index, "more-launches.jsonl")[0] for index in range(1000))
    flags = next(flags for flags in launches if "--fp8-format" in flags)
    report = plan(capsys, flags)
    assert report["stages"][0]["quantized_weights_bytes"] > 2**30
    assert not [flag for flag in report["ignored_flags"] if "fp8" in flag]
    status, output, _ = command(capsys, f"verify {flags}")
    assert status == 0 and "MXFP8:" in output, output


@pytest.mark.slow
def test_verify_finds_a_fault_that_only_quantised_layouts_have(capsys, monkeypatch):
    flags = f"verify {WIDE} {FP8} --fp8-format hybrid {TP} {PIECES} --world-size 4 --no-slope-check"
    status, output, _ = command(capsys, flags)
    assert status == 0 and "MXFP8:" in output, output
    monkeypatch.setattr(MXGroupedProducts, "add_weight_grad_", lambda *_: None)
    status, output, _ = command(capsys, flags)
    assert status == 1 and "the MXFP8 gradient of" in output, output
