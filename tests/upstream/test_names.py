"""The names that other projects import exist, and do their job."""

import contextlib
import importlib
import io
import json
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from packaging.version import Version

from megatron_npu.core import Timers, dist_checkpointing, parallel_state, tensor_parallel, utils
from megatron_npu.core.config_logger import has_config_logger_enabled, log_config_to_disk
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron_npu.core.extensions import transformer_engine as te
from megatron_npu.core.fusions.fused_bias_swiglu import bias_swiglu_impl
from megatron_npu.core.inference.contexts import BaseInferenceContext, StaticInferenceContext
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron_npu.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.pipeline_parallel import p2p_communication
from megatron_npu.core.pipeline_parallel.schedules import get_schedule_table
from megatron_npu.core.rerun_state_machine import RerunStateMachine
from megatron_npu.core.tensor_parallel import layers
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.identity_op import IdentityOp
from megatron_npu.core.transformer.moe.metrics import collect_moe_metrics
from megatron_npu.core.transformer.moe.moe_utils import clear_aux_losses_tracker, track_moe_metrics
from megatron_npu.core.transformer.moe.router import TopKRouter
from megatron_npu.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from megatron_npu.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from megatron_npu.core.transformer.transformer_layer import get_transformer_layer_offset
from megatron_npu.core.transformer.utils import make_sharded_tensors_for_checkpoint, sharded_state_dict_default
from megatron_npu.errors import ConfigError
from megatron_npu.training.utils import average_losses_across_data_parallel_group
from tests.launcher import run_on_ranks
from tests.models import LENGTH, MOE, VOCABULARY, assert_close, randomize, tiny_config, tiny_gpt, use_layout
from tests.upstream.promise import downstream_names


def draw(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def test_each_name_can_be_imported():
    pairs = [name.rpartition(".")[::2] for name in downstream_names()]
    assert len(pairs) > 100
    found = [(module, name, __import__(f"megatron_npu.{module}", fromlist=[name])) for module, name in pairs]
    assert not [f"{module}.{name}" for module, name, holder in found if not hasattr(holder, name)]


@given(st.lists(st.integers(1, 3), min_size=5, max_size=5), st.permutations(["tp", "ep", "dp", "pp", "cp"]), st.data())
def test_rank_generator_groups_ranks_that_share_their_other_coordinates(sizes, order, data):
    size = dict(zip(order, sizes, strict=True))
    token = data.draw(st.lists(st.sampled_from(order), min_size=1, unique=True))
    generator = parallel_state.RankGenerator(**size, order="-".join(order), rank_offset=5)
    groups = {}
    for rank in range(generator.world_size):
        rest, others = rank, []
        for axis in order:
            rest, coordinate = divmod(rest, size[axis])
            others += [] if axis in token else [coordinate]
        groups.setdefault(tuple(others), []).append(5 + rank)
    assert generator.get_ranks("-".join(token)) == list(groups.values())


def test_small_helpers():
    assert parallel_state.RankGenerator(2, 1, 2, 1, 1, "tp-dp").get_ranks("dp-cp") == [[0, 2], [1, 3]]
    with pytest.raises(ConfigError, match="must name each axis"):
        parallel_state.RankGenerator(2, 1, 2, 2, 1, "tp-dp")
    assert get_schedule_table(3, 2, 2) == [(0, 0), (1, 0), (0, 1), (1, 1), (2, 0), (2, 1)]
    here = torch.__version__.partition("+")[0]
    assert Version("2.7") < utils.get_torch_version() < Version("99") and not utils.is_te_min_version("0.1")
    assert utils.is_torch_min_version(here) and not utils.is_torch_min_version(here, check_equality=False)
    assert Version(importlib.import_module("megatron_npu.core").__version__) == Version("0.12.1")
    cache = StaticInferenceContext(1, 4)
    assert isinstance(cache, BaseInferenceContext) and cache.is_static_batching() and not cache.is_dynamic_batching()
    with pytest.warns(UserWarning, match="inference_context"):
        assert utils.deprecate_inference_params(None, cache) is utils.deprecate_inference_params(cache, None) is cache


def test_a_viewless_tensor_shares_memory_and_may_keep_the_graph():
    base = draw(2, 3).requires_grad_()
    kept, cut = (utils.make_viewless_tensor(base.t(), True, keep_graph) for keep_graph in (True, False))
    assert kept._base is cut._base is None and kept.data_ptr() == cut.data_ptr() == base.data_ptr()
    assert cut.is_leaf and cut.requires_grad and utils.make_viewless_tensor(base, False, False) is base
    kept.square().sum().backward()
    assert torch.equal(base.grad, 2 * base)


@pytest.mark.parametrize("has_bias", [False, True])
def test_bias_swiglu(has_bias):
    x, bias = draw(3, 2, 8).requires_grad_(), draw(8, seed=1).requires_grad_()
    gate, up = (x + bias if has_bias else x).chunk(2, -1)
    outputs = bias_swiglu_impl(x, bias if has_bias else None), F.silu(gate) * up
    grads = (torch.autograd.grad(y, [x, bias][: 1 + has_bias], draw(3, 2, 4, seed=2)) for y in outputs)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("discards", [False, True])
def test_checkpoint_without_output_frees_what_a_later_op_has_saved(discards):
    def gradients(recomputes):
        torch.manual_seed(0)
        x, first, second = (draw(4, 4, seed=seed).requires_grad_() for seed in range(3))
        function, keeper = (
            Mock(wraps=lambda x: (F.dropout(x @ first, 0.5), x.t())),
            tensor_parallel.CheckpointWithoutOutput(),
        )
        hidden, view = keeper.checkpoint(function, x) if recomputes else function(x)
        output = hidden.t() @ second * view
        if recomputes and discards:
            keeper.discard_output_and_register_recompute(output)
            assert hidden.untyped_storage().nbytes() == 0 < x.untyped_storage().nbytes()
        output.square().sum().backward()
        assert function.call_count == 1 + recomputes
        return x.grad, first.grad, second.grad

    torch.testing.assert_close(gradients(True), gradients(False))


def test_the_config_logger_writes_json_that_is_the_same_each_time(tmp_path):
    assert not has_config_logger_enabled(tiny_config())
    for _ in range(2):
        tiny_gpt(config := tiny_config(config_logger_dir=str(tmp_path)))
    log_config_to_disk(config, {"x": draw(2, 3)}, prefix="inputs")
    first, second, inputs = (json.loads(path.read_text()) for path in sorted(tmp_path.iterdir()))
    assert first == second and (first["vocab_size"], first["config"]["hidden_size"]) == (VOCABULARY, 16)
    assert inputs == {"x": {"shape": [2, 3], "dtype": "torch.float32"}}


def test_the_rerun_machine_runs_a_step_once_and_judges_results():
    machine = RerunStateMachine()
    assert [machine.should_run_forward_backward(None) for _ in range(4)] == [True, False, True, False]
    spikes = [machine.is_unexpectedly_large(loss, 10, "loss", num_samples=2) for loss in (1, 50, 499, 500)]
    assert spikes == [False, False, False, True]
    machine.validate_result(torch.ones(()), torch.isnan)
    with pytest.raises(RuntimeError, match="no number"):
        machine.validate_result(torch.tensor(torch.nan), torch.isnan, "no number")


def test_packed_attention_without_a_batch_axis():
    query, key, value = (draw(6, 2, 4, seed=seed) for seed in range(3))
    attention = te.TEDotProductAttention(tiny_config(kv_channels=9), 1, AttnMaskType.causal, "self", k_channels=4)
    packed = PackedSeqParams("thd", torch.tensor([0, 2, 6]))
    documents = zip(*(part.transpose(0, 1).split([2, 4], 1) for part in (query, key, value)), strict=True)
    expected = torch.cat([F.scaled_dot_product_attention(*parts, is_causal=True) for parts in documents], 1)
    output = attention(query, key, value, None, AttnMaskType.causal, packed_seq_params=packed)
    assert_close(output, expected.transpose(0, 1).flatten(1), "the output")


def _timing():
    """With a clock on which a section takes 1 ms on rank 0, and 2 ms on rank 1."""
    rank, ticks = dist.get_rank(), iter(range(1000))
    timers, writer, detector = Timers(1, "minmax"), Mock(), utils.StragglerDetector()
    module = importlib.import_module("megatron_npu.core.compat.timers")
    module.time = SimpleNamespace(perf_counter=lambda: next(ticks) * (rank + 1) / 1000)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            for name, level in {"both": 1, "detail": 2, **({"second": 0} if rank else {})}.items():
                timers(name, log_level=level).start()
                timers(name).stop()
            timers.write(["both"], writer, 7, reset=False)
            timers.log(["both", "detail", "second"], rank=0, normalizer=2)
            assert timers("both").elapsed() == 0 < timers("both").active_time() and not detector.report()
            utils.StragglerDetector().configure(2, rank, enabled=True)
            with detector, detector:
                pass
            with detector(bdata=True):
                pass
            assert detector.report(total_flops=4e9, log_interval=1)
    finally:
        module.time = time
        detector.configure(2, rank)
    writer.add_scalar.assert_called_once_with("both-time", pytest.approx(0.002), 7)
    return output.getvalue().replace("..", "")


def test_timers_and_stragglers_are_reported_over_all_ranks():
    first, second = run_on_ranks(2, _timing)
    assert "both: (0.50, 1.00)\n    second: (1.00, 1.00)\n" in first and "detail" not in first and not second
    assert "fastest: rank 0 (1.00 ms, 4.00 TFLOP/s, data 1.00 ms) | slowest: rank 1 (2.00 ms" in first


def _tensor_parallel_functions(folder):
    use_layout(tiny_config(tp=2))
    rank = dist.get_rank()
    group = parallel_state.create_group([0, 1], backend="nccl", group_desc="own")
    dist.all_reduce(total := torch.ones(1), group=group)
    assert total == 2

    for sequence_parallel in (False, True):
        x, weight, grad = draw(4, 2, 3).requires_grad_(), draw(6, 3, seed=1), draw(4, 2, 6, seed=2)
        (expected := x @ weight.t() + 1).backward(grad)
        own_x = (x.chunk(2)[rank] if sequence_parallel else x).detach().requires_grad_()
        own_weight = weight.chunk(2)[rank].requires_grad_()
        arguments = own_x, own_weight, torch.ones(3), False, not sequence_parallel, sequence_parallel
        (output := layers.linear_with_frozen_weight(*arguments)).backward(grad.chunk(2, -1)[rank])
        assert_close(output, expected.chunk(2, -1)[rank], "the output")
        assert_close(own_x.grad, x.grad.chunk(2)[rank] if sequence_parallel else x.grad, "the gradient")
        assert own_weight.grad is None

    whole, sizes = draw(4, 3), [1, 3]
    share = whole.split(sizes)[rank].requires_grad_()
    gathered = tensor_parallel.gather_from_sequence_parallel_region(share, output_split_sizes=sizes)
    summed = tensor_parallel.reduce_scatter_to_sequence_parallel_region(gathered * (rank + 1), input_split_sizes=sizes)
    summed.backward(share.detach())
    torch.testing.assert_close((gathered, summed, share.grad), (whole, 3 * share, 3 * share))

    batch = {"a": torch.arange(6).view(2, 3), "b": torch.tensor(9)}
    received = tensor_parallel.broadcast_data(["a", "b"], None if rank else batch, torch.int64)
    torch.testing.assert_close(received, batch)
    with pytest.raises(ConfigError, match=r"needs a as torch\.int32"):
        tensor_parallel.broadcast_data(["a"], None if rank else batch, torch.int32)

    state = {"split": whole.chunk(2)[rank], "whole": whole, "_extra_state": 5}
    entries = make_sharded_tensors_for_checkpoint(state, "own.", {"split": 0}, ((0, 0, 1),))
    entries |= sharded_state_dict_default(torch.nn.LayerNorm(2, bias=False), "plain.")
    dist_checkpointing.save(entries, folder, preprocess_common_before_consistancy_check=dict)
    expected = {"own.split": whole[None], "own.whole": whole[None], "plain.weight": torch.ones(2)}
    torch.testing.assert_close(dist_checkpointing.load_plain_tensors(folder), expected)


def test_functions_for_users_own_parallel_layers(tmp_path):
    run_on_ranks(2, _tensor_parallel_functions, tmp_path)


def _tokens(seed=0):
    return torch.randint(VOCABULARY, (2, LENGTH), generator=torch.Generator().manual_seed(seed))


def _engine_layers(normalization):
    use_layout(config := tiny_config(tp=2, normalization=normalization, add_bias_linear=True))
    spec = get_gpt_layer_local_spec(qk_layernorm=True)
    layer = spec.submodules
    attention, mlp = layer.self_attention.submodules, layer.mlp.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp
    attention.linear_qkv = mlp.linear_fc1 = te.TELayerNormColumnParallelLinear
    attention.linear_proj = mlp.linear_fc2 = te.TERowParallelLinear
    attention.core_attention, attention.q_layernorm = te.TEDotProductAttention, te.TENorm
    fused, plain = GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope"), tiny_gpt(config)
    randomize([plain])

    def twin(name):
        name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
        return plain.get_parameter(name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."))

    fused.load_state_dict({name: twin(name) for name, _ in fused.named_parameters()})
    losses = [model(_tokens(), None, None, labels=_tokens(1)) for model in (fused, plain)]
    sum(loss.sum() for loss in losses).backward()
    assert_close(*losses, "the loss")
    assert len(list(fused.parameters())) == len(list(plain.parameters()))
    for name, param in fused.named_parameters():
        assert_close(param.grad, twin(name).grad, name, 1e-4, scale=max(twin(name).grad.abs().max(), 0.01))
        assert param.sequence_parallel == twin(name).sequence_parallel


@pytest.mark.parametrize("normalization", ["LayerNorm", "RMSNorm"])
def test_a_spec_of_transformer_engine_names_computes_the_standard_layer(normalization):
    run_on_ranks(2, _engine_layers, normalization)


def _router_losses(layout):
    use_layout(config := tiny_config(**MOE, **layout))
    model, writer, totals = tiny_gpt(config), Mock(), {"z_loss": 1.0}
    clear_aux_losses_tracker()

    def two_micro_batches():
        for seed in range(2):
            model(_tokens(seed + 2 * parallel_state.get_data_parallel_rank()), None, None)

    two_micro_batches()
    expected = collect_moe_metrics([model], config).losses
    two_micro_batches()
    for _ in range(2):  # the second call finds nothing
        track_moe_metrics(1 / 2, 3, writer, total_loss_dict=totals, per_layer_logging=True)
    assert totals == pytest.approx({**expected, "z_loss": 1 + expected["z_loss"]})
    written = {call.args[0]: float(call.args[1]) for call in writer.add_scalar.call_args_list}
    assert written["moe/z_loss_layer_0"] + written["moe/z_loss_layer_1"] == pytest.approx(2 * written["z_loss"])


@pytest.mark.parametrize("layout", [{"tp": 2}, {"ep": 2}])
def test_track_moe_metrics_gives_the_figures_of_our_log(layout):
    run_on_ranks(2, _router_losses, layout)


def _wrapper():
    use_layout(config := tiny_config())
    rank = dist.get_rank()

    def wrapped(**settings):
        torch.manual_seed(rank)
        return DistributedDataParallel(config, DistributedDataParallelConfig(**settings), torch.nn.Linear(4, 4))

    def is_same_everywhere(model):
        dist.all_gather(both := [torch.empty(4, 4) for _ in range(2)], model.module.weight.detach())
        return torch.equal(*both)

    model = wrapped(use_distributed_optimizer=True, overlap_param_gather=True)
    first = model.module.weight.clone()
    assert not is_same_everywhere(model) and utils.unwrap_model([model]) == [model.module]
    model.broadcast_params()
    assert is_same_everywhere(model) and torch.equal(model.module.weight, first) == (rank == 0)

    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, use_distributed_optimizer=True), [model])
    for is_disabled in (False, True):
        optimizer.zero_grad()
        model(draw(2, 4, seed=rank)).sum().backward()
        finalize_model_grads([model])
        optimizer.step()
        if not is_disabled:
            model.disable_forward_pre_hook()  # completes the gather of this step, and of the next at once
        assert is_same_everywhere(model) and not torch.equal(model.module.weight, first)

    for plain, message in ((model, "only part of each gradient"), (wrapped(), "call finalize_model_grads")):
        with pytest.raises(ConfigError, match=message):
            torch.optim.SGD(plain.parameters()).step()
    assert average_losses_across_data_parallel_group([torch.tensor(rank), torch.ones(1)]).tolist() == [0.5, 1]


def test_the_wrapper_broadcasts_and_gathers_on_request_and_refuses_a_step_on_partial_gradients():
    run_on_ranks(2, _wrapper)


def _gradients_round_the_ring(overlaps):
    use_layout(config := tiny_config(pp=2, pipeline_dtype=torch.float32))
    rank = dist.get_rank()
    result = p2p_communication.send_backward_recv_backward(draw(3, 2, seed=rank), True, (3, 2), config, overlaps)
    received, handles = result if overlaps else (result, {})
    for handle in handles.values():
        handle.wait()
    assert torch.equal(received, draw(3, 2, seed=1 - rank)) and len(handles) == 2 * overlaps
    only_one_way = p2p_communication.send_backward_recv_backward(received if rank else None, not rank, (3, 2), config)
    assert only_one_way is None if rank else torch.equal(only_one_way, draw(3, 2, seed=0))


@pytest.mark.parametrize("overlaps", [False, True])
def test_send_backward_recv_backward(overlaps):
    run_on_ranks(2, _gradients_round_the_ring, overlaps)


def _getters():
    use_layout(config := tiny_config(tp=2, pp=2, num_layers=6, pipeline_dtype=torch.float32))
    stage, part = divmod(rank := dist.get_rank(), 2)
    pipeline = [part, part + 2]
    members = {
        "tensor_model": [2 * stage, 2 * stage + 1],
        "pipeline_model": pipeline,
        "context": [rank],
        "data": [rank],
    }
    for kind, ranks in members.items():
        group, size, place = (
            getattr(parallel_state, f"get_{kind}_parallel_{what}")() for what in ("group", "world_size", "rank")
        )
        assert (dist.get_process_group_ranks(group), size, place) == (ranks, len(ranks), ranks.index(rank))
    assert dist.get_process_group_ranks(parallel_state.get_embedding_group()) == pipeline
    assert dist.get_process_group_ranks(parallel_state.get_model_parallel_group()) == [0, 1, 2, 3]
    assert parallel_state.get_tensor_model_parallel_src_rank() == 2 * stage
    assert get_transformer_layer_offset(config) == 3 * stage

    embedding = tensor_parallel.VocabParallelEmbedding(6, 4, init_method=torch.nn.init.normal_, config=config)
    table = tensor_parallel.gather_from_sequence_parallel_region(embedding.weight.detach())
    assert torch.equal(embedding(ids := torch.tensor([[5, 0], [2, 3]])), table[ids])
    assert torch.equal(tensor_parallel.scatter_to_sequence_parallel_region(table), embedding.weight)
    for tensor, is_split in ((embedding.weight, True), (table, False)):
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(tensor)
        assert tensor.tensor_model_parallel == is_split
    assert utils.get_attr_wrapped_model(SimpleNamespace(module=embedding), "weight") is embedding.weight
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    with tensor_parallel.get_cuda_rng_tracker().fork():
        first, second = tensor_parallel.gather_from_sequence_parallel_region(torch.rand(1))
    assert first != second


def test_getters_and_small_layers_on_a_grid_of_ranks():
    run_on_ranks(4, _getters)


def _router_and_dispatcher():
    use_layout(config := tiny_config(**MOE, ep=2))
    own, x = [2 * dist.get_rank(), 2 * dist.get_rank() + 1], draw(LENGTH, 2, 16, seed=dist.get_rank())
    probs, routing_map = TopKRouter(config).eval()(x)
    dispatcher = MoEAlltoAllTokenDispatcher(2, own, config)
    rows, counts, weights = dispatcher.token_permutation(x, probs, routing_map)
    factors = torch.tensor(own).repeat_interleave(counts) * weights  # each expert multiplies by its number
    output, _ = dispatcher.token_unpermutation(rows * factors[:, None])
    assert_close(output, x * (probs @ torch.arange(4.0)).view(LENGTH, 2, 1), "the output")


def test_a_layer_of_ones_own_from_the_router_and_the_dispatcher():
    run_on_ranks(2, _router_and_dispatcher)


def test_track_mtp_metrics_takes_its_arguments_in_megatrons_order():
    writer, totals = Mock(), {}
    MTPLossLoggingHelper.clean_loss_in_tracker()
    for loss in (1.0, 5.0):
        MTPLossLoggingHelper.save_loss_to_tracker(torch.tensor(loss), 0, 1)
    MTPLossLoggingHelper.track_mtp_metrics(1 / 2, 7, writer, None, totals)
    writer.add_scalar.assert_called_once_with("mtp_1 loss", 3, 7)
    assert totals == {"mtp_1 loss": 3}
