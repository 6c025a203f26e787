"""GPTModel's surface: initial weights, logits, masks, saved state and users' own parameters."""

import pytest
import torch

from megatron_npu.core import dist_checkpointing, parallel_state
from megatron_npu.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron_npu.core.parameters.sharding import sharding_of
from megatron_npu.core.tensor_parallel import ColumnParallelLinear, model_parallel_cuda_manual_seed
from megatron_npu.core.transformer.enums import AttnMaskType
from megatron_npu.core.transformer.moe.moe_layer import MoELayer
from megatron_npu.errors import ConfigError
from tests import reference
from tests.counting import kept_for_backward
from tests.launcher import run_on_ranks
from tests.models import (
    LENGTH,
    MOE,
    VOCABULARY,
    assert_close,
    assert_shards_equal,
    named_shards,
    randomize,
    tiny_config,
    tiny_gpt,
    use_layout,
)

TOKENS = torch.arange(2 * LENGTH).view(2, LENGTH)


def whole_tensors(model):
    wholes = {}
    for name, tensor, sharding in named_shards(model):
        for box in sharding.boxes:
            wholes.setdefault(name, torch.full(sharding.global_shape, torch.nan))[box.region] = box.view(tensor)
    return wholes


def check_initial_weights(layout):
    model_parallel_cuda_manual_seed(5)
    serial = whole_tensors(tiny_gpt(tiny_config(**{**MOE, "moe_grouped_gemm": False})))
    use_layout(config := tiny_config(**MOE, **layout))
    model_parallel_cuda_manual_seed(5)
    assert assert_shards_equal(tiny_gpt(config), serial, torch.Tensor.detach, tolerance=0)


@pytest.mark.parametrize("layout", [{"tp": 2, "ep": 2}, {"pp": 2, "ep": 2}], ids=str)
def test_initial_weights_do_not_depend_on_the_layout(layout):
    run_on_ranks(4, check_initial_weights, layout)


def test_initial_weights_have_megatrons_spread_and_differ_from_each_other():
    weights = whole_tensors(tiny_gpt(tiny_config(**MOE, hidden_size=128, init_method_std=0.1)))
    first, second = (f"decoder.layers.{index}.mlp.experts.experts.linear_fc" for index in range(2))
    assert weights[f"{first}1.weight"].std() == pytest.approx(0.1, rel=0.05)
    assert weights[f"{first}2.weight"].std() == pytest.approx(0.1 / 2, rel=0.05)
    experts = torch.cat([weights[f"{first}1.weight"], weights[f"{second}1.weight"]])
    assert len(experts[:, 0, 0].unique()) == 8


def weights_of_a_layer_alone(grouped):
    use_layout(config := tiny_config(**{**MOE, "moe_grouped_gemm": grouped}, ep=2))
    model_parallel_cuda_manual_seed(5)
    layer = MoELayer(config)
    return layer.router.weight.tolist(), next(layer.experts.parameters()).tolist()


@pytest.mark.parametrize("grouped", [False, True])
def test_a_layer_built_alone_has_equal_replicas_and_distinct_experts(grouped):
    routers, experts = zip(*run_on_ranks(4, weights_of_a_layer_alone, grouped), strict=True)
    assert routers[0] == routers[1] == routers[3]
    assert experts[0] == experts[2] != experts[1]


def logits_under_tp():
    use_layout(config := tiny_config(tp=2))
    model = tiny_gpt(config)
    weights = randomize([model])
    gathered, own = (model(TOKENS, None, None, runtime_gather_output=gather) for gather in (True, False))
    losses = torch.nn.functional.cross_entropy(gathered.mT, TOKENS, reduction="none")
    assert_close(losses, reference.gpt(weights, config, TOKENS, TOKENS)[0], "the loss")
    return gathered.shape, own[0, 0].isinf().sum().item()


def test_logits_leave_out_the_rows_added_for_tp():
    assert run_on_ranks(2, logits_under_tp) == [((2, LENGTH, VOCABULARY), 0), ((2, LENGTH, VOCABULARY), 1)]


def test_a_mask_between_documents_is_honoured():
    model = tiny_gpt(config := tiny_config())
    mask = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
    mask[1, :, 3:, :3] = True
    expected, _ = reference.gpt(randomize([model]), config, TOKENS, TOKENS, mask)
    assert_close(model(TOKENS, None, mask, labels=TOKENS), expected, "the loss")


@pytest.mark.parametrize(
    ("kind", "mask"),
    [
        (AttnMaskType.padding, torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)),
        (AttnMaskType.causal, torch.zeros(2, 1, 1, LENGTH, dtype=torch.bool)),
    ],
    ids=["a causal mask on a padding spec", "a mask of keys on a causal spec"],
)
def test_the_future_stays_hidden(kind, mask):
    spec = get_gpt_layer_local_spec(qk_layernorm=True)
    spec.submodules.self_attention.params["attn_mask_type"] = kind
    model = GPTModel(config := tiny_config(), spec, VOCABULARY, LENGTH, position_embedding_type="rope")
    expected, _ = reference.gpt(randomize([model]), config, TOKENS, TOKENS)
    assert_close(model(TOKENS, None, mask, labels=TOKENS), expected, "the loss")


def test_a_label_beyond_the_vocabulary_is_refused_and_a_negative_one_has_no_loss():
    model = tiny_gpt(tiny_config())
    with pytest.raises(RuntimeError, match="a label is outside"):
        model(TOKENS, None, None, labels=TOKENS + VOCABULARY)
    losses = model(TOKENS, None, None, labels=torch.full_like(TOKENS, -100))
    losses.sum().backward()
    assert not losses.any() and not model.output_layer.weight.grad.any()


def test_recompute_refuses_autograd_grad_rather_than_lose_gradients():
    model = tiny_gpt(tiny_config(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1))
    with pytest.raises(ConfigError, match="call backward"):
        torch.autograd.grad(model(TOKENS, None, None, labels=TOKENS).sum(), list(model.parameters()), allow_unused=True)


def test_an_id_beyond_the_embedding_is_refused():
    with pytest.raises(RuntimeError, match=f"outside the vocabulary of {VOCABULARY}"):
        tiny_gpt(tiny_config())(TOKENS + VOCABULARY - 3, None, None)


def test_each_kind_of_recompute_keeps_less():
    def kept(**settings):
        model = tiny_gpt(tiny_config(**{**MOE, "moe_grouped_gemm": False}, moe_layer_freq=2, **settings))
        with kept_for_backward(model) as storages:
            losses = model(TOKENS, None, None, labels=TOKENS)
        assert losses.requires_grad
        return sum(storages.values())

    partial = [
        kept(recompute_granularity="selective", recompute_modules=[name]) for name in ("core_attn", "mlp", "moe")
    ]
    full = kept(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
    assert full < min(partial) and max(*partial, kept(recompute_activation_function=True)) < kept()


def save_with_own_parameters(folder):
    use_layout(config := tiny_config(**MOE, tp=2))
    model, rank = tiny_gpt(config), parallel_state.get_tensor_model_parallel_rank()
    layer = model.decoder.layers[1]
    layer.extra = torch.nn.Linear(2, 1, bias=False)
    layer.extra.weight.data.fill_(7)
    layer.split = torch.nn.Parameter(torch.full((2,), float(rank)))
    layer.split.tensor_model_parallel, layer.split.partition_dim = True, 0
    dist_checkpointing.save(model.sharded_state_dict(), folder)
    return sharding_of(layer.extra.weight).replica_id


def test_checkpoint_keys_are_global_and_cover_a_users_own_parameters(tmp_path):
    assert run_on_ranks(2, save_with_own_parameters, tmp_path) == [(0, 0, 0), (0, 1, 0)]
    stored = dist_checkpointing.load_plain_tensors(tmp_path)
    assert stored["decoder.layers.1.mlp.experts.experts.linear_fc1.weight"].shape == (4, 16, 16)
    assert stored["embedding.word_embeddings.weight"].shape == (VOCABULARY, 16)
    assert stored["decoder.layers.1.split"].tolist() == [0, 0, 1, 1]
    assert stored["decoder.layers.1.extra.weight"].tolist() == [[7, 7]]


def test_a_config_that_contradicts_the_process_groups_is_refused():
    config = tiny_config(tp=2)
    with pytest.raises(ConfigError, match="initialize_model_parallel"):
        ColumnParallelLinear(4, 4, config=config, init_method=config.init_method)


def test_a_second_backward_during_an_overlapped_reduction_is_refused():
    config = tiny_config()
    model = DistributedDataParallel(config, DistributedDataParallelConfig(overlap_grad_reduce=True), tiny_gpt(config))
    model(TOKENS, None, None, labels=TOKENS).sum().backward()
    with pytest.raises(ConfigError, match="no_sync"):
        model(TOKENS, None, None, labels=TOKENS).sum().backward()
