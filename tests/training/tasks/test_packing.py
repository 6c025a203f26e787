"""Packed records stay apart and padding counts for nothing, with every router loss, an expert bias and MTP."""

import argparse
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_npu.core.packed_seq_params import PackedSeqParams
from megatron_npu.core.utils import unwrap_model
from megatron_npu.errors import DataError
from megatron_npu.training import gpt
from megatron_npu.training.data.batches import Padding, positions_in_records
from megatron_npu.training.flags.lengths import length_multiple
from tests import reference
from tests.launcher import RankError, run_on_ranks
from tests.models import (
    MOE,
    MTP,
    VOCABULARY,
    assert_close,
    assert_figures_close,
    grads_of,
    randomize,
    tiny_config,
    tiny_gpt,
    use_layout,
)
from tests.training import commands
from tests.training.tasks.comparison import CP, PER_TOKEN, PP, VARIABLE, assert_gradients_equal, step_on
from tests.training.tasks.records import Record, Rows, random_records, sample_of

RECORDS = random_records([(3, 2), (5, 3), (6, 5)], 60)
MODEL = f"""{commands.MOE} --micro-batch-size 1 --global-batch-size 1 --train-iters 1 --eval-iters 1 --moe-grouped-gemm
    --mtp-num-layers 2 --mtp-loss-scaling-factor 0.7 --moe-router-score-function sigmoid --init-method-std 0.3
    --moe-router-enable-expert-bias"""
BALANCING = {
    "aux_loss": "",
    "seq_aux_loss": "--moe-router-load-balancing-type seq_aux_loss",
    "seq_aux": "--moe-router-load-balancing-type none --seq-aux",
}


def assert_same(actual, expected):
    assert_figures_close(actual.losses, expected.losses)
    assert_gradients_equal(actual.gradients, expected.gradients)
    assert actual.load == expected.load
    torch.testing.assert_close(actual.buffers, expected.buffers, rtol=0, atol=0)


@pytest.mark.parametrize(("balancing", "mode"), [("aux_loss", PER_TOKEN), ("seq_aux_loss", ""), ("seq_aux", PER_TOKEN)])
def test_padding_changes_no_loss_gradient_or_count(balancing, mode):
    flags = f"{MODEL} {BALANCING[balancing]} {mode}"
    unpadded = step_on(1, f"{flags} --seq-length 14", Rows([RECORDS]))
    assert [sum(layer) for layer in unpadded.load] == [14 * 2] * 4
    assert all(bias.any() for bias in unpadded.buffers.values()) and len(unpadded.buffers) == 4
    assert_same(step_on(1, flags, Rows([RECORDS], filler=7)), unpadded)
    assert_same(step_on(2, f"{flags} {CP}", Rows([RECORDS], filler=9)), unpadded)
    # Two of these four ranks have nothing but padding.
    assert_same(step_on(4, f"{flags} {CP} {commands.TP} --seq-length 32", Rows([RECORDS])), unpadded)


@pytest.mark.parametrize("balancing", ["seq_aux_loss", "seq_aux"])
def test_a_per_sequence_loss_is_the_mean_over_the_records(balancing):
    flags, name = f"{MODEL} {BALANCING[balancing]}", "load_balancing_loss"
    alone = [step_on(1, f"{flags} --seq-length {len(each.ids)}", Rows([[each]])).losses[name] for each in RECORDS]
    packed = step_on(1, flags, Rows([RECORDS]))
    assert packed.losses[name] == pytest.approx(sum(alone) / 3, rel=1e-5)
    rows = step_on(1, f"{flags} --micro-batch-size 3 --global-batch-size 3", Rows([[each] for each in RECORDS]))
    assert_same(rows, packed)


def losses_and_gradients(is_per_token):
    """Against the plain model, which runs each record alone and unpadded."""
    balancing = {"moe_router_load_balancing_type": "seq_aux_loss", "moe_z_loss_coeff": None}
    use_layout(config := tiny_config(**{**MOE, **MTP, **balancing}, calculate_per_token_loss=is_per_token))
    weights = randomize([model := tiny_gpt(config)])
    records = random_records([(3, 2), (5, 3), (6, 5), (1, 0)], VOCABULARY)
    task, totals, counts, routers = Rows([records]), 0, 0, 0
    for sample in (sample_of([record]) for record in records):
        tokens, labels, mask = sample["tokens"][None], sample["labels"][None].clamp(min=0), sample["loss_mask"][None]
        depths, routings = reference.gpt_at_each_depth(weights, config, tokens, labels)
        masks = [reference.shifted(mask, depth) for depth in range(3)]
        totals = totals + torch.stack([(losses * own).sum() for losses, own in zip(depths, masks, strict=True)])
        counts = counts + torch.stack([own.sum() for own in masks])
        routers = routers + sum(reference.weighted_router_loss(losses, config) for losses, _ in routings) / len(records)
    main, *further = totals / (counts[0] if is_per_token else counts)
    (main + 0.7 * sum(further) / 2 + routers).backward()

    output, loss_func = gpt.task_step(task, iter([task.collate([sample_of(records)], Padding(20))]), model)
    total, count, _ = loss_func(output)
    (total if is_per_token else total / count).backward()
    assert_close(total / count, main, "the loss")
    divisor, expected = count if is_per_token else 1, grads_of(weights)
    for name in ("mtp.layers.1.eh_proj.weight", "decoder.layers.0.mlp.router.weight", "output_layer.weight"):
        assert_close(model.get_parameter(name).grad / divisor, expected[name], name, 1e-4)


@pytest.mark.parametrize("is_per_token", [False, True])
def test_mtp_and_router_losses_are_those_of_the_records_run_singly(is_per_token):
    run_on_ranks(1, losses_and_gradients, is_per_token)


def heads_losses(records):
    """For MTP's depths and then the main head: the losses of the rows that the output layer runs on."""
    use_layout(config := tiny_config(**MOE, **MTP))
    randomize([model := tiny_gpt(config)])
    found, token_losses = [], model.token_losses
    model.token_losses = lambda *args, **options: found.append(token_losses(*args, **options)) or found[-1]
    gpt.label_losses(Rows([records]).collate([sample_of(records)], Padding(16)), model)
    return [losses.detach()[0] for losses in found]


def test_the_output_layer_runs_on_targets_alone_and_a_record_changes_no_others_losses():
    first, second, third = random_records([(3, 2), (5, 4), (6, 5)], VOCABULARY)
    changed = Record((second.ids + 1) % VOCABULARY, second.answer)
    (before,), (after,) = (run_on_ranks(1, heads_losses, [first, each, third]) for each in (second, changed))
    for one, other, sizes in zip(before, after, [(1, 3, 4), (0, 2, 3), (2, 4, 5)], strict=True):
        is_same = [torch.allclose(*pair, atol=1e-5) for pair in zip(one.split(sizes), other.split(sizes), strict=True)]
        assert is_same == [True, False, True]


def test_a_step_without_any_target_trains_only_the_routers_losses():
    rows = [[dataclasses.replace(record, answer=0) for record in RECORDS]]
    step = step_on(4, f"{MODEL} {CP} {PP} --overlap-grad-reduce {VARIABLE}", Rows(rows))
    assert step.losses["lm loss"] == step.losses["mtp_2 loss"] == step.validation["lm loss"] == 0
    assert not step.gradients["output_layer.weight"].any()
    assert step.gradients["decoder.layers.0.mlp.router.weight"].any()


class Pairs(Rows):
    """A sample gives two rows, and the loss is a mean over samples."""

    rows_per_sample = 2

    def datasets(self, sample_counts):
        return [[{"sides": [sample_of([record]) for record in pair]} for pair in self.rows], None, None]

    def collate(self, samples, padding):
        return super().collate([side for sample in samples for side in sample["sides"]], padding)

    def count(self, batch):
        return batch["tokens"].new_tensor(len(batch["tokens"]) // 2)

    def loss(self, batch, log_probs):
        return -torch.nn.functional.logsigmoid(-log_probs.sum(1).view(-1, 2).diff()).sum(), {}


def test_a_task_may_make_several_rows_of_a_sample_and_count_other_things_than_tokens():
    task, flags = Pairs([RECORDS[:2], RECORDS[1:]]), f"{MODEL} --micro-batch-size 2 --global-batch-size 2"
    plain = step_on(1, flags, task)
    assert plain.tokens == 19
    assert_same(step_on(4, f"{flags} {CP} {commands.TP} {VARIABLE}", task), plain)
    # The two kinds of mean are the same for one micro-batch, but for MTP, which is then divided by the main targets.
    without_mtp, per_token = (
        step_on(1, f"{flags} --mtp-loss-scaling-factor 0 {mode}", task) for mode in ("", PER_TOKEN)
    )
    assert_same(per_token, without_mtp)


def hide_the_documents_from_the_mlp(engine):
    mlp = unwrap_model(engine.model[0]).decoder.layers[0].mlp
    mlp.forward = lambda hidden_states, forward=mlp.forward: forward(hidden_states)


def test_an_moe_layer_that_cannot_be_told_of_padding_is_refused():
    step_on(1, f"{MODEL} --seq-length 14", Rows([RECORDS]), hide_the_documents_from_the_mlp)
    with pytest.raises(RankError, match="would route padding; give its forward the argument packed_seq_params"):
        step_on(1, MODEL, Rows([RECORDS]), hide_the_documents_from_the_mlp)


@given(st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=3), st.integers(1, 9))
def test_a_batch_keeps_its_records(lengths, multiple):
    rows = [random_records([(length, 0) for length in row], 9) for row in lengths]
    samples = [sample_of(row) | {"own": torch.ones(sum(sizes))} for row, sizes in zip(rows, lengths, strict=True)]
    batch = (task := Rows(rows)).collate(samples, Padding(multiple, 20))
    segments, longest = batch["segment_ids"], max(map(sum, lengths))
    assert segments.shape[1] == min(n for n in range(longest, 21) if n % multiple == 0 or n == 20)
    assert torch.equal(batch["own"] != 0, segments != 0)
    assert torch.equal(positions_in_records(segments) * (segments != 0), batch["position_ids"])
    packing, flat = PackedSeqParams.from_segments(segments), [length for row in lengths for length in row]
    records = packing.records(*segments.shape)
    assert packing.real_lengths == flat and ((records < 0) == (segments == 0).numpy()).all()
    assert records[records >= 0].tolist() == [number for number, length in enumerate(flat) for _ in range(length)]
    unnumbered = [{name: x for name, x in sample.items() if name != "segment_ids"} for sample in samples]
    assert torch.equal(task.collate(unnumbered, Padding(multiple, 20))["segment_ids"], segments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({name: x.repeat(2) for name, x in sample_of(RECORDS).items()}, "has 28 tokens; cut it to 16"),
        ({"labels": torch.zeros(13)}, "one number for each token"),
        ({"segment_ids": torch.arange(14) // 7}, "count records from 1"),
    ],
)
def test_a_bad_sample_is_named(change, message):
    with pytest.raises(DataError, match=message):
        Rows([RECORDS]).collate([sample_of(RECORDS) | change], Padding(8, 16))


@pytest.mark.parametrize(("asked", "tp", "cp", "expected"), [(8, 1, 1, 8), (3, 2, 1, 6), (1, 1, 2, 4), (2, 4, 3, 12)])
def test_a_length_is_rounded_to_what_the_layout_needs(asked, tp, cp, expected):
    layout = {"tensor_model_parallel_size": tp, "context_parallel_size": cp, "sequence_parallel": True}
    assert length_multiple(argparse.Namespace(pad_to_seq_lengths=False, pad_to_multiple_of=asked, **layout)) == expected
