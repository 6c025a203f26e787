"""`convert` in both directions, and exports of trained checkpoints."""

import errno
import json
import shutil
import sys

import pytest
import torch

from megatron_npu.core import dist_checkpointing
from megatron_npu.core.dist_checkpointing import ShardedTensor
from megatron_npu.tools.convert import find_checkpoint
from megatron_npu.tools.generate import load_stored
from megatron_npu.training import hugging_face
from megatron_npu.training.hugging_face import assets, writing
from megatron_npu.training.hugging_face.stored import StoredModel
from tests.launcher import run_on_ranks
from tests.training.commands import EP, MOE, TP, launch, pretrain_on, refusal_on
from tests.training.data import vocabularies
from tests.training.hugging_face.models import CASES, TOKENS, convert, random_model, refusal, reopened, tensors_in


def assert_same_logits(exported, checkpoint, ema=False):
    ours = load_stored(StoredModel(find_checkpoint(checkpoint), ema))(TOKENS, None, None)
    assert (reopened(exported)(TOKENS).logits - ours).abs().max() <= 1e-4 * ours.abs().max()


def altered(checkpoint, target, tensors=(), **flags):
    """A copy with more tensors or other flags."""
    state = dist_checkpointing.load_plain_tensors(find_checkpoint(checkpoint)) | dict(tensors)
    vars(state["args"]).update(flags)
    shards = {key: ShardedTensor.from_rank_offsets(key, each) for key, each in state.items() if torch.is_tensor(each)}
    dist_checkpointing.save(state | shards, target)
    return target


@pytest.mark.parametrize("case", CASES)
def test_the_round_trip_is_bit_identical(case, tmp_path):
    original = tmp_path / "original"
    random_model(case).to(torch.float32 if case == "mixtral" else torch.bfloat16).save_pretrained(original)
    (original / "chat_template.jinja").write_text("{{ messages }}")
    back = convert(convert(original, tmp_path / "ours", "megatron"), tmp_path / "back", "hf")
    assert (tmp_path / "ours" / "latest_checkpointed_iteration.txt").read_text() == "release"
    torch.testing.assert_close(tensors_in(back), tensors_in(original), rtol=0, atol=0)
    assert {path.name for path in back.iterdir()} == {path.name for path in original.iterdir()}
    assert hugging_face.read_assets(back) == hugging_face.read_assets(original)


@pytest.mark.parametrize("case", CASES)
def test_the_flags_alone_give_the_family_and_its_config(case, saved, tmp_path):
    ours = convert(saved(case), tmp_path / "ours", "megatron")
    back = reopened(convert(altered(ours, tmp_path / "bare", {"hugging_face_files": {}}), tmp_path / "back", "hf"))
    assert back.config.model_type == CASES[case][0]
    assert torch.equal(back(TOKENS).logits, reopened(saved(case))(TOKENS).logits)


def _export_on_one_rank(checkpoint, target):
    if torch.distributed.get_rank() == 1:
        hugging_face.export(checkpoint, target)


@pytest.mark.parametrize(
    ("flags", "model_type"),
    [
        (f"{MOE} {EP} --moe-grouped-gemm --use-distributed-optimizer", "qwen3_moe"),
        (f"{MOE.replace('--qk-layernorm', '')} {TP} --num-layers 3 --noop-layers 1", "mixtral"),
    ],
)
def test_twelve_trained_experts_reach_transformers(flags, model_type, tmp_path):
    run = tmp_path / "run"
    more = "--num-experts 12 --train-iters 3 --init-method-std 0.2 --optimizer-selection fused_ema_adamw"
    pretrain_on(2, f"{flags} {more} --save {run}")
    run_on_ranks(2, _export_on_one_rank, run / "iter_0000003", last := tmp_path / "last", timeout=60)
    config = json.loads((last / "config.json").read_text())
    assert (config["model_type"], config["eos_token_id"], config["num_hidden_layers"]) == (model_type, 60, 2)
    assert_same_logits(last, run)
    assert_same_logits(average := convert(run, tmp_path / "average", "hf", "--ema"), run, ema=True)
    weights = tensors_in(last)
    assert not any(torch.equal(weights[name], each) for name, each in tensors_in(average).items())


def test_a_run_from_a_folder_exports_that_folder_again(saved, tmp_path):
    original = saved("qwen3_moe")
    run = f"--seq-length 16 --micro-batch-size 2 --train-iters 2 --eval-iters 0 --lr 0 {EP} --load {original}"
    run += " --mock-data --tokenizer-type NullTokenizer --vocab-size 60"
    assert "--num-layers" in refusal_on(2, f"{run} --num-layers 7")
    pretrain_on(2, f"{run} --save {tmp_path / 'run'}")
    back = convert(tmp_path / "run", tmp_path / "back", "hf")
    torch.testing.assert_close(tensors_in(back), tensors_in(original), rtol=0, atol=0)
    assert hugging_face.read_assets(back) == hugging_face.read_assets(original)


def test_the_config_names_the_dtype_that_the_run_trained_in(tmp_path):
    random_model("qwen2").bfloat16().save_pretrained(tmp_path / "original")
    run = "--seq-length 16 --micro-batch-size 2 --train-iters 0 --eval-iters 0 --lr 1 --mock-data"
    run += f" --tokenizer-type NullTokenizer --vocab-size 60 --load {tmp_path}/original --save {tmp_path}/run"
    pretrain_on(1, run)
    assert reopened(convert(tmp_path / "run", tmp_path / "out", "hf")).dtype == torch.float32


def test_a_run_from_scratch_carries_its_tokenizer(tmp_path):
    tokenizer = " ".join(vocabularies.as_flags(vocabularies.hugging_face(tmp_path)))
    expected = hugging_face.read_assets(tmp_path / "hf")
    pretrain_on(1, f"{MOE} {tokenizer} --train-iters 1 --save {tmp_path / 'run'}")
    shutil.rmtree(tmp_path / "hf")
    files = hugging_face.read_assets(convert(tmp_path / "run", tmp_path / "out", "hf"))
    assert json.loads(files.pop("config.json"))["eos_token_id"] == 100
    assert "tokenizer.json" in files and files == expected


def test_the_config_follows_what_the_run_has_changed(saved, tmp_path):
    ours = convert(saved("llama3"), tmp_path / "ours", "megatron")
    longer = altered(ours, tmp_path / "longer", rotary_base=9000.0, max_position_embeddings=128)
    assert_same_logits(out := convert(longer, tmp_path / "out", "hf"), longer)
    assert reopened(out).config.max_position_embeddings == 128


def test_a_large_export_is_cut_into_shards(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 30_000)
    ours = convert(saved("qwen3_moe"), tmp_path / "ours", "megatron")
    assert len(list(convert(ours, tmp_path / "out", "hf").glob("*.safetensors"))) > 2
    assert_same_logits(tmp_path / "out", ours)


def test_a_refused_conversion_says_why_and_changes_nothing(saved, tmp_path, monkeypatch):
    def refused(source, target, to, *more):
        before = set(tmp_path.rglob("*"))
        message = refusal("convert", "--load-dir", source, "--save-dir", target, "--to", to, *more)
        assert set(tmp_path.rglob("*")) == before
        return message

    ours, out = convert(saved("mixtral"), tmp_path / "ours", "megatron"), tmp_path / "out"
    adapted = altered(ours, tmp_path / "adapted", {"decoder.layers.1.adapter.weight": torch.ones(2)})
    assert "decoder.layers.1.adapter.weight" in refused(adapted, out, "hf")
    stray = altered(ours, tmp_path / "stray", {"hugging_face_files": {"../config.json": b"{}"}})
    assert "no part of a model" in refused(stray, out, "hf")
    assert "no EMA weights" in refused(ours, out, "hf", "--ema")
    assert "holds no checkpoint" in refused(saved("mixtral"), out, "hf")
    assert "no config.json" in refused(ours, out, "megatron")
    assert "not an empty folder" in refused(ours, adapted, "hf")
    assert "already holds a model" in refused(saved("mixtral"), ours, "megatron")

    def fill_the_disk(files, folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(assets, "write_assets", fill_the_disk)
    assert "No space left" in refused(ours, out, "hf")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_convert_holds_a_small_part_of_the_model(saved, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 256, "intermediate_size": 2048, "num_attention_heads": 4, "vocab_size": 64}
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**sizes, num_hidden_layers=24))
    model.to_empty(device="cpu").save_pretrained(tmp_path / "large")
    program = f"""
import re
from megatron_npu.tools.convert import main
for source, name in (({str(saved("qwen2"))!r}, "{tmp_path}/a"), ("{tmp_path}/large", "{tmp_path}/b")):
    main(["--load-dir", source, "--save-dir", name, "--to", "megatron"])
    main(["--load-dir", name, "--save-dir", name + "_back", "--to", "hf"])
    print("peak", re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    status, output = launch([sys.executable, "-c", program])
    assert status == 0, output
    small, large = (1024 * int(line.split()[1]) for line in output.splitlines() if line.startswith("peak"))
    assert large - small < (tmp_path / "large" / "model.safetensors").stat().st_size / 3
