"""The MoE GPT on pipelines, against one rank."""

import pytest
import torch

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.runtime import collectives
from tests import equivalence
from tests.equivalence import build_chunks, check_training, forward_step, micro_batches, reference_step
from tests.launcher import run_on_ranks
from tests.models import (
    MOE,
    OVERLAP,
    assert_shards_equal,
    grads_of,
    main_grad,
    randomize,
    tiny_config,
    tiny_gpt,
    use_layout,
)
from tests.training import commands
from tests.training.commands import figures, pretrain_on

FOUR = {**MOE, "num_layers": 4}
TIED = {"share_embeddings_and_output_weights": True}
RECOMPUTE = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
CASES = {
    "pp2": (2, {**MOE, "pp": 2}, {}),
    "pp4": (4, {**FOUR, "pp": 4}, {}),
    "virtual": (2, {**FOUR, "pp": 2, "vpp": 2, "use_multiparameter_pipeline_model_parallel": True}, {}),
    "ep-overlap": (4, {**MOE, **OVERLAP, "pp": 2, "ep": 2}, {}),
    "tp": (4, {**MOE, "pp": 2, "tp": 2}, {"model_options": TIED}),
    "cp": (4, {**MOE, "pp": 2, "cp": 2}, {}),
    "fewer-micro-batches": (4, {**FOUR, "pp": 4}, {"global_micro_batches": 2}),
    "per-token": (4, {**MOE, "pp": 2, "calculate_per_token_loss": True}, {}),
    "virtual-tied-overlapped-dp": (
        4,
        {**FOUR, **RECOMPUTE, "pp": 2, "vpp": 2},
        {"model_options": TIED, "ddp_options": {"overlap_grad_reduce": True, "bucket_size": 500}},
    ),
    "layer-list": (2, {**FOUR, "pp": 2, "num_layer_list": [1, 3], "moe_layer_freq": [0, 1, 0, 1]}, {}),
    "ends": (
        4,
        {
            **MOE,
            "num_layers": 5,
            "pp": 4,
            "num_layers_in_first_pipeline_stage": 1,
            "num_layers_in_last_pipeline_stage": 0,
        },
        {},
    ),
    "stage-without-parameters": (4, {**FOUR, "pp": 4, "noop_layers": [1]}, {}),
    "chunk-without-parameters": (2, {**FOUR, "pp": 2, "vpp": 2, "noop_layers": [0, 2]}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_training_equals_the_reference(case):
    world, settings, options = CASES[case]
    run_on_ranks(world, check_training, settings, **options)


def tied_copies_after_five_steps():
    config = tiny_config(**MOE, pp=2, finalize_model_grads_func=finalize_model_grads)
    use_layout(config)
    module, data = tiny_gpt(config, **TIED), parallel_state.get_group("dp")
    weight = module.shared_embedding_or_output_weight()
    first = weight.detach().clone()
    model = [DistributedDataParallel(config, DistributedDataParallelConfig(), module)]
    optimizer = get_megatron_optimizer(OptimizerConfig(**equivalence.ADAM), model)
    for step in range(5):
        optimizer.zero_grad()
        batches = iter(micro_batches(4, step)[data.rank :: 2])
        get_forward_backward_func()(
            forward_step_func=forward_step, data_iterator=batches, model=model, num_microbatches=2
        )
        optimizer.step()
    copies = collectives.all_gather(weight[None], collectives.world()).wait()
    assert all(torch.equal(copy, weight) for copy in copies) and not torch.equal(first, weight)


def test_tied_embeddings_stay_bit_equal():
    run_on_ranks(4, tied_copies_after_five_steps)


def lengths_that_vary():
    settings = {**FOUR, "pp": 2, "vpp": 2, "variable_seq_lengths": True}
    use_layout(tiny_config(**settings))
    model = build_chunks(lambda: tiny_gpt(tiny_config(**settings)))
    weights, config = randomize(model), model[0].config
    model = [DistributedDataParallel(chunk.config, DistributedDataParallelConfig(), chunk) for chunk in model]
    # As Megatron's programs do, on the first chunk's config alone.
    config.grad_scale_func, config.finalize_model_grads_func = lambda loss: 8 * loss, finalize_model_grads
    whole = zip(micro_batches(4, seed=3), [8, 3, 6, 5], strict=True)
    batches = [{name: tensor[:, :length] for name, tensor in batch.items()} for batch, length in whole]
    data = [iter(batches), iter(batches)]
    get_forward_backward_func()(forward_step_func=forward_step, data_iterator=data, model=model, num_microbatches=4)
    reference_step(weights, config, batches, 1.0)
    for chunk in model:
        assert assert_shards_equal(chunk.module, grads_of(weights), lambda param: main_grad(param) / 8)
        assert chunk.module.decoder.input_tensor is None


def test_virtual_stages_with_micro_batches_of_different_lengths_and_a_loss_scale():
    run_on_ranks(2, lengths_that_vary)


FLAGS = f"{commands.MOE} --num-layers 4 --eval-iters 1 --eval-interval 2 --split 8,1,1"
PP = "--pipeline-model-parallel-size"


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (
            FLAGS,
            [
                (2, f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1 --use-multiparameter-pipeline-model-parallel"),
                (4, f"{PP} 4"),
                (4, f"{PP} 2 {commands.EP} {commands.OVERLAP} --num-layer-list 3,1"),
                (4, f"{PP} 2 {commands.TP} --decoder-first-pipeline-num-layers 1"),
            ],
        ),
        (f"{FLAGS} --noop-layers 1", [(4, f"{PP} 4")]),
        (commands.DENSE, [(4, f"{PP} 2")]),
    ],
    ids=["moe", "no-op-stage", "tied-embeddings"],
)
def test_the_command_prints_the_figures_of_one_rank(model, layouts):
    expected = pytest.approx(figures(pretrain_on(1, model)), rel=1e-4)
    for world, layout in layouts:
        assert figures(pretrain_on(world, f"{model} {layout}")) == expected, layout


@pytest.mark.parametrize("precision", ["--bf16", "--fp16 --initial-loss-scale 256"])
def test_16_bit_virtual_stages_follow_one_rank(precision):
    flags = f"{FLAGS} {precision} --train-iters 2"
    actual = figures(pretrain_on(2, f"{flags} {PP} 2 --num-virtual-stages-per-pipeline-rank 2"))
    assert actual == pytest.approx(figures(pretrain_on(1, flags)), rel=0.01)
