"""Log-probabilities, entropy and the gradients of a loss on them, against transformers on each sequence alone."""

import copy
import functools
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_npu import library
from megatron_npu.core import parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.ops.cross_entropy import VocabularyShare
from megatron_npu.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron_npu.core.tensor_parallel.entropy import log_prob_and_entropy
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.library.micro_batches import balanced, rows_needed
from tests.launcher import run_on_ranks
from tests.library.setups import ALL_CASES, FAMILY_CASES, own_share, random_sequences, saved_model, use_layout
from tests.library.test_weights import built_by_hand
from tests.models import assert_close
from tests.training.hugging_face.models import VOCABULARY, tensors_in

slow = pytest.mark.slow
SEQUENCES, PROMPTS = random_sequences([9, 2, 23, 1, 12, 7, 5, 16]), [4, 1, 20, 1, 1, 7, 2, 9]
TEMPERATURE, TOKENS_PER_ROW = 0.7, 20
OVERLAP = {"ddp_config": DistributedDataParallelConfig(True, True, 500, True, True)}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
CHUNKS = {"loss_compute_mode": "chunk", "loss_chunk_size": 6}
LAYOUTS = [
    (1, {}, {}),
    (4, {"tp": 2, "ep": 2}, CHUNKS | OVERLAP | {"moe_alltoall_overlap_comm": True}),
    (4, {"pp": 2, "cp": 2}, {"calculate_per_token_loss": False}),
    (4, {"pp": 2, "vpp": 2, "v": True, "ep": 2}, {"moe_fb_overlap": True}),
    pytest.param(
        2, {"ep": 2}, {"moe_token_dispatcher_type": "allgather", "calculate_per_token_loss": False}, marks=slow
    ),
    pytest.param(2, {"ep": 2}, {"moe_fb_overlap": True, **CHUNKS, **OVERLAP}, marks=slow),
    pytest.param(4, {"pp": 2, "vpp": 2, "tp": 2}, FULL | OVERLAP, marks=slow),
    pytest.param(4, {"cp": 2, "tp": 2, "ep": 2}, {"context_parallel_algo": "megatron_cp_algo"}, marks=slow),
    pytest.param(4, {"pp": 4}, {"optimization_level": 0}, marks=slow),
    pytest.param(3, {}, {}, marks=slow),
]


def loss_of(index, log_probs, entropy):
    """Not linear in the scores, and different for each sequence."""
    return (index - 2.5) * log_probs.exp().sum() + log_probs.sum() ** 2 / 50 + (0.3 - index / 10) * entropy.sum()


def expected_of(model, folder):
    """The scores, the loss, and the gradients under the names of files."""
    twin, scores = copy.deepcopy(model), []
    for ids, prompt in zip(SEQUENCES, PROMPTS, strict=True):
        logs = (twin(ids[None]).logits[0, prompt - 1 : -1] / TEMPERATURE).log_softmax(-1)
        scores.append((logs.gather(1, ids[prompt:, None])[:, 0], -(logs.exp() * logs).sum(1)))
    loss, params = sum(loss_of(index, *pair) for index, pair in enumerate(scores)), list(twin.parameters())
    for param, gradient in zip(params, torch.autograd.grad(loss, params, materialize_grads=True), strict=True):
        param.data = gradient.contiguous()
    for name, buffer in twin.named_buffers():
        buffer.zero_() if name.endswith("_bias") else None
    twin.save_pretrained(folder)
    return [torch.stack(pair).detach() for pair in scores], loss.detach(), tensors_in(folder)


def check_scores_and_gradients(layout, build, expected, tolerance=1e-4):
    use_layout(layout)
    model, (scores, loss, gradients) = build(), expected
    indices = own_share(list(range(len(SEQUENCES))))
    inputs = [SEQUENCES[i] for i in indices], [PROMPTS[i] for i in indices]
    options = {"temperature": TEMPERATURE, "micro_batch_tokens": TOKENS_PER_ROW}

    with torch.inference_mode():
        found = library.token_log_probs(model, *inputs, **options)
    assert found.indices == list(range(len(indices)))
    assert all(x.is_contiguous() and not (x.requires_grad or x.is_inference()) for x in found.log_probs)
    assert (found.total_sequences, found.total_tokens) == (len(SEQUENCES), sum(each.shape[1] for each in scores))
    for index, *pair in zip(indices, found.log_probs, found.entropy, strict=True):
        torch.testing.assert_close(torch.stack(pair), scores[index], rtol=tolerance, atol=tolerance)

    def total(batch):
        return sum(map(loss_of, (indices[i] for i in batch.indices), batch.log_probs, batch.entropy))

    # With this optimizer, a step subtracts the gradient from the weights.
    optimizer = library.build_optimizer(model, 1.0, optimizer="sgd", sgd_momentum=0, weight_decay=0, clip_grad=0)
    before = dict(library.stream_weights(model))
    for mode in (torch.no_grad, torch.inference_mode):  # the second call replaces the gradients of the first
        with mode():
            summed = library.compute_gradients(model, *inputs, total, **options)
    assert_close(torch.tensor(summed), loss, "the loss", tolerance)
    assert optimizer.step()[0]
    largest = max(each.abs().max() for each in gradients.values())
    for name, after in library.stream_weights(model):
        scale = max(gradients[name].abs().max(), 1e-2 * largest)
        assert_close(before[name] - after, gradients[name], name, tolerance, scale)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    root = tmp_path_factory.mktemp("moe")
    return root / "model", expected_of(saved_model("qwen3_moe_mixed", root / "model"), root / "gradients")


@pytest.mark.parametrize(("ranks", "layout", "options"), LAYOUTS)
def test_scores_and_gradients_are_those_of_transformers(moe, ranks, layout, options):
    build = functools.partial(library.build_model, moe[0], **options)
    run_on_ranks(ranks, check_scores_and_gradients, layout, build, moe[1])


@slow
@pytest.mark.parametrize("case", ALL_CASES)
def test_each_family(case, tmp_path):
    expected = expected_of(saved_model(case, tmp_path / "model"), tmp_path / "gradients")
    refused = FAMILY_CASES[case].refused if case in FAMILY_CASES else {}
    layout = dict.fromkeys([name for name in ("tp", "pp", "cp") if name not in refused][:2], 2)
    build = functools.partial(library.build_model, tmp_path / "model")
    # That model amplifies rounding: in fp32, transformers' own gradients are 7e-4 from those in float64.
    tolerance = 5e-3 if case == "qwen3_next_dense" else 3e-4
    run_on_ranks(4, check_scores_and_gradients, layout, build, expected, tolerance)


def own_model(folder):
    first, last = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
    config = {"hidden_dropout": 0, "attention_dropout": 0}
    library.load_weights(model := built_by_hand(config=config, pre_process=first, post_process=last), folder)
    return DistributedDataParallel(model.config, DistributedDataParallelConfig(), model)


def test_a_model_built_by_hand_with_megatrons_defaults(tmp_path):
    expected = expected_of(saved_model("qwen3", tmp_path / "model"), tmp_path / "gradients")
    build = functools.partial(own_model, tmp_path / "model")
    run_on_ranks(4, check_scores_and_gradients, {"pp": 2, "tp": 2}, build, expected)


def critic_of_the_manual(folder, layout):
    use_layout(layout)
    page = (Path(__file__).parents[2] / "docs/library.md").read_text()
    exec(re.search(r"### A critic.*?```python\n(.*?)```", page, re.DOTALL)[1], names := {"folder": folder})
    critic, own = names["critic"], own_share(SEQUENCES)
    values = library.token_log_probs(critic, own).log_probs
    optimizer = library.build_optimizer(critic, 0.0)
    library.compute_gradients(critic, own, 1, lambda batch: torch.cat(batch.log_probs).square().sum())
    head = [tensor for name, tensor in critic[0].state_dict().items() if name.startswith("value_head.")]
    return values, optimizer.step()[1], head


def test_the_manuals_critic_gives_values_and_their_gradients(tmp_path):
    trunk = saved_model("qwen3", tmp_path).model
    *_, (values, norm, head) = run_on_ranks(4, critic_of_the_manual, tmp_path, {"tp": 2, "pp": 2})
    head = [tensor.requires_grad_() for tensor in head]
    expected = [F.linear(trunk(ids[None]).last_hidden_state[0, :-1], *head)[:, 0] for ids in SEQUENCES]
    torch.testing.assert_close(values, expected, rtol=1e-4, atol=1e-4)
    gradients = torch.autograd.grad(torch.cat(expected).square().sum(), [*trunk.parameters(), *head])
    assert norm == pytest.approx(torch.cat([each.flatten() for each in gradients]).norm().item(), rel=1e-4)


def check_without_sequences(folder):
    use_layout({"ep": 2})
    model, own = library.build_model(folder, hidden_dropout=0.5), SEQUENCES * dist.get_rank()
    first, second = (library.token_log_probs(model, own) for _ in range(2))
    assert [len(each) for each in first.log_probs] == [len(ids) - 1 for ids in own]
    assert all(map(torch.equal, first.log_probs, second.log_probs)) and model[0].training
    assert library.compute_gradients(model, own, 1, lambda batch: torch.cat(batch.entropy).sum()) > 0
    assert library.compute_gradients(model, [], 1, None) == 0
    assert library.build_optimizer(model, 1.0).step()[1] == 0


def test_a_rank_may_have_no_sequences_and_scoring_has_no_dropout(moe):
    run_on_ranks(2, check_without_sequences, moe[0])


def gradient_norm(model, optimizer, weight=1.0):
    """Each sequence is a micro-batch on every layout. A second data-parallel rank has two empty ones as well."""

    def loss(batch):
        return weight * torch.cat(batch.log_probs).sum() / batch.total_tokens

    library.compute_gradients(model, own_share(random_sequences([9] * 4)), 3, loss, micro_batch_tokens=8)
    return optimizer.step()[1]


def check_loss_scale(folder):
    use_layout({})
    full, own, megatrons = (library.build_model(folder, dtype=each) for each in (None, torch.float16, torch.float16))
    config = OptimizerConfig(lr=0.0, fp16=True, initial_loss_scale=16.0, use_distributed_optimizer=True)
    expected = pytest.approx(gradient_norm(full, library.build_optimizer(full, 0.0)), rel=0.1)
    assert gradient_norm(own, library.build_optimizer(own, 0.0, initial_loss_scale=16.0)) == expected
    assert gradient_norm(megatrons, get_megatron_optimizer(config, megatrons)) == expected


def test_the_loss_is_scaled_for_fp16_whoever_built_the_optimizer(moe):
    run_on_ranks(1, check_loss_scale, moe[0])


def norm_of_extra_losses(folder, layout, options):
    use_layout(layout)
    model = library.build_model(folder, load=False, **options)
    return gradient_norm(model, library.build_optimizer(model, 0.0), weight=0.0)


def test_the_routers_losses_and_mtp_train_also_beside_empty_micro_batches(tmp_path):
    saved_model("deepseek_v3", tmp_path)
    assert run_on_ranks(1, norm_of_extra_losses, tmp_path, {}, {}) == [0]
    for options in ({"moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1}, {"mtp_num_layers": 1}):
        (serial,) = run_on_ranks(1, norm_of_extra_losses, tmp_path, {}, options)
        parallel, _ = run_on_ranks(2, norm_of_extra_losses, tmp_path, {"ep": 2}, options)
        assert serial > 0 and parallel == pytest.approx(serial, rel=1e-4)


def check_bad_input(folder):
    use_layout({"pp": 2})
    model, good = library.build_model(folder), [[1, 2, 3]]
    for sequences, prompts, message in [
        ([[1, VOCABULARY]], 1, f"has the token {VOCABULARY}"),
        ([[1, -100]], 1, "leave out any padding"),
        ([1, 2, 3], 1, "give a list of sequences"),
        ([[]], 1, "one or more token ids"),
        ([[1.0, 2.0]], 1, "torch.float32"),
        (["some text"], 1, "tokenize it"),
        (good, 0, "first token has no probability"),
        (good, [4], "length of 3"),
        (good, None, "prompt_lengths is None"),
        (good, [1, 1], "2 prompt_lengths for 1 sequences"),
        ([[1, 2, 4]], 1, "different sequences"),
        (good, 2, "different sequences"),
    ]:
        with pytest.raises(DataError, match=message):  # on both ranks, though only one has made the mistake
            library.token_log_probs(model, *((sequences, prompts) if dist.get_rank() else (good, 1)))
    for options, error, message in [
        ({"temperature": 0}, ConfigError, "above 0"),
        ({"micro_batch_tokens": 0}, ConfigError, "above 0"),
        ({"temperature": 0.5}, DataError, "different .* temperature"),
    ]:
        with pytest.raises(error, match=message):
            library.token_log_probs(model, good, **(options if dist.get_rank() else {}))
    with pytest.raises(ConfigError, match="the model is a Linear"):
        library.token_log_probs(torch.nn.Linear(1, 1), good)
    if dist.get_rank():
        library.offload(model)
    with pytest.raises(ConfigError, match="offloaded"):
        library.token_log_probs(model, good)
    use_layout({})
    with pytest.raises(ConfigError, match="sum over the tokens"):
        library.compute_gradients(library.build_model(folder), good, 1, lambda batch: batch.log_probs[0])


def test_bad_input_is_the_same_error_on_every_rank(moe):
    run_on_ranks(2, check_bad_input, moe[0])


def test_the_op_leaves_out_padding_and_masked_words():
    logits = (torch.randn(5, 8, dtype=torch.float64) * 30).requires_grad_()
    labels, weights = torch.tensor([0, 5, 2, 2, 1]), torch.randn(5, 2, dtype=torch.float64)
    masked = logits.masked_fill(torch.arange(8) == 3, -torch.inf)
    actual = log_prob_and_entropy(masked, labels, VocabularyShare(6, 8), 9.0)
    logs = (logits[:, [0, 1, 2, 4, 5]] / 9).log_softmax(1)
    expected = torch.stack(
        [logs.gather(1, (labels - (labels > 3).long())[:, None])[:, 0], -(logs * logs.exp()).sum(1)], 1
    )
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, weights) for each in (actual, expected)))


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 40), max_size=30), st.integers(40, 100), st.integers(0, 3))
def test_rows_stay_within_the_capacity_also_if_another_rank_needs_more(lengths, capacity, more):
    rows = balanced(lengths, rows_needed(lengths, capacity) + more)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    assert all(sum(lengths[index] for index in row) <= capacity for row in rows)
    assert len(rows) - more <= 2 * sum(lengths) / capacity + 1
