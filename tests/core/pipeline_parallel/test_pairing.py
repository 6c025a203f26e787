"""Paired passes: equal to the plain reference, and with the other pass's compute inside every all-to-all."""

import contextlib
import functools
import threading
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.ops.weight_gradients import WeightGradientQueue
from megatron_npu.core.pipeline_parallel import get_forward_backward_func
from megatron_npu.core.runtime import collectives, phases, turns
from megatron_npu.core.runtime.rng import model_parallel_cuda_manual_seed
from tests.equivalence import build_chunks, check_training, forward_step, micro_batches
from tests.launcher import run_on_ranks
from tests.models import MLA, MOE, MTP, OVERLAP, assert_close, randomize, tiny_config, tiny_gpt, use_layout

PAIRED = {**MOE, **OVERLAP, "moe_fb_overlap": True, "ep": 2}
BIAS = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
SHARED = {"n_shared_experts": 1, "moe_shared_expert_overlap": True}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
FUSED = {"gradient_accumulation_fusion": True, "gemm_gradient_accumulation_fusion": True}
INTERLEAVED = {"num_layers": 4, "pp": 2, "vpp": 2}
TIED = {"model_options": {"share_embeddings_and_output_weights": True}}
REDUCING = {"ddp_options": {"overlap_grad_reduce": True, "bucket_size": 500}}
SHARDED = {"ddp_options": REDUCING["ddp_options"] | {"use_distributed_optimizer": True}}
SWAPPED = {"swap_attention": True, "offload_min_bytes": 0, "recompute_num_layers": 1, "recompute_norm": True}
CASES = {
    "deepseek": (2, {**MLA, **MTP, **BIAS, **SHARED, **FUSED, "num_layers": 3, "first_k_dense_replace": 1}, SHARDED),
    "recomputed-packed": (2, {**FULL, **BIAS, "num_layers": 3}, {**TIED, **REDUCING, "packed": True, "steps": 2}),
    "swapped": (2, {**SWAPPED, **SHARED, **BIAS, "num_layers": 3}, {}),
    "tp-cp-level1": (4, {**SHARED, "tp": 2, "cp": 2, "moe_zero_memory": "level1"}, {"global_micro_batches": 3}),
    "interleaved": (4, {**INTERLEAVED, **MTP, **BIAS}, {**TIED, **REDUCING, "global_micro_batches": 8}),
}
WIDE = {
    "one-group": (2, {"moe_overlap_groups": 1, "calculate_per_token_loss": True}, {}),
    "level0": (2, {**FUSED, "moe_zero_memory": "level0"}, REDUCING),
    "moe-recomputed": (2, {**SHARED, "num_layers": 1, "moe_layer_recompute": True}, {"packed": True}),
    "recomputed-together": (2, {**FULL, **MTP, "recompute_num_layers": 2}, REDUCING),
    "some-recomputed": (2, {**FULL, "recompute_method": "block", "num_layers": 3}, {}),
    "all-swapped": (2, {**SWAPPED, **MTP, "swap_modules": ["self_attention", "mlp"]}, REDUCING),
    "recomputed-early": (
        4,
        {**INTERLEAVED, **BIAS, "recompute_in_bubble": True, "recompute_in_advance": True},
        {**REDUCING, "global_micro_batches": 12},
    ),
    "many-dense": (2, {"num_layers": 5, "moe_layer_freq": [0, 0, 0, 1, 0]}, REDUCING),
    "whole-experts": (4, {**SHARED, "tp": 2, "etp": 1}, REDUCING),
    "expert-replicas": (4, {}, {**SHARDED, "global_micro_batches": 12}),
    "unequal-chunks": (
        4,
        {**INTERLEAVED, **FULL, "num_layers": 8, "noop_layers": [0, 7], "first_k_dense_replace": 3},
        {**SHARDED, "global_micro_batches": 8},
    ),
    "lists": (4, {**INTERLEAVED, "use_multiparameter_pipeline_model_parallel": True}, {"global_micro_batches": 8}),
    **{
        f"interleaved-{count}": (4, {**INTERLEAVED, **MTP}, {**TIED, "global_micro_batches": 2 * count})
        for count in (2, 8)
    },
}


def paired_training(settings, options):
    with mock.patch.object(turns, "run_in_turns", wraps=turns.run_in_turns) as run:
        check_training({**PAIRED, **settings}, **{"steps": 1, **options})
    return run.call_count


@pytest.mark.parametrize("case", [*CASES, *(pytest.param(name, marks=pytest.mark.slow) for name in WIDE)])
def test_training_equals_the_reference(case):
    world, settings, options = (CASES | WIDE)[case]
    assert any(run_on_ranks(world, paired_training, settings, options))


def built(settings):
    config = tiny_config(**{**PAIRED, **settings})
    use_layout(config)
    model_parallel_cuda_manual_seed(1)
    modules = build_chunks(lambda: tiny_gpt(config))
    randomize(modules)
    return [DistributedDataParallel(config, DistributedDataParallelConfig(), module) for module in modules]


def step(model, count=4, step_function=forward_step):
    data = [iter(micro_batches(count, parallel_state.get_group("dp").rank)) for _ in model]
    get_forward_backward_func()(
        forward_step_func=step_function, data_iterator=data, model=model, num_microbatches=count
    )


def running_pass():
    return next((direction for direction in ("forward", "backward") if turns.is_paired(direction)), None)


class Events(TorchDispatchMode):
    """In order: the matmuls of each pass of a pair, and the start of and the wait for each transfer."""

    def __init__(self):
        super().__init__()
        self.log = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__.rstrip("_").endswith("mm"):
            self.log.append(("matmul", running_pass()))
        return function(*args, **(kwargs or {}))

    @contextlib.contextmanager
    def with_transfers(self):
        launch, wait = collectives._launch, collectives.Pending.wait

        def logged_launch(*args, **options):
            pending = launch(*args, **options)
            self.log.append(("start", pending.description, running_pass()))
            return pending

        def logged_wait(pending):
            self.log.append(("wait", pending.description))
            return wait(pending)

        starts = mock.patch.object(collectives, "_launch", logged_launch)
        with starts, mock.patch.object(collectives.Pending, "wait", logged_wait), self:
            yield


def hidden_and_exposed(settings):
    model, events = built(settings), Events()
    with events.with_transfers():
        step(model)
    found = {True: 0, False: 0}
    for index, (kind, *details) in enumerate(events.log):
        if kind == "start" and details[1] and "MoE layer" in details[0] and "token counts" not in details[0]:
            description, direction = details
            assert f"during the {direction} pass" in description
            meanwhile = events.log[index : events.log.index(("wait", description), index)]
            found[("matmul", "backward" if direction == "forward" else "forward") in meanwhile] += 1
    return found[True], found[False]


def turns_under_recompute():
    model = built(FULL)
    with mock.patch.object(turns._Pair, "hand_over", autospec=True, side_effect=turns._Pair.hand_over) as handed:
        step(model, count=2)
    return [call.args[1] for call in handed.call_args_list]


def test_the_first_pass_of_a_recomputed_layer_takes_turns_too():
    assert run_on_ranks(2, turns_under_recompute) == [["backward", "forward"] * 4] * 2


def test_every_all_to_all_of_a_pair_has_the_other_passs_matmuls_inside():
    # 3 pairs of 2 layers; each pass sends 3 groups both ways, and the router weights or their gradients once.
    assert run_on_ranks(2, hidden_and_exposed, SHARED) == [(3 * 2 * 2 * 7, 0)] * 2


@pytest.mark.slow
def test_every_all_to_all_of_an_interleaved_pair_has_the_other_passs_matmuls_inside():
    assert all(hidden and not exposed for hidden, exposed in run_on_ranks(4, hidden_and_exposed, INTERLEAVED))


def noisy_gradients():
    noise = {"hidden_dropout": 0.2, "attention_dropout": 0.2, "moe_input_jitter_eps": 0.1}
    sides = []
    for settings in ({"moe_fb_overlap": False}, FULL):
        step(model := built(noise | settings))
        sides.append(torch.cat([param.main_grad.flatten() for param in model[0].parameters()]))
    assert_close(*sides, "the gradients")


def test_dropout_draws_what_it_does_without_pairs_even_when_recomputed():
    run_on_ranks(2, noisy_gradients)


def step_with_a_reference(data, model):
    """As a program's own DPO or distillation has it. The router counts tokens and adds its loss only in training."""
    with torch.no_grad():
        forward_step(iter([batch := next(data)]), model.eval())
    return forward_step(iter([batch]), model.train())


def gradients_with_a_reference():
    sides = []
    for settings in ({"moe_fb_overlap": False}, {}):
        step(model := built(FULL | settings), 2, step_with_a_reference)
        sides.append(torch.cat([param.main_grad.flatten() for param in model[0].parameters()]))
    assert_close(*sides, "the gradients")


def test_a_recompute_never_runs_amid_a_step_functions_pass_without_grad():
    run_on_ranks(2, gradients_with_a_reference)


def most_deferred(flags):
    lengths, run_all = [], WeightGradientQueue.run_all
    with mock.patch.object(WeightGradientQueue, "run_all", lambda queue: (lengths.append(len(queue)), run_all(queue))):
        step(built({"num_layers": 5, "first_k_dense_replace": 4, **flags}), count=2)
    return max(lengths)


def test_weight_gradients_wait_only_if_asked_to_and_dense_layers_do_not_pile_them_up():
    megatrons = {"moe_fb_overlap": False, "overlap_moe_expert_parallel_comm": True}
    assert run_on_ranks(2, most_deferred, {}) == [8, 8]
    assert run_on_ranks(2, most_deferred, megatrons | {"delay_wgrad_compute": True}) == [8, 8]
    assert run_on_ranks(2, most_deferred, megatrons) == [2, 2]  # the experts' own two, as in a lone pass


def timed_paths():
    model = built({})
    with phases.recording(1) as recorder:
        step(model, count=2)
        return {path[:1] + tuple(map(type, path[1:])) for path in recorder.take_totals()}


def test_each_pass_is_timed_under_its_own_name():
    waits = {(direction, phases.Transfer) for direction in ("forward", "backward")}
    assert run_on_ranks(2, timed_paths)[0] == {("forward",), ("backward",), ("forward", str), *waits}


def failing_step(where, calls, data, model):
    def fail(*_):
        assert running_pass() == where
        raise ValueError(f"in the {where} pass")

    output, loss = forward_step(data, model)
    calls.append(threading.current_thread())
    if where == "backward":
        output.register_hook(fail)
    elif len(calls) == 2:
        fail()
    return output, loss


def errors_and_then_a_step():
    calls = []
    for where in ("forward", "backward"):
        with pytest.raises(ValueError, match=f"in the {where} pass"):
            step(built({}), 2, functools.partial(failing_step, where, calls))
    assert set(calls) == {threading.current_thread()}
    step(built({}), 2)


def test_an_error_in_either_pass_reaches_the_caller_whose_thread_runs_the_step_function():
    run_on_ranks(2, errors_and_then_a_step)
