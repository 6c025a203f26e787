"""GPT-OSS as it is published: its config's keys, and experts in MXFP4."""

import json
import shutil
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from megatron_npu.errors import CheckpointError, ConfigError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training.hugging_face.config import ModelConfig
from tests.training.commands import EP, MOE, TP, figures, pretrain_on
from tests.training.engines.fsdp2 import commands as fsdp2
from tests.training.hugging_face.families.case import Case
from tests.training.hugging_face.families.gpt_oss_case import TINY
from tests.training.hugging_face.models import TOKENS, convert, flags_for, tensors_in
from tests.training.lora.runs import RUN, assert_near

MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
STACK = "model.layers.0.mlp.experts.down_proj"
# gpt-oss-20b's, with the keys that transformers does not write.
PUBLISHED = {
    **{"model_type": "gpt_oss", "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 24},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "vocab_size": 201088},
    **{"num_local_experts": 32, "num_experts_per_tok": 4, "experts_per_token": 4, "initial_context_length": 4096},
    **{"attention_bias": True, "hidden_act": "silu", "swiglu_limit": 7.0, "rope_theta": 150000, "sliding_window": 128},
    "layer_types": ["sliding_attention", "full_attention"] * 12,
    "rope_scaling": {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False},
    "quantization_config": MXFP4,
}


def decoded(blocks, scales):
    return pytest.importorskip("transformers.integrations.mxfp4").convert_moe_packed_tensors(blocks, scales)


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A model in MXFP4, and the same one as transformers decodes it."""
    root, sizes = tmp_path_factory.mktemp("mxfp4"), {"intermediate_size": 96, "hidden_size": 64}
    Case("", "gpt_oss", TINY | sizes).random_model().save_pretrained(root / "plain")
    plain, config = tensors_in(root / "plain"), json.loads((root / "plain/config.json").read_text())
    narrow = dict(plain)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = narrow.pop(name).shape
        blocks = narrow[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = narrow[f"{name}_scales"] = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
        plain[name] = decoded(blocks, scales).clone()
    return write(root / "narrow", narrow, config | {"quantization_config": MXFP4}), write(root / "exact", plain, config)


def test_the_published_config_and_the_keys_that_it_may_leave_out():
    model = ModelConfig(PUBLISHED, "config.json").architecture
    assert [layer.mixer.sliding_window for layer in model.layers] == [128, None] * 12
    assert model.settings()["yarn_correction_range_round_to_int"] is False
    kept = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
    assert ModelConfig({key: PUBLISHED[key] for key in kept} | {"num_experts": 32}, "config.json").architecture == model
    for key, value in {"attention_bias": False, "swiglu_alpha": 1.0}.items():
        with pytest.raises(ConfigError, match=f"has {key} {value}, and only"):
            ModelConfig(PUBLISHED | {key: value}, "config.json")


def spans(size):
    return st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True).map(lambda ends: slice(*sorted(ends)))


@settings(max_examples=40)
@given(region=st.tuples(spans(4), spans(96), spans(64)))
def test_a_region_is_decoded_from_its_own_blocks_alone(folders, region):
    narrow, exact = map(WeightFiles, folders)
    assert narrow.shapes == exact.shapes
    with mock.patch.object(narrow, "read", wraps=narrow.read) as read:
        assert torch.equal(narrow.read(STACK, region), exact.read(STACK, region))
    (stored,) = (call.args[1] for call in read.call_args_list if call.args[0].endswith("_blocks"))
    assert stored[:2] == region[::2] and 32 * (stored[2].stop - stored[2].start) < region[1].stop - region[1].start + 63


def test_every_byte_under_every_finite_scale(tmp_path):
    blocks = torch.arange(256, dtype=torch.uint8).view(1, 1, 16, 16).expand(1, 253, 16, 16)
    scales = torch.arange(253, dtype=torch.uint8).view(1, 253, 1).expand(1, 253, 16)
    files = WeightFiles(write(tmp_path, {"w_blocks": blocks, "w_scales": scales}, {"quantization_config": MXFP4}))
    assert torch.equal(files.read("w"), decoded(blocks, scales))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w_scales": None}, "are not MXFP4's bytes"),
        ({"w_scales": torch.ones(2, 3, 2, dtype=torch.uint8)}, "are not MXFP4's bytes"),
        ({"w_scales": torch.ones(2, 3, 1)}, "are not MXFP4's bytes"),
        ({"w": torch.ones(2, 32, 3)}, "has both w and w_blocks"),
    ],
)
def test_blocks_and_scales_that_do_not_fit_are_refused(changes, message, tmp_path):
    whole = {"w_blocks": torch.ones(2, 3, 1, 16, dtype=torch.uint8), "w_scales": torch.ones(2, 3, 1, dtype=torch.uint8)}
    tensors = {name: x for name, x in (whole | changes).items() if x is not None}
    with pytest.raises(CheckpointError, match=message):
        WeightFiles(write(tmp_path, tensors, {"quantization_config": MXFP4}))


def test_mxfp4_loads_and_exports_as_its_decoded_copy(folders, tmp_path):
    narrow, exact = folders
    back = convert(convert(narrow, tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    torch.testing.assert_close(tensors_in(back), tensors_in(exact), rtol=0, atol=0)
    assert json.loads((back / "config.json").read_text()) == json.loads((exact / "config.json").read_text())
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(back, dtype=torch.float32)
    with torch.no_grad():
        assert_near(load_folder(flags_for(narrow))(TOKENS, None, None), model(TOKENS).logits, "logits")


@pytest.mark.slow
def test_mxfp4_trains_as_its_decoded_copy_where_ranks_cut_its_blocks(folders, tmp_path):
    flags = f"{RUN} {TP} {EP} --moe-grouped-gemm --moe-token-dispatcher-type alltoall --train-iters 2"
    lora = "--lora-target-modules linear_fc1 linear_fc2 --lora-r 4"
    found = [figures(pretrain_on(4, f"{flags} {lora} --load {x} --save {tmp_path / x.name}")) for x in folders]
    assert found[0] == found[1]
    merged = [tensors_in(convert(tmp_path / x.name, tmp_path / f"{x.name}.hf", "hf")) for x in folders]
    torch.testing.assert_close(*merged, rtol=0, atol=0)


@pytest.mark.slow
def test_the_fsdp2_trainer_reads_mxfp4_too(folders, tmp_path):
    fsdp2.write_records(tmp_path / "records.jsonl")
    found, tokenizer = [], fsdp2.write_model(tmp_path / "tokenizer", "gpt_oss")
    for source in folders:
        folder = shutil.copytree(source, shutil.copytree(tokenizer, tmp_path / source.name), dirs_exist_ok=True)
        out, flags = tmp_path / f"{source.name}.out", "--parallel.ep_size 2 --model.init_model_with_meta_device"
        log = fsdp2.fsdp2_on(2, folder, tmp_path / "records.jsonl", out, flags)
        found.append((figures(log), tensors_in(out / "huggingface")))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1], rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_trained_from_megatrons_flags_is_exported_as_gpt_oss(tmp_path):
    own = "--quick-geglu --glu-linear-offset 1 --activation-func-clamp-value 0.05 --softmax-type learnable"
    own += " --window-size 3,0 --window-attn-skip-freq 2 --train-iters 2 --lr 0.05"
    kept = [word for word in MOE.split() if word not in ("--swiglu", "--disable-bias-linear", "--qk-layernorm")]
    pretrain_on(1, f"{' '.join(kept)} {own} --save {tmp_path}/run")
    folder = convert(tmp_path / "run", tmp_path / "hf", "hf")
    model = pytest.importorskip("transformers").AutoModelForCausalLM.from_pretrained(folder)
    assert type(model).__name__ == "GptOssForCausalLM"
    with torch.no_grad():
        tokens = TOKENS % model.config.vocab_size
        assert_near(load_folder(flags_for(folder))(tokens, None, None), model(tokens).logits, "logits")
