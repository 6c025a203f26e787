"""`fsdp2` starts from the folder that it is given, resumes only under that model, and exports it whole."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from megatron_npu.errors import UserError
from megatron_npu.training.hugging_face import read_assets
from tests.training.commands import BASE, figures, logged_steps, refusal_on
from tests.training.engines.fsdp2.architectures import toy_model
from tests.training.engines.fsdp2.commands import fsdp2_on, word_tokenizer, write_model, write_records
from tests.training.engines.fsdp2.test_architectures import ONE_STEP, SAMPLES, write_corpus
from tests.training.hugging_face.models import convert, refusal, reopened, tensors_in

transformers = pytest.importorskip("transformers")
PATHS = pytest.mark.parametrize("path", ["", "--model.init_model_with_meta_device"], ids=["cpu", "meta"])


@pytest.fixture
def train(tmp_path):
    write_records(tmp_path / "records.jsonl", count=8)

    def run(folder, flags="", steps=1, ranks=1, out="out"):
        flags += f" --training.max_steps {steps}"
        return fsdp2_on(ranks, folder, tmp_path / "records.jsonl", tmp_path / out, flags)

    return run


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))
    return folder


def edit_weights(folder, changes):
    tensors = tensors_in(folder) | changes
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, folder / "model.safetensors")
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@PATHS
@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.gate.e_score_correction_bias"])
def test_a_missing_weight_is_an_error_unless_it_is_allowed(path, name, train, tmp_path):
    folder = edit_weights(write_model(tmp_path / "model", "glm4_moe", n_group=1, topk_group=1), {name: None})
    with pytest.raises(UserError, match=f"lacks 1 weights, such as {name}; .* model.allow_missing_weights"):
        train(folder, path)
    train(folder, f"{path} --model.allow_missing_weights")
    reopened(tmp_path / "out/huggingface")
    assert list(logged_steps(train(folder, f"{path} --training.save_hf_weights false", steps=2))) == [2]


@PATHS
def test_weights_that_would_be_misread_are_refused(path, train, tmp_path):
    folder = write_model(tmp_path / "model", "llama")
    embedding = tensors_in(folder)["model.embed_tokens.weight"]
    with pytest.raises(UserError, match="Set tie_word_embeddings to false"):
        train(edit_weights(folder, {"lm_head.weight": -embedding}), path)
    train(edit_config(folder, tie_word_embeddings=False), path, out="untied")
    with pytest.raises(UserError, match=r"lm_head\.weight in .* is quantised"):
        train(edit_weights(folder, {"lm_head.weight": embedding.to(torch.float8_e4m3fn)}), path)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (folder / name).write_text("{}")
    with pytest.raises(UserError, match="holds a PEFT adapter"):
        train(folder, path)


@pytest.mark.parametrize(("path", "ranks"), [("", 1), ("--model.init_model_with_meta_device --parallel.ep_size 2", 2)])
def test_a_folder_in_fp8_blocks_trains_and_exports_as_its_dequantised_copy(path, ranks, train, tmp_path):
    plain, generator = write_model(tmp_path / "plain", "qwen3_moe"), torch.Generator().manual_seed(0)
    untrained = "mtp.eh_proj.weight"
    matrices = {key: x for key, x in tensors_in(plain).items() if "_proj." in key} | {untrained: torch.ones(9, 7)}
    narrow, exact = {}, {}
    for key, matrix in matrices.items():  # the blocks divide neither the matrices nor a rank's share of them
        rows, columns = matrix.shape
        scales = torch.rand(-(-rows // 5), -(-columns // 6), generator=generator) / 50
        narrow |= {key: (matrix * 100).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        exact[key] = narrow[key].float() * torch.kron(scales, torch.ones(5, 6))[:rows, :columns]
    fp8 = edit_weights(shutil.copytree(plain, tmp_path / "fp8"), narrow)
    edit_config(fp8, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [5, 6]})
    edit_weights(plain, exact | {untrained: exact[untrained].bfloat16()})

    path += " --training.lr_scheduler_type constant"
    expected = figures(train(plain, path, steps=2, ranks=ranks, out="expected"))
    assert figures(train(fp8, path, ranks=ranks) + train(fp8, path, steps=2, ranks=ranks)) == expected
    exports = tmp_path / "out/huggingface", tmp_path / "expected/huggingface"
    torch.testing.assert_close(*map(tensors_in, exports), rtol=0, atol=0)
    assert config_of(exports[0]) == config_of(exports[1]) and untrained in tensors_in(exports[0])

    with pytest.raises(UserError, match="describes quantised weights"):
        train(edit_config(fp8, quantization_config={"quant_method": "gptq", "bits": 4}), out="refused")


def test_a_model_that_transformers_cannot_build_is_named(train, tmp_path):
    folder = edit_config(write_model(tmp_path / "model", "llama"), hidden_act="unknown")
    with pytest.raises(UserError, match=r"a llama, is no causal language model that transformers can build: 'unknown'"):
        train(folder)


def test_the_file_that_the_config_names_is_the_one_that_is_read(train, tmp_path):
    folder = write_model(tmp_path / "model", "llama")
    expected = logged_steps(train(folder, out="plain"))[1]["lm loss"]
    shutil.copy(folder / "model.safetensors", folder / "chosen.safetensors")
    save_file({key: -x for key, x in tensors_in(folder).items()}, folder / "model.safetensors")
    edit_config(folder, transformers_weights="chosen.safetensors")
    assert logged_steps(train(folder, "--model.init_model_with_meta_device"))[1]["lm loss"] == expected
    reopened(tmp_path / "out/huggingface")


def test_a_run_resumes_under_its_own_model_only(train, tmp_path):
    folder = write_model(tmp_path / "model", "qwen3_moe")
    train(folder)

    def copy(name):
        return shutil.copytree(folder, tmp_path / name)

    words = word_tokenizer()
    words.add_tokens(["new"]), words.save_pretrained(tmp_path / "words")
    others = {
        "num_.*experts_per_tok is 3, and was 2": edit_config(copy("a"), num_experts_per_tok=3),
        "rope_theta is 5.0": edit_config(copy("b"), ["rope_parameters"], rope_theta=5.0),
        "its weights are not those": edit_weights(copy("c"), {"model.norm.weight": torch.zeros(32)}),
        "model_type is mixtral": write_model(tmp_path / "d", "mixtral"),
        "another vocabulary": f"{folder} --model.tokenizer_name_or_path {tmp_path}/words",
    }
    for difference, other in others.items():
        with pytest.raises(UserError, match=f"is of another model .*{difference}"):
            train(other, steps=2)
    moved = edit_config(copy("moved"), ["rope_parameters"], rope_theta=10000.0, output_router_logits=True)
    edit_weights(moved, {key: x.bfloat16() for key, x in tensors_in(moved).items()})
    assert list(logged_steps(train(moved, steps=2))) == [2]
    assert list(logged_steps(train(tmp_path / "out/huggingface", steps=3))) == [3]


def test_the_export_keeps_the_folders_text_its_fp32_tensors_and_what_was_not_trained(train, tmp_path):
    folder = write_model(tmp_path / "model", "glm4_moe", n_group=1, topk_group=1, eos_token_id=0)
    wide = "model.layers.1.mlp.gate.weight", "model.layers.1.mlp.gate.e_score_correction_bias"
    untrained = {"model.layers.2.eh_proj.weight": torch.randn(3, 5), "mtp.limit": torch.tensor(-torch.inf)}
    untrained |= {"mtp.counts": torch.arange(3), "mtp.mask": torch.ones(3, dtype=torch.bool)}
    edit_weights(folder, {key: x.bfloat16() for key, x in tensors_in(folder).items() if key not in wide} | untrained)
    edit_config(
        folder, ["rope_parameters", "dtype"], rope_theta=5e5, torch_dtype="bfloat16", num_nextn_predict_layers=1
    )
    before, files = tensors_in(folder), read_assets(folder)
    edit_weights(folder, {"model.layers.3.input_layernorm.weight": torch.ones(32)})  # beyond what the config declares

    log = train(folder, "--parallel.param_dtype bf16 --parallel.fsdp_size 2 --training.save_hf_weights false", ranks=2)
    assert "4 tensors of the folder" in log and "such as model.layers.3.input_layernorm.weight" in log
    (folder / "model.safetensors").unlink()
    train(folder, "--parallel.param_dtype bf16 --model.train_from_scratch", steps=2)
    shutil.rmtree(folder)
    for export in (tmp_path / "out/huggingface", convert(tmp_path / "out", tmp_path / "converted", "hf")):
        after = tensors_in(export)
        assert {key: x.dtype for key, x in after.items()} == {key: x.dtype for key, x in before.items()}
        torch.testing.assert_close({key: after[key] for key in untrained}, untrained, rtol=0, atol=0)
        assert not torch.equal(after[wide[0]], before[wide[0]]) and read_assets(export) == files


def test_an_export_from_scratch_declares_only_what_it_has(tmp_path):
    config = toy_model("qwen3_5").config
    config.text_config.mtp_num_hidden_layers, config.architectures = 1, ["Qwen3_5ForConditionalGeneration"]
    config.save_pretrained(tmp_path / "model")
    text = config_of(tmp_path / "model")["text_config"]
    edit_config(tmp_path / "model", text_config=text | {"rope_parameters": None, "rope_theta": 5e5})
    fsdp2_on(1, tmp_path / "model", write_corpus(tmp_path), tmp_path / "out", f"{ONE_STEP} --model.train_from_scratch")
    exported = config_of(tmp_path / "out/huggingface")
    assert (exported["architectures"], exported["mtp_num_hidden_layers"]) == (["Qwen3_5ForCausalLM"], 0)
    assert "vision_config" not in exported and exported["rope_theta"] == 5e5
    reopened(tmp_path / "out/huggingface")


def test_the_export_has_the_tokenizer_of_the_run_and_nothing_of_the_folders(train, tmp_path):
    folder = write_model(tmp_path / "model", "llama", eos_token_id=7)
    (folder / "added_tokens.json").write_text('{"stale": 61}')
    words = word_tokenizer()
    words.add_tokens(["new"]), words.save_pretrained(tmp_path / "words")
    train(folder, f"--model.tokenizer_name_or_path {tmp_path}/words")
    export = tmp_path / "out/huggingface"
    assert transformers.AutoTokenizer.from_pretrained(export).get_vocab() == words.get_vocab()
    assert not (export / "added_tokens.json").exists()
    assert reopened(export).generation_config.eos_token_id == config_of(export)["eos_token_id"] == words.eos_token_id


def test_the_advice_of_other_commands_leads_to_an_export(train, tmp_path):
    train(write_model(tmp_path / "model", "llama"))
    checkpoints = tmp_path / "out/checkpoints"
    advice = f"convert --load-dir {checkpoints}/iter_0000001 --save-dir NEW --to hf"
    assert advice in refusal("generate", "--load", tmp_path / "out", "--prompt", "w1")
    for flags in ("", f"{BASE} --mock-data"):
        assert advice in refusal_on(1, f"{flags} --load {checkpoints}")
    with pytest.raises(UserError, match=f"convert --load-dir {tmp_path}/out --save-dir NEW --to hf"):
        train(tmp_path / "out", out="next")
    converted = convert(checkpoints / "iter_0000001", tmp_path / "new", "hf")
    torch.testing.assert_close(tensors_in(converted), tensors_in(tmp_path / "out/huggingface"), rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["jetmoe", "dbrx"])
def test_lm_loss_is_without_the_routers_loss_whatever_its_coefficient_is_called(model_type, tmp_path):
    model = toy_model(model_type, output_router_logits=True)
    model.save_pretrained(tmp_path / "model")
    flags = f"{ONE_STEP} --training.save_hf_weights false"
    (step,) = logged_steps(fsdp2_on(1, tmp_path / "model", write_corpus(tmp_path), tmp_path / "out", flags)).values()
    output = model(SAMPLES[:, :-1])
    expected = F.cross_entropy(output.logits.flatten(0, 1), SAMPLES[:, 1:].flatten()).item(), output.aux_loss.item()
    assert (step["lm loss"], step["load_balancing_loss"]) == pytest.approx(expected, rel=1e-5)
