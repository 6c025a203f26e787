"""Weights in and out under Hugging Face's names: against `convert`, against transformers, and in bounded memory."""

import json
import re
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from megatron_npu import library
from megatron_npu.core import dist_checkpointing, parallel_state
from megatron_npu.core.lora import LoraConfig, adapter_entries, adapters_off
from megatron_npu.core.models.gpt import GPTModel
from megatron_npu.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron_npu.core.transformer import TransformerConfig
from megatron_npu.errors import CheckpointError, ConfigError
from megatron_npu.tools.convert import find_checkpoint
from tests.launcher import run_on_ranks
from tests.library.setups import ALL_CASES, FAMILY_CASES, assert_identical, random_sequences, saved_model, use_layout
from tests.models import assert_close
from tests.tools.plan.measuring import Meter
from tests.training.commands import pretrain_on
from tests.training.hugging_face.models import TOKENS, VOCABULARY, convert, reopened, tensors_in
from tests.training.lora.runs import RUN

slow = pytest.mark.slow
TARGETS = ["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"]
LAYOUTS = [
    (4, {"tp": 2, "ep": 2}, {}),
    (2, {"pp": 2}, {}),
    (2, {"tp": 2, "ep": 2, "etp": 1}, {"moe_grouped_gemm": False}),
    pytest.param(
        4,
        {"tp": 2, "ep": 2},
        {"moe_tp_extend_ep": True, "moe_permutation_async_comm": True, "moe_token_dispatcher_type": "alltoall_seq"},
        marks=slow,
    ),
    pytest.param(4, {"pp": 2, "vpp": 2, "cp": 2}, {}, marks=slow),
    pytest.param(4, {"pp": 2, "vpp": 2, "v": True, "ep": 2}, {}, marks=slow),
    pytest.param(2, {"pp": 2}, {"num_layers_in_first_pipeline_stage": 1}, marks=slow),
    pytest.param(2, {"pp": 2}, {"noop_layers": (0, 3)}, marks=slow),
    pytest.param(2, {}, {}, marks=slow),
]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    saved_model("qwen3_moe_mixed", folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module", params=["full", "lora", "lora in bf16"])
def trained(request, base, tmp_path_factory):
    """A checkpoint of one step, how to build its model, and what `convert` makes of it."""
    root, flags, options = tmp_path_factory.mktemp("run"), "", {}
    if "lora" in request.param:
        flags = f"--lora-target-modules {' '.join(TARGETS)} --lora-r 4 --lora-alpha 6"
        options["lora"] = LoraConfig(TARGETS, 4, 6)
    if "bf16" in request.param:
        flags, options["dtype"] = f"{flags} --bf16", torch.bfloat16
    pretrain_on(1, f"{RUN} --load {base} {flags} --train-iters 1 --global-batch-size 1 --lr 0.1 --save {root}/run")
    converted = tensors_in(convert(root / "run", root / "hf", "hf"))
    moved = [name for name, first in tensors_in(base).items() if (converted[name] - first).abs().max() > 0.01]
    assert any(".experts." in name for name in moved) and any("k_proj" in name for name in moved)
    return find_checkpoint(root / "run"), options, converted


def least_bytes(model, **options):
    with pytest.raises(ConfigError, match="max_bytes is 1,") as error:
        library.stream_weights(model, 1, **options)
    return int(re.search(r"raise it to (\d+)", str(error.value))[1])


def check_memory(model, expected):
    """The stream's peak, with its buffer, stays within `max_bytes`. The least that it accepts is not far too high."""
    least = least_bytes(model)
    for max_bytes in (least, least + 5000):
        with Meter() as meter:
            for chunk in model:  # the meter would otherwise take the first view of a weight for new memory
                chunk.state_dict()
            before = meter.peak = meter.now
            for name, tensor in library.stream_weights(model, max_bytes):
                assert torch.equal(tensor, expected[name]) and tensor.is_contiguous()
        assert 0.5 * least < meter.peak - before <= max_bytes


def check_streaming(layout, options, base, checkpoint, expected):
    use_layout(layout)
    noops = options.get("noop_layers")
    if noops:  # the checkpoint numbers its layers without them
        library.load_weights(model := library.build_model(base, **options | {"lora": None}), expected)
    else:
        model = library.build_model(base, **options)
        states = [chunk.sharded_state_dict() for chunk in model]
        dist_checkpointing.load(
            dict(enumerate(map(adapter_entries, states) if "lora" in options else states)), checkpoint
        )
    streamed = list(library.stream_weights(model))
    assert len(streamed) == len(expected)
    assert_identical(streamed, expected)
    check_memory(model, expected)


@pytest.mark.parametrize(("ranks", "layout", "options"), LAYOUTS)
def test_streamed_weights_are_those_of_convert_and_stay_within_max_bytes(base, trained, ranks, layout, options):
    checkpoint, built_with, expected = trained
    run_on_ranks(ranks, check_streaming, layout, options | built_with, base, checkpoint, expected)


def check_streams(base):
    use_layout({"tp": 2})
    model, files = library.build_model(base), tensors_in(base)
    optimizer = library.build_optimizer(model, 0.0)
    assert_identical(library.stream_weights(model, least_bytes(model) + 5000 * dist.get_rank()), files)
    with torch.inference_mode():
        stream = library.stream_weights(model)
        assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for _, tensor in library.stream_weights(model))
    assert_identical(stream, files)
    for change, message in [(optimizer.step, "made a step"), (lambda: library.offload(model), "were offloaded")]:
        next(stream := library.stream_weights(model))
        change()
        with pytest.raises(ConfigError, match=message):
            list(stream)


def test_a_stream_takes_the_ranks_least_bound_and_refuses_weights_that_changed_meanwhile(base):
    run_on_ranks(2, check_streams, base)


def check_family(folder, state, layout):
    use_layout(layout)
    files = tensors_in(folder)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "--|without --")  # no default is reported as an option without a use
        model = library.build_model(folder, trainable=False)
    assert_identical(library.stream_weights(model), files)
    assert_identical(library.stream_weights(model, in_memory_names=True), state) if state else None
    for source in (state, reversed(files.items())) if state else (files,):
        library.load_weights(fresh := library.build_model(folder, load=False, trainable=False), source)
        assert_identical(library.stream_weights(fresh), files)


@pytest.mark.parametrize(
    "case", [case if case in ("qwen2", "mixtral") else pytest.param(case, marks=slow) for case in ALL_CASES]
)
def test_each_family_goes_in_and_out_under_both_kinds_of_names(case, tmp_path):
    model = saved_model(case, folder := tmp_path / "model")
    state = {} if case in FAMILY_CASES and FAMILY_CASES[case].reference else dict(model.state_dict())
    for layout in ({"pp": 2}, {"tp": 2}):
        if not (case in FAMILY_CASES and layout.keys() & FAMILY_CASES[case].refused):
            run_on_ranks(2, check_family, folder, state, layout)


def check_from_another_model(base):
    """The source's iterator holds collectives, and the optimizer must not put the old weights back."""
    use_layout({"tp": 2, "ep": 2, "etp": 1})
    source = library.build_model(base, dtype=torch.bfloat16, trainable=False)
    with torch.inference_mode():
        model = library.build_model(base, dtype=torch.bfloat16, load=False)
        optimizer = library.build_optimizer(model, lr=0.0)
        library.load_weights(model, library.stream_weights(source, 2**16))
    library.compute_gradients(model, random_sequences([5]), 1, lambda scores: scores.log_probs[0].sum())
    assert optimizer.step()[0]
    assert_identical(library.stream_weights(model), library.stream_weights(source))


def test_one_model_loads_from_the_stream_of_another_and_its_master_weights_follow(base):
    run_on_ranks(2, check_from_another_model, base)


def check_bad_sources(folder):
    use_layout({"pp": 2})
    model, good, norm = library.build_model(folder), tensors_in(folder), "model.norm.weight"
    others = {name: tensor for name, tensor in good.items() if name != norm}
    for source, message in [
        (others, f"missing: {norm}"),
        (good | {"model.nrom.weight": good[norm]}, "without a counterpart: model.nrom.weight"),
        (good | {norm: good[norm][1:]}, rf"wrong shape: {norm} \(\[31\], not \[32\]"),
        (good | {norm: good[norm].to(torch.float8_e4m3fn)}, "dequantise"),
        (good | {norm: good[norm].numpy()}, "not a whole tensor"),
        (good | {"lm_head.weight": good["model.embed_tokens.weight"] + 1}, "ties the output layer"),
        ([*good.items(), (norm, good[norm] + 1)], "came twice"),
        (others if dist.get_rank() else good, f"missing: {norm}"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            library.load_weights(model, source)
    library.load_weights(model, {norm: 2 * good[norm]}, partial=True)
    assert_identical(library.stream_weights(model), good | {norm: 2 * good[norm]})


def test_a_bad_source_is_the_same_error_on_every_rank(tmp_path):
    saved_model("qwen2", tmp_path)
    run_on_ranks(2, check_bad_sources, tmp_path)


class Critic(GPTModel):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        del self.output_layer
        self.value_head = torch.nn.Linear(self.config.hidden_size, 1)


class SavesCopies(GPTModel):
    def sharded_state_dict(self, *args, **kwargs):
        entries = super().sharded_state_dict(*args, **kwargs)
        entries["output_layer.weight"].data = entries["output_layer.weight"].data.clone()
        return entries


def built_by_hand(kind=GPTModel, config=(), **changes):
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_query_groups": 2, "kv_channels": 16}
    maths = {"normalization": "RMSNorm", "layernorm_epsilon": 1e-3, "qk_layernorm": True, "add_bias_linear": False}
    maths |= {"gated_linear_unit": True, "activation_func": F.silu, "ffn_hidden_size": 48}
    config = TransformerConfig(**sizes | maths | dict(config))
    options = {"vocab_size": VOCABULARY, "max_sequence_length": 16, "position_embedding_type": "rope"} | changes
    return kind(config, get_gpt_decoder_block_spec(config), **options).eval()


def check_own_models(folder, logits):
    use_layout({"tp": 2})
    files, model = tensors_in(folder), built_by_hand(parallel_output=False)
    with pytest.raises(ConfigError, match="give config_folder"):
        library.load_weights(model, files)
    library.load_weights(model, files, config_folder=folder)
    assert_close(model(TOKENS, None, None)[..., :VOCABULARY], logits, "logits", 1e-4)
    for changes, name in [
        ({"rotary_base": 1e6}, "RoPE"),
        ({"position_embedding_type": "none"}, "RoPE"),
        ({"rope_scaling": True}, "RoPE"),
        ({"vocab_size": 64}, "vocab_size is 64"),
        ({"share_embeddings_and_output_weights": True}, "share_embeddings"),
        ({"config": {"layernorm_epsilon": 1e-5}}, "layernorm_epsilon is 1e-05"),
        ({"config": {"activation_func": F.gelu}}, "activation_func"),
        ({"config": {"softmax_scale": 1.0}}, "softmax_scale"),
        ({"config": {"rotary_interleaved": True}}, "rotary_interleaved"),
    ]:
        with pytest.raises(ConfigError, match=f"the model's {name}"):
            library.load_weights(built_by_hand(**changes), folder)

    with pytest.raises(CheckpointError, match="gives a copy of output_layer"):
        library.load_weights(built_by_hand(SavesCopies), files, config_folder=folder)

    ignore = "output_layer.", "value_head."
    for critic in (built_by_hand(Critic), library.build_model(folder, model_class=Critic, load=False)):
        with pytest.raises(CheckpointError, match=r"missing: output_layer.*counterpart: value_head"):
            library.load_weights(critic, folder)
        library.load_weights(critic, folder, ignore=ignore)
        library.load_weights(critic, files, ignore=ignore)
        with pytest.raises(CheckpointError, match="ignore"):
            library.stream_weights(critic)
        streamed = dict(library.stream_weights(critic, ignore=ignore))
        assert_identical(streamed | {"lm_head.weight": files["lm_head.weight"]}, files)


def test_a_model_built_by_hand_takes_the_weights_only_if_it_computes_the_same(tmp_path):
    run_on_ranks(2, check_own_models, tmp_path, saved_model("qwen3", tmp_path)(TOKENS).logits.detach())


def check_saving(base, out):
    use_layout({"pp": 2})
    torch.manual_seed(dist.get_rank())
    model = library.build_model(base, lora=LoraConfig(TARGETS, 4))
    optimizer = library.build_optimizer(model, lr=0.05)
    library.compute_gradients(model, TOKENS, 1, lambda scores: -torch.cat(scores.log_probs).sum())
    optimizer.step()
    with adapters_off(model):
        assert_identical(library.stream_weights(model), tensors_in(base))
        with pytest.raises(ConfigError, match="inside adapters_off"):
            library.compute_gradients(model, TOKENS, 1, None)
    library.save_weights(model, out)
    with pytest.raises(CheckpointError, match="not an empty folder"):
        library.save_weights(model, out)
    return torch.stack(library.token_log_probs(model, TOKENS).log_probs)


@torch.no_grad()
def test_a_saved_folder_computes_in_transformers_what_the_adapted_model_does(base, tmp_path):
    _, log_probs = run_on_ranks(2, check_saving, base, tmp_path / "out")
    saved, first = (
        reopened(folder)(TOKENS).logits[:, :-1].log_softmax(-1).gather(2, TOKENS[:, 1:, None])[..., 0]
        for folder in (tmp_path / "out", base)
    )
    assert_close(log_probs, saved, "log-probabilities", 1e-4)
    assert (saved - first).mean() > 0.1


def check_tokenizer_files(folder, out):
    use_layout({})
    library.save_weights(library.build_model(folder), out)


def test_a_folders_tokenizer_goes_into_the_saved_folder(tmp_path):
    saved_model("qwen2", folder := tmp_path / "model")
    (folder / "tokenizer.json").write_text("{}")
    run_on_ranks(1, check_tokenizer_files, folder, tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"


def check_mtp(folder, out):
    use_layout({"pp": 2})
    library.save_weights(library.build_model(folder, mtp_num_layers=1), out / "with")
    with_mtp, without = tensors_in(out / "with"), tensors_in(folder)
    assert any(".eh_proj." in name for name in with_mtp)
    model = library.build_model(out / "with", mtp_num_layers=1, load=False)
    library.load_weights(model, with_mtp)
    assert_identical(library.stream_weights(model), with_mtp)
    library.load_weights(model := library.build_model(out / "with"), with_mtp)
    library.save_weights(model, out / "without")
    assert_identical(tensors_in(out / "without"), without)


def test_mtp_layers_are_built_only_if_asked_for(tmp_path):
    saved_model("deepseek_v3", tmp_path / "base")
    run_on_ranks(2, check_mtp, tmp_path / "base", tmp_path)
    configs = [json.loads((tmp_path / name / "config.json").read_text()) for name in ("with", "without")]
    assert [config["num_nextn_predict_layers"] for config in configs] == [1, 0]


def check_building(base):
    parallel_state.destroy_model_parallel()
    with pytest.raises(ConfigError, match=r"call library\.initialize"):
        library.build_model(base)
    use_layout({})
    for options, message in [
        ({"moe_groupd_gemm": True}, "did you mean moe_grouped_gemm"),
        ({"tensor_model_parallel_size": 2}, "follows the process groups"),
        ({"bf16": True}, "follows the argument dtype"),
        ({"dtype": "bfloat16"}, "use torch.bfloat16"),
        ({"hidden_size": 64}, "contradicts"),
        ({"recompute_granularity": "all"}, "use one of full, selective"),
    ]:
        with pytest.raises(ConfigError, match=message):
            library.build_model(base, **options)
    for options, message in [
        ({"moe_aux_loss_coeff": 0.1, "moe_router_load_balancing_type": "softmax_topk"}, "has no balance loss"),
        ({"moe_fb_overlap": True}, "moe-fb-overlap does nothing"),
        ({"swap_layer_input": True}, "swap-layer-input does nothing"),
        ({"mtp_loss_scaling_factor": 0.5}, "no use for --mtp-loss"),
    ]:
        with pytest.warns(UserWarning, match=message):
            library.build_model(base, load=False, **options)
    with pytest.raises(ConfigError, match="Download a model of the Hub first"):
        library.build_model("Qwen/Qwen3-30B-A3B" if dist.get_rank() else base)
    with pytest.raises(ConfigError, match="trainable=True"):
        library.build_optimizer(library.build_model(base, trainable=False), 1e-3)
    wrapped = torch.nn.parallel.DistributedDataParallel(library.build_model(base)[0].module)
    assert_identical(library.stream_weights(wrapped), tensors_in(base))
    with pytest.raises(ConfigError, match="not in torch's"):
        library.compute_gradients(wrapped, TOKENS, 1, None)
    with pytest.raises(ConfigError, match="did you mean weight_decay"):
        library.build_optimizer(library.build_model(base), 1e-3, weightdecay=0)


def test_mistakes_in_building_name_their_fix(base):
    run_on_ranks(2, check_building, base)


def random_weights(base):
    use_layout({})
    state = torch.manual_seed(dist.get_rank()).get_state()
    weights = library.build_model(base, load=False, model_class=Critic)[0].state_dict()
    assert torch.equal(torch.get_rng_state(), state) and weights["embedding.word_embeddings.weight"].any()
    return {name: tensor for name, tensor in weights.items() if name.endswith(".weight")}


def test_replicas_start_alike_whatever_torchs_seeds_which_stay_as_they_were(base):
    assert_identical(*run_on_ranks(2, random_weights, base))
