"""A model that was built on the meta device equals one that was built directly."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from megatron_npu.core.fsdp2 import ParallelEngine
from megatron_npu.errors import CheckpointError, ConfigError
from tests.core.fsdp2.engine_cases import assert_close, engine_config, micro_batch, tiny_model
from tests.launcher import RankError, run_on_ranks

pytest.importorskip("transformers")

TIED = {"tie_word_embeddings": True, "attention_bias": True, "pad_token_id": 3}


@contextlib.contextmanager
def empty_tensors_hold_nan():
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty(1).isnan()
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def from_meta(family, layout, folder=None, seed=0, **changes):
    with empty_tensors_hold_nan():
        return ParallelEngine(engine_config(**layout), tiny_model(family, "meta", seed, **changes), "meta", folder)


def whole_weights(engine):
    return {name: parameter.full_tensor().detach() for name, parameter in engine.model.named_parameters()}


def load_and_compare(family, layout, changes, folder):
    direct, read, elements = tiny_model(family, seed=5, **changes), WeightFiles.read, []
    direct.save_pretrained(folder, max_shard_size="30KB")
    torch.distributed.barrier()

    def counted(*arguments):
        elements.append((part := read(*arguments)).numel())
        return part

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightFiles, "read", counted)
        engine = from_meta(family, layout, folder, **changes)
    assert sum(elements) == sum(parameter.to_local().numel() for parameter in engine.parameters())
    torch.testing.assert_close(whole_weights(engine), dict(direct.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(dict(engine.model.named_buffers()), dict(direct.named_buffers()), rtol=0, atol=0)
    batch = micro_batch("plain", 0)
    assert_close(engine(batch["input_ids"]).logits, direct(batch["input_ids"]).logits, "the logits")
    for model in (engine, direct):
        model(**batch).loss.backward()
    for name, plain in direct.named_parameters():
        assert_close(engine.model.get_parameter(name).grad, plain.grad, name)
    return engine.model.lm_head.weight is engine.model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("family", "layout", "changes"),
    [
        ("qwen3_moe", {"fsdp": 2, "tp": 2, "ep": 2, "efsdp": 2}, {}),
        ("mixtral", {"fsdp": 4, "cp": 2, "ep": 2}, {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}),
        ("llama", {"fsdp": 2, "tp": 2}, {**TIED, "intermediate_size": 22}),
        ("gpt_oss", {"fsdp": 4, "efsdp": 2}, {}),
    ],
)
def test_each_rank_reads_its_share_and_gets_all_buffers(family, layout, changes, tmp_path):
    if "intermediate_size" in changes and torch.__version__ < "2.8":  # TP and FSDP together do not divide its rows
        with pytest.raises(RankError, match=r"ConfigError: torch .* cannot shard LlamaDecoderLayer"):
            run_on_ranks(4, load_and_compare, family, layout, changes, tmp_path)
        return
    are_tied = run_on_ranks(4, load_and_compare, family, layout, changes, tmp_path)
    assert are_tied == [family == "llama"] * 4


def initial_weights(layout, seed):
    seed += torch.distributed.get_rank()  # the first rank's counts
    return whole_weights(from_meta("qwen3_moe", layout, seed=seed, **TIED))


def test_initial_weights_are_the_models_own_and_the_same_on_every_layout():
    plain, other = (run_on_ranks(2, initial_weights, {"fsdp": 2}, seed)[0] for seed in (0, 7))
    for weights in run_on_ranks(4, initial_weights, {"fsdp": 2, "tp": 2, "ep": 2, "efsdp": 2}, 0):
        torch.testing.assert_close(weights, plain, rtol=0, atol=0)
    for name, weight in plain.items():
        if weight.ndim == 1:
            assert weight.eq("norm" in name).all(), name
        else:
            assert 0.11 < weight.std() < 0.19 and not weight.equal(other[name]), name
    assert not plain["model.embed_tokens.weight"][3].any()
    stacks = [plain[f"model.layers.{layer}.mlp.experts.down_proj"] for layer in (0, 1)]
    assert len(torch.cat(stacks).unique(dim=0)) == 8


def incomplete_files(folder):
    folder = folder / str(torch.distributed.get_rank())
    folder.mkdir()
    direct = tiny_model("qwen3_moe", seed=5, attention_bias=True)
    stacked, path = {name: weight.bfloat16() for name, weight in direct.state_dict().items()}, folder / "w.safetensors"
    bias, first = "model.layers.0.self_attn.q_proj.bias", "model.layers.0.mlp.experts"

    def load(weights):
        save_file({name: weight for name, weight in weights.items() if weight is not None}, path)
        return from_meta("qwen3_moe", {"fsdp": 2, "ep": 2}, folder, attention_bias=True)

    with pytest.raises(FileNotFoundError, match="Download the weights"):
        from_meta("qwen3_moe", {}, folder)
    with pytest.warns(UserWarning, match=f"lacks 1 parameters, which start at random: {bias}"):
        loaded = whole_weights(load({**stacked, bias: None, "unknown": torch.ones(1)}))
    expected = {**{name: weight.float() for name, weight in load_file(path).items()}, bias: torch.zeros(32)}
    torch.testing.assert_close({**loaded, "unknown": torch.ones(1)}, expected, rtol=0, atol=0)
    one_expert = {f"{first}.down_proj": None, f"{first}.0.down_proj.weight": torch.ones(32, 12)}
    for changes, message in [
        (one_expert, r"experts.1.down_proj.weight of shape \[32, 12\], and .* lacks it"),
        ({bias: None, "model.layers.0.attention.bias": torch.ones(32)}, "and has model.layers.0.attention.bias"),
        ({bias: torch.ones(32).to(torch.float8_e4m3fn)}, "is quantised"),
        ({bias: torch.ones(33)} if torch.distributed.get_rank() else {}, r"has \[33\]"),
        ({**dict.fromkeys(stacked), "unknown": torch.ones(1)}, "none of the model's weights"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            load({**stacked, **changes})


def test_a_missing_parameter_starts_at_random_alone_and_files_that_do_not_fit_fail_on_all_ranks(tmp_path):
    run_on_ranks(2, incomplete_files, tmp_path)


def own_model_under_another_prefix(folder):
    with torch.device("meta"):
        model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(4, 4, bias=False)]), "head": nn.Linear(4, 4)})
    weights = {"old.blocks.0.weight": torch.eye(4), "head.weight": torch.eye(4), "head.bias": torch.ones(4)}
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"lacks blocks\.0\.weight, and has old\.blocks\.0\.weight"):
        ParallelEngine(engine_config(), model, "meta", folder)


def test_without_transformers_rules_a_layer_under_another_prefix_is_refused(tmp_path):
    run_on_ranks(1, own_model_under_another_prefix, tmp_path)


def buffers_of_ones_own():
    model = tiny_model("llama", "meta")
    model.model.register_buffer("table", torch.arange(3), persistent=False)
    assert ParallelEngine(engine_config(), model, "meta").model.model.table.tolist() == [0, 1, 2]
    for dtype in (torch.float32, torch.int64):
        model = tiny_model("llama", "meta")
        model.model.register_buffer("table", torch.empty(3, dtype=dtype, device="meta"), persistent=False)
        with pytest.raises(ConfigError, match=r"model\.table is in no weight file"):
            ParallelEngine(engine_config(), model, "meta")


def test_a_real_buffer_is_kept_and_one_that_nothing_sets_is_an_error():
    run_on_ranks(2, buffers_of_ones_own)
