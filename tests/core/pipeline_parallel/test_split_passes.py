"""Training under DualPipeV and paired passes, whose weight gradients are deferred, against one plain rank."""

from unittest import mock

import pytest
import torch
from torch import nn

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.distributed.flat_buffer import Bucket
from megatron_npu.core.ops.matmul import DenseProducts
from megatron_npu.core.ops.weight_gradients import WeightGradientQueue
from megatron_npu.core.parameters.adapter import LowRank
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.tensor_parallel.linear import linear
from megatron_npu.errors import ConfigError
from tests.core.pipeline_parallel import toys
from tests.core.pipeline_parallel.test_gpt import FLAGS, FOUR, RECOMPUTE, TIED
from tests.equivalence import check_training
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, MTP, OVERLAP, assert_close, tiny_config, use_layout
from tests.training import commands
from tests.training.commands import figures, pretrain_on

V = {"pp": 2, "vpp": 2, "schedules_method": "dualpipev"}
DETACHED = {**V, "dualpipev_dw_detach": True}
PAIRED = {**OVERLAP, "ep": 2, "moe_fb_overlap": True}
BIAS = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
FUSED = {"gradient_accumulation_fusion": True, "gemm_gradient_accumulation_fusion": True}
BUCKETS = {"overlap_grad_reduce": True, "bucket_size": 500}
SHARDED = {**BUCKETS, "use_distributed_optimizer": True}
EVERYTHING = {**FOUR, **MTP, **BIAS}
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("world", "layout", "count", "ddp"),
    [
        (2, V, 2, {}),
        (2, DETACHED | FUSED, 3, {}),
        (4, DETACHED | PAIRED, 8, SHARDED),
        (4, {"pp": 2, "vpp": 2, **PAIRED, **FUSED}, 4, BUCKETS),
        (2, PAIRED, 3, BUCKETS),
        *(pytest.param(4, DETACHED | PAIRED | FUSED, count, BUCKETS, marks=slow) for count in (1, 2, 3)),
        *(pytest.param(4, {"pp": 2, **PAIRED}, count, BUCKETS, marks=slow) for count in (2, 3, 8)),
        *(pytest.param(4, {"pp": 2, "vpp": 2, **PAIRED}, count, SHARDED, marks=slow) for count in (2, 8)),
        pytest.param(4, DETACHED | PAIRED | RECOMPUTE, 4, BUCKETS, marks=slow),
        pytest.param(4, DETACHED | PAIRED | {"moe_zero_memory": "level1"}, 4, {}, marks=slow),
        pytest.param(
            4, DETACHED | {"moe_grouped_gemm": False, "recompute_activation_function": True}, 4, {}, marks=slow
        ),
    ],
)
def test_tied_embeddings_mtp_router_losses_and_bias(world, layout, count, ddp):
    replicas = world // layout.get("pp", 1)
    options = {"model_options": TIED, "ddp_options": ddp, "global_micro_batches": count * replicas}
    run_on_ranks(world, check_training, EVERYTHING | layout, steps=1 if count == 8 else 2, **options)


LAYOUTS = {
    "tp": {**FOUR, **DETACHED, **RECOMPUTE, "tp": 2},
    "cp": {**FOUR, **DETACHED, **MLA, **MTP, "cp": 2, "calculate_per_token_loss": True},
    "four-ranks": {**MOE, **DETACHED, "pp": 4, "num_layers": 8, "noop_layers": [0, 4]},
    "layer-list": {**FOUR, **V, "num_layer_list": [0, 2, 1, 1]},
    "selective": {
        **{**FOUR, **DETACHED, "moe_layer_freq": 2, "recompute_granularity": "selective"},
        "recompute_modules": ["core_attn", "moe_act", "layernorm"],
    },
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "four-ranks")) for name in LAYOUTS])
def test_other_layouts(name):
    run_on_ranks(4, check_training, LAYOUTS[name], ddp_options=BUCKETS, steps=1)


def awkward_lists():
    config = tiny_config(**DETACHED, num_layers=4, use_multiparameter_pipeline_model_parallel=True)
    use_layout(config)
    stages = parallel_state.get_stage_placement().stages_of(parallel_state.get_pipeline_model_parallel_rank())
    chunks = [toys.Stages(config, [stage]) for stage in stages]
    for config.variable_seq_lengths, lengths in ((False, [4] * 5), (False, [7]), (True, [4, 2, 9, 3, 3, 5])):
        toys.assert_equals_serial(chunks, lengths, toys.run(chunks, lengths))


def test_lists_of_tensors_cross_the_boundaries_and_the_turn():
    run_on_ranks(2, awkward_lists)


class Twice(nn.Module):
    """A linear with an adapter, used twice in a row."""

    def __init__(self, config, stage):
        super().__init__()
        generator, self.config = torch.Generator().manual_seed(stage), config
        shapes = (4, 4), (2, 4), (4, 2)
        self.weight, self.a, self.b = (nn.Parameter(torch.randn(*size, generator=generator) / 2) for size in shapes)

    def set_input_tensor(self, tensors):
        (self.input,) = tensors

    def forward(self, batch):
        x = batch if self.input is None else self.input
        for _ in range(2):
            x = linear(x, self.weight, DenseProducts(), adapter=LowRank(self.a, self.b, 0.5)).tanh()
        return x


def a_linear_used_twice(settings, wrapper):
    config = tiny_config(**FOUR, **settings)
    use_layout(config)
    placement, data = parallel_state.get_stage_placement(), parallel_state.get_group("dp")
    stages = placement.stages_of(parallel_state.get_pipeline_model_parallel_rank())
    modules = [Twice(config, stage) for stage in stages]
    if wrapper == "ours":
        ddp = DistributedDataParallelConfig(overlap_grad_reduce=True, bucket_size=1)
        chunks = [DistributedDataParallel(config, ddp, module) for module in modules]
    else:
        chunks = [nn.parallel.DistributedDataParallel(module) for module in modules]

    for count in (2, 8):
        batches = torch.randn(count * data.size, 3, 4, generator=torch.Generator().manual_seed(count))
        serial, x = [Twice(None, stage) for stage in range(placement.last_stage + 1)], batches
        for stage in serial:
            for _ in range(2):
                x = (x @ (stage.weight + 0.5 * stage.b @ stage.a).T).tanh()
        x.square().mean().backward()
        for chunk in chunks:
            chunk.zero_grad_buffer() if wrapper == "ours" else chunk.zero_grad()
        with (
            mock.patch.object(Bucket, "start_reduction", autospec=True, side_effect=Bucket.start_reduction) as started,
            mock.patch.object(WeightGradientQueue, "add", autospec=True, side_effect=WeightGradientQueue.add) as added,
        ):
            get_forward_backward_func()(
                forward_step_func=lambda data, model: (model(next(data)), lambda y: (y.square().mean(), {})),
                data_iterator=[iter(batches[data.rank :: data.size]) for _ in chunks],
                model=chunks,
                num_microbatches=count,
            )
        if wrapper == "ours":  # every reduction has started behind the passes, and none too early
            assert started.call_count == 3 * len(chunks) and (added.called or count == 2)
            finalize_model_grads(chunks)
        for stage, module in zip(stages, modules, strict=True):
            for name, param in module.named_parameters():
                assert_close(getattr(param, "main_grad", param.grad), serial[stage].get_parameter(name).grad, name)


@pytest.mark.parametrize(("world", "settings", "wrapper"), [(4, DETACHED | PAIRED, "ours"), (2, PAIRED, "torch")])
def test_a_linear_that_a_stage_uses_twice(world, settings, wrapper):
    run_on_ranks(world, a_linear_used_twice, settings, wrapper)


def deferred_backward(dtype=torch.float32, **settings):
    config = tiny_config(**settings)
    use_layout(config)
    module, queue, x = Twice(config, 0).to(dtype), WeightGradientQueue(), torch.ones(3, 4, dtype=dtype)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), module)
    module.set_input_tensor([None])
    expected = torch.autograd.grad(model(x).sum(), module.weight)[0]
    with queue.collecting():
        model(x).sum().backward()
    return model, queue, x, expected


def the_queue_by_itself():
    model, queue, _, expected = deferred_backward(torch.bfloat16, bf16=True, o2_gradient=True)
    total = model.module.weight.main_grad
    assert len(queue) == 6 and not total.any() and total.dtype == torch.bfloat16
    assert queue.run_next() and len(queue) == 5
    with pytest.raises(ConfigError, match="still deferred"):
        model.finish_grad_sync()
    queue.run_all()
    model.finish_grad_sync()
    assert_close(total, expected, "the gradient", 1e-2)

    model, queue, x, _ = deferred_backward()
    x.mul_(2)
    with pytest.raises(ConfigError, match="changed in place"):
        queue.run_all()


def test_the_queue_runs_piece_by_piece_and_refuses_what_would_be_wrong():
    run_on_ranks(1, the_queue_by_itself)


PP = "--pipeline-model-parallel-size 2"
DUALPIPEV = f"{PP} --schedules-method dualpipev --dualpipev-dw-detach"


def validation_lines(log):
    lines = (line for line in log.splitlines() if "validation loss at" in line)
    return [float(line.partition("value: ")[2].split()[0]) for line in lines]


def test_the_command_logs_and_resumes_across_schedules(tmp_path):
    """With tied embeddings and MTP, and a ramp-up from too few micro-batches."""
    flags = FLAGS.replace("--untie-embeddings-and-output-weights", "--mtp-num-layers 1")
    flags = flags.replace("--train-iters 5", "--train-samples 12 --rampup-batch-size 2 2 4 --global-batch-size 4")
    flags += " --micro-batch-size 1 --lr-decay-style constant"
    whole = pretrain_on(1, flags)
    flags += f" --save {tmp_path} --load {tmp_path} --exit-interval 1 --use-distributed-optimizer"
    overlapped = f"{commands.EP} {commands.FAST} --moe-fb-overlap --overlap-grad-reduce --overlap-param-gather"
    logs = [pretrain_on(*run) for run in ((2, f"{flags} {DUALPIPEV}"), (2, f"{flags} {PP}"))]
    logs.append(pretrain_on(4, f"{flags} {DUALPIPEV} {overlapped} --exit-interval 10"))
    assert figures("".join(logs)) == pytest.approx(figures(whole), rel=1e-4)
    assert validation_lines("".join(logs)) == pytest.approx(validation_lines(whole), rel=1e-4)
    assert "DualPipeV" in logs[0] and "mtp_1 loss" in logs[0]
