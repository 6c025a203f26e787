"""`pretrain`, its exports and `generate` against transformers, for folders as they come."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from megatron_npu.core.datasets.indexed_dataset import IndexedDatasetBuilder
from megatron_npu.errors import ConfigError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training.hugging_face import read_assets
from tests.training.commands import logged_steps, pretrain_on, refusal_on
from tests.training.data import vocabularies
from tests.training.hugging_face.models import CASES, LLAMA3, TOKENS, command, convert, flags_for, reopened, tensors_in

transformers = pytest.importorskip("transformers")
STEP = "--seq-length 15 --micro-batch-size 1 --train-iters 1 --lr 1e-3 --log-interval 1 --eval-iters 0"
IDS = "--tokenizer-type NullTokenizer --vocab-size 60"


def edited(folder, target, name="config.json", **changes):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    (target / name).write_text(json.dumps(json.loads((target / name).read_text()) | changes))
    return target


def generated(folder, prompt):
    """The new tokens of `generate`, and those of transformers without the end token."""
    words = f"--prompt={' '.join(map(str, prompt))}", "--greedy", "--max-new-tokens", 10, *IDS.split()
    ours, model = command("generate", "--load", folder, *words).split(), reopened(folder)
    theirs = model.generate(torch.tensor([prompt]), max_new_tokens=10, do_sample=False)[0, len(prompt) :].tolist()
    return list(map(int, ours[len(prompt) :])), [
        each for each in theirs if each != model.generation_config.eos_token_id
    ]


@pytest.mark.parametrize("case", CASES)
def test_the_logged_loss_and_greedy_text_are_those_of_transformers(case, saved, tmp_path):
    builder = IndexedDatasetBuilder(f"{tmp_path}/corpus.bin")
    builder.add_document(TOKENS[0], [16])
    builder.finalize(f"{tmp_path}/corpus.idx")
    flags = f"{STEP} {IDS} --data-path {tmp_path}/corpus --split 100,0,0 --load {saved(case)}"
    expected = F.cross_entropy(reopened(saved(case))(TOKENS[:1, :-1]).logits[0], TOKENS[0, 1:]).item()
    log = pretrain_on(1, flags + " --moe-aux-loss-coeff 0.1" * ("moe" in case))
    assert logged_steps(log)[1]["lm loss"] == pytest.approx(expected, rel=1e-5)
    ours, theirs = generated(saved(case), [5, 9, 3])
    assert ours == theirs


def test_generate_follows_the_end_tokens_and_the_penalty_of_the_folder(saved, tmp_path, capsys):
    plain, _ = generated(saved("qwen2"), prompt := [5, 9, 3])
    folder = edited(saved("qwen2"), tmp_path / "a", "generation_config.json", repetition_penalty=5.0)
    ours, theirs = generated(folder, prompt)
    assert plain != ours == theirs
    folder = edited(saved("qwen2"), tmp_path / "b", eos_token_id=plain[-1])
    (folder / "generation_config.json").unlink()
    assert generated(folder, prompt) == (plain[: plain.index(plain[-1])],) * 2
    generated(edited(saved("qwen2"), tmp_path / "c", "generation_config.json", no_repeat_ngram_size=2), prompt)
    assert "no_repeat_ngram_size of the model's generation_config.json will not" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("case", "changes", "refusal"),
    [
        ("llama3", {"original_max_position_embeddings": 16}, None),
        ("deepseek_v3", {"rope_interleave": None}, None),
        ("deepseek_v3", {"norm_topk_prob": None}, "norm_topk_prob"),
        ("deepseek_v2", {"rope_parameters": LLAMA3 | {"mscale_all_dim": 0.7}}, "mscale_all_dim"),
        ("qwen3", {"is_causal": False}, "is_causal"),
    ],
)
def test_a_rare_key_means_what_it_does_in_transformers_or_is_refused(case, changes, refusal, saved, tmp_path):
    folder = edited(saved(case), tmp_path, **changes)
    if refusal:
        with pytest.raises(ConfigError, match=refusal):
            flags_for(folder)
    else:
        logits = load_folder(flags_for(folder))(TOKENS, None, None)
        torch.testing.assert_close(logits, reopened(folder)(TOKENS).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize("start", ["folder", "checkpoint"])
def test_an_export_has_the_tokenizer_of_its_run_and_nothing_of_another(start, saved, tmp_path):
    for name, size in {"old": 50, "new": 58}.items():
        (tmp_path / name).mkdir()
        vocabularies.hugging_face(tmp_path / name, size=size)
    folder, new = shutil.copytree(saved("llama3"), tmp_path / "old/hf", dirs_exist_ok=True), tmp_path / "new/hf"
    (folder / "added_tokens.json").write_text('{"stale": 55}')
    source = folder if start == "folder" else convert(folder, tmp_path / "start", "megatron")
    tokenizer = f"--tokenizer-type HuggingFaceTokenizer --tokenizer-model {new}"
    pretrain_on(1, f"{STEP} --mock-data --finetune --load {source} {tokenizer} --save {tmp_path}/run")
    files = read_assets(convert(tmp_path / "run", tmp_path / "out", "hf"))
    ends = [json.loads(files.pop(name))["eos_token_id"] for name in ("config.json", "generation_config.json")]
    assert files == read_assets(new) and ends == [58, 58]


def test_an_export_has_the_code_that_its_config_names_and_declares_no_mtp_that_it_lacks(saved, tmp_path):
    changes = {"auto_map": {"AutoConfig": "configuration_own.Config"}, "num_nextn_predict_layers": 1}
    folder = edited(saved("deepseek_v3"), tmp_path / "model", **changes)
    (folder / "configuration_own.py").write_text("raise SystemExit\n")
    pretrain_on(1, f"{STEP} {IDS} --mock-data --load {folder} --save {tmp_path}/run")
    files = read_assets(convert(tmp_path / "run", tmp_path / "out", "hf"))
    assert "configuration_own.py" in files and json.loads(files["config.json"])["num_nextn_predict_layers"] == 0


def test_a_run_does_not_resume_in_place_of_starting_from_another_model(saved, tmp_path):
    folder = shutil.copytree(saved("qwen2"), tmp_path / "model")
    flags = f"{STEP} {IDS} --mock-data --save {tmp_path}/run --save-interval 1"
    pretrain_on(1, f"{flags} --load {saved('qwen2')}")
    assert list(logged_steps(pretrain_on(1, f"{flags} --load {folder} --train-iters 2"))) == [2]
    save_file({key: -x for key, x in tensors_in(folder).items()}, folder / "model.safetensors")
    assert "began from other weights" in refusal_on(1, f"{flags} --load {folder} --train-iters 3")
    assert list(logged_steps(pretrain_on(1, f"{flags} --train-iters 3"))) == [3]
    (folder / "model.safetensors").unlink()
    assert list(logged_steps(pretrain_on(1, f"{flags} --load {folder} --train-iters 4"))) == [4]


def test_a_run_that_began_at_random_does_not_resume_once_its_load_is_a_model(saved, tmp_path):
    sizes = "--num-layers 1 --hidden-size 16 --num-attention-heads 2 --max-position-embeddings 16"
    flags = f"{STEP} {IDS} --mock-data --save {tmp_path}/run --save-interval 1 --load {tmp_path}/model"
    assert "starts from random weights" in pretrain_on(1, f"{flags} {sizes}")
    shutil.copytree(saved("qwen2"), tmp_path / "model")
    assert "began from random weights" in refusal_on(1, f"{flags} --train-iters 2")


def test_the_expert_bias_of_a_run_in_bf16_is_exported_in_fp32(saved, tmp_path):
    pretrain_on(
        1, f"{STEP} {IDS} --mock-data --bf16 --train-iters 0 --load {saved('deepseek_v3')} --save {tmp_path}/run"
    )
    exported = tensors_in(convert(tmp_path / "run", tmp_path / "out", "hf"))
    biases = {key: x for key, x in tensors_in(saved("deepseek_v3")).items() if key.endswith("correction_bias")}
    assert biases and {x.dtype for key, x in exported.items() if key not in biases} == {torch.bfloat16}
    torch.testing.assert_close({key: exported[key] for key in biases}, biases, rtol=0, atol=0)
