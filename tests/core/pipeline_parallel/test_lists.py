"""Lists of tensors between stages, through the schedules and through Megatron's building blocks."""

import contextlib
import re
import weakref
from unittest import mock

import pytest
import torch

from examples import multi_parameter_pipeline as example
from megatron_npu.core import parallel_state
from megatron_npu.core.pipeline_parallel import p2p_communication, schedules
from megatron_npu.core.runtime import collectives
from megatron_npu.core.transformer.auxiliary_loss import auxiliary_losses_scaled_by
from tests.core.pipeline_parallel import toys
from tests.launcher import run_on_ranks
from tests.models import assert_close, tiny_config, use_layout
from tests.training.commands import torchrun

LAYOUTS = [(2, {"pp": 2}), (4, {"pp": 4}), (2, {"pp": 2, "vpp": 2})]


def example_against_serial(layout, count, declare_shapes):
    (serial,) = example.build_chunks()
    serial.set_input_tensor([None])
    losses = torch.stack([serial(batch) for batch in example.micro_batches(count)])
    losses.mean().backward()
    use_layout(tiny_config(num_layers=8, **layout))
    chunks, is_last = example.build_chunks(declare_shapes), parallel_state.is_pipeline_last_stage(ignore_virtual=True)
    for forward_only in (True, False):
        assert all(param.grad is None for chunk in chunks for param in chunk.parameters())
        reports = example.run_step(chunks, count, forward_only)
        assert_close(torch.tensor([report["loss"] for report in reports]), losses[: count * is_last], "the losses")
    for name, param in (pair for chunk in chunks for pair in chunk.named_parameters()):
        assert_close(param.grad, serial.get_parameter(name).grad, name)


@pytest.mark.parametrize(
    ("world", "layout", "count", "declare_shapes"),
    [*((*case, 4, declared) for case in LAYOUTS for declared in (False, True)), (4, {"pp": 4}, 1, False)],
)
def test_the_example_equals_serial(world, layout, count, declare_shapes):
    run_on_ranks(world, example_against_serial, layout, count, declare_shapes)


def test_the_example_runs_and_learns():
    status, output = torchrun(2, "--virtual-stages 2", script="examples/multi_parameter_pipeline.py")
    losses = list(map(float, re.findall(r"loss (\S+)", output)))
    assert status == 0 and len(losses) == 5 and losses[-1] < losses[0], output


def awkward_lists(settings, calls):
    chunks = toys.toy_chunks(**settings)
    for lengths in calls:
        toys.assert_equals_serial(chunks, lengths, toys.run(chunks, lengths))


@pytest.mark.parametrize(("world", "layout"), LAYOUTS)
def test_awkward_lists_whose_shapes_change_between_calls(world, layout):
    run_on_ranks(world, awkward_lists, layout, [[4] * 4, [7] * 2, [2] * 6])


@pytest.mark.parametrize(
    ("world", "layout"), [*LAYOUTS, (2, {"pp": 2, "vpp": 2, "microbatch_group_size_per_vp_stage": 4})]
)
def test_variable_lengths(world, layout):
    run_on_ranks(world, awkward_lists, {**layout, "variable_seq_lengths": True}, [[4, 2, 9, 3, 3, 5]])


def messages_sent(variable):
    use_layout(tiny_config(pp=2))
    chunks = example.build_chunks()
    chunks[0].config.variable_seq_lengths = variable
    with mock.patch.object(collectives, "send", wraps=collectives.send) as send:
        example.run_step(chunks, 6)
    return send.call_count


def test_only_the_first_micro_batch_has_a_header_unless_lengths_vary():
    assert run_on_ranks(2, messages_sent, False) == [6 * 4 + 1, 6 * 3]
    assert run_on_ranks(2, messages_sent, True) == [6 * 4 + 6, 6 * 3]


def outputs_alive_in_backward():
    chunks, storages, alive = toys.toy_chunks(pp=2), [], []

    def step(data_iterator, model):
        output, loss_func = toys.step(data_iterator, model)
        if isinstance(output, list):
            storage = weakref.ref(output[0].untyped_storage())
            storages.append(storage() is not None)
            output[0].register_hook(lambda _: alive.append(storage() is not None))
        return output, loss_func

    toys.run(chunks, [4] * 4, step)
    return storages, alive


def test_a_sent_output_is_freed_before_its_backward_pass():
    assert run_on_ranks(2, outputs_alive_in_backward)[0] == ([True] * 4, [False] * 4)


def callbacks_around_passes():
    chunks, events, held = toys.toy_chunks(pp=2, vpp=2), [], set()

    @contextlib.contextmanager
    def no_sync(index):
        held.add(index)
        yield
        held.remove(index)

    def step(data_iterator, model):
        assert chunks[parallel_state.get_virtual_pipeline_model_parallel_rank()] is model
        return toys.step(data_iterator, model)

    def note(index):
        events.append((index, parallel_state.get_virtual_pipeline_model_parallel_rank(), index in held))

    for index, chunk in enumerate(chunks):
        chunk.no_sync = lambda index=index: no_sync(index)
        chunk.weights[0].register_hook(lambda _, index=index: note(index))
    toys.run(chunks, [4] * 4, step)
    for index in range(2):
        assert [event[1:] for event in events if event[0] == index] == [(index, True)] * 3 + [(index, False)]


def test_each_chunk_has_its_virtual_rank_and_syncs_only_in_its_last_backward_pass():
    run_on_ranks(2, callbacks_around_passes)


def non_loss_data():
    def step(data_iterator, model):
        return model(next(data_iterator)), lambda output, non_loss_data: (non_loss_data, output.dim())

    return toys.run(toys.toy_chunks(pp=2), [4] * 3, step, forward_only=True, collect_non_loss_data=True)


def test_non_loss_data_is_collected_on_the_last_stage():
    assert run_on_ranks(2, non_loss_data) == [[], [(True, 0)] * 3]


@auxiliary_losses_scaled_by(1.0)  # `forward_step` leaves its scale set, as Megatron's does, and the ranks are reused
def hand_written_1f1b():
    (serial,) = example.build_chunks()
    serial.set_input_tensor([None])
    torch.stack([serial(batch) for batch in example.micro_batches(4)]).mean().backward()
    use_layout(tiny_config(num_layers=8, pp=4))
    (model,) = example.build_chunks(declare_shapes=True)
    config, data, reports, kept = model.config, example.micro_batches(4), [], []
    shapes = schedules.get_tensor_shapes(seq_length=1, micro_batch_size=1, config=config)

    def forward(inputs):
        outputs, _ = schedules.forward_step(example.forward_step, data, model, 4, inputs, reports, config)
        kept.append((inputs, outputs))
        return outputs

    def backward(gradients):
        return schedules.backward_step(*kept.pop(0), gradients, None, config)

    ahead = 3 - parallel_state.get_pipeline_model_parallel_rank()
    for _ in range(ahead):
        schedules.send_forward(forward(schedules.recv_forward(shapes, config)), shapes, config)
    inputs = schedules.recv_forward(shapes, config)
    for left in reversed(range(4 - ahead)):
        gradients = backward(schedules.send_forward_recv_backward(forward(inputs), shapes, config))
        inputs = (schedules.send_backward_recv_forward if left else schedules.send_backward)(gradients, shapes, config)
    for _ in range(ahead):
        schedules.send_backward(backward(schedules.recv_backward(shapes, config)), shapes, config)
    for name, param in model.named_parameters():
        assert_close(param.grad, serial.get_parameter(name).grad, name)
    return len(reports)


def test_a_schedule_written_with_megatrons_building_blocks():
    assert run_on_ranks(4, hand_written_1f1b) == [0, 0, 0, 4]


def ring_exchanges():
    config = tiny_config(pp=2, tp=2, pipeline_dtype=torch.float32)
    use_layout(config)
    (shape,) = schedules.get_tensor_shapes(seq_length=8, micro_batch_size=3, config=config)
    assert shape == (4, 3, config.hidden_size)
    pipeline = parallel_state.get_group("pp")
    own, other = (torch.full(shape, rank + 1.0) for rank in (pipeline.rank, 1 - pipeline.rank))
    output, gradient = p2p_communication.send_forward_backward_recv_forward_backward(
        own, -own, True, True, shape, config
    )
    assert torch.equal(output, other) and torch.equal(gradient, -other) and output.requires_grad
    received, handles = p2p_communication.send_forward_recv_forward([own, own > 1], True, None, config, True)
    handles.pop("recv_prev").wait(), handles.pop("send_next").wait()
    assert torch.equal(received[1], other > 1)
    before, after, peer = torch.empty(shape), torch.empty(shape), pipeline.ranks[1 - pipeline.rank]
    tensors = {"tensor_send_prev": -own, "tensor_recv_prev": before, "tensor_send_next": own, "tensor_recv_next": after}
    ranks = {"prev_pipeline_rank": peer, "next_pipeline_rank": peer}
    for work in p2p_communication._batched_p2p_ops(**tensors, group=pipeline.handle, **ranks):
        work.wait()
    assert torch.equal(before, other) and torch.equal(after, -other)


def test_both_directions_stay_apart_when_both_neighbours_are_one_rank():
    run_on_ranks(4, ring_exchanges)


class Scale(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, self.weight, self.seen = config, torch.nn.Parameter(torch.tensor(3.0)), []

    def set_input_tensor(self, tensors):
        self.inputs = tensors

    def forward(self, batch):
        if parallel_state.is_pipeline_first_stage():
            return batch * self.weight, batch
        self.seen.append(self.inputs[1])
        return (self.inputs[0] * self.weight).sum()


def megatrons_other_settings():
    recomputes, synced = [], []
    config = tiny_config(
        pp=2,
        use_multiparameter_pipeline_model_parallel=True,
        pipeline_tensor_shapes=[{"shape": (1,), "dtype": torch.float32}, None],
        variable_seq_lengths=True,
        num_microbatches_with_partial_activation_checkpoints=1,
        enable_autocast=True,
        autocast_dtype=torch.bfloat16,
        grad_sync_func=lambda params: synced.append(next(params).grad.item()),
    )
    use_layout(config)

    def step(data_iterator, model, recompute):
        assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.bfloat16
        recomputes.append(recompute)
        return model(next(data_iterator)), lambda loss: (loss, {})

    model, data = Scale(config), (torch.ones(length) for length in (1, 2, 3, 6))
    schedules.get_forward_backward_func()(forward_step_func=step, data_iterator=data, model=model, num_microbatches=4)
    return recomputes, synced, model.seen


def test_unsent_slots_partial_recomputation_autocast_and_grad_sync_func():
    first, last = run_on_ranks(2, megatrons_other_settings)
    assert first == ([False, True, False, True], [9.0], []) and last == ([False] * 4, [9.0], [None] * 4)
