"""Our model of a Hugging Face folder computes what transformers does, on any layout."""

import json
import math
import os
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from megatron_npu.core import parallel_state
from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from megatron_npu.core.parameters.sharding import global_name, sharding_of
from megatron_npu.errors import CheckpointError
from megatron_npu.tools.generate import load_folder
from megatron_npu.training import hugging_face
from megatron_npu.training.arguments import validate_args
from megatron_npu.training.gpt import build_gpt
from tests.launcher import run_on_ranks
from tests.training.hugging_face.models import CASES, TOKENS, flags_for, random_model, tensors_in

RUN = """--seq-length 16 --micro-batch-size 1 --global-batch-size 2 --train-iters 1 --lr 1 --mock-data
    --tokenizer-type NullTokenizer"""


def weights_of(folder):
    return dict(load_folder(flags_for(folder)).named_parameters())


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients_equal_those_of_transformers(case, saved, tmp_path):
    theirs, ours = random_model(case), load_folder(flags_for(saved(case)))
    expected, logits = theirs(TOKENS).logits, ours(TOKENS, None, None)
    assert (logits - expected).abs().max() <= 1e-4 * expected.abs().max()
    for each in (expected, logits):
        F.cross_entropy(each.flatten(0, 1), TOKENS.roll(-1, 1).flatten()).backward()
    # Their gradients take the way of their weights, which the logits have just vouched for.
    for param in theirs.parameters():
        param.data = param.grad
    theirs.save_pretrained(tmp_path)
    gradients = weights_of(tmp_path)
    for name, param in ours.named_parameters():
        assert (param.grad - gradients[name]).abs().max() <= 1e-4 * gradients[name].abs().max(), name


def _load_share(folder, flags):
    """Each box that this rank holds and the number of elements that it read, or its error."""
    args = flags_for(folder, f"{RUN} {flags}")
    validate_args(args, torch.distributed.get_world_size())
    stages = args.virtual_pipeline_model_parallel_size
    parallel_state.initialize_model_parallel(
        args.tensor_model_parallel_size,
        args.pipeline_model_parallel_size,
        stages,
        expert_model_parallel_size=args.expert_model_parallel_size,
    )
    chunks, counts, read = [], [], WeightFiles.read
    for stage in range(stages) if stages else [None]:
        parallel_state.set_virtual_pipeline_model_parallel_rank(stage)
        ends = parallel_state.is_pipeline_first_stage(), parallel_state.is_pipeline_last_stage()
        chunks.append(build_gpt(args, *ends))

    def counted(*arguments, **options):
        counts.append((values := read(*arguments, **options)).numel())
        return values

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(WeightFiles, "read", counted)
        try:
            hugging_face.load_weights(chunks, folder, args)
        except CheckpointError as error:
            return str(error)
    return boxes_of(chunks), sum(counts)


def boxes_of(chunks):
    return [
        (global_name(chunk, name), sharding_of(param).global_shape, box.region, box.view(param).clone())
        for chunk in chunks
        for name, param in chunk.named_parameters()
        for box in sharding_of(param).boxes
    ]


def assembled(boxes):
    wholes = {}
    for key, shape, region, values in boxes:
        wholes.setdefault(key, torch.full(shape, math.nan))[region] = values
    return wholes


@pytest.mark.parametrize(
    ("case", "layout", "slots"),
    [
        ("llama_biased", "--tensor-model-parallel-size 2", [0, 1]),
        ("qwen2", "--pipeline-model-parallel-size 2", [0, 1]),
        ("deepseek_v3", "--tensor-model-parallel-size 2 --sequence-parallel", [0, 1]),
        ("mixtral", "--expert-model-parallel-size 2", [0, 1]),
        ("qwen3_moe", "--tensor-model-parallel-size 2 --sequence-parallel --moe-grouped-gemm", [0, 1]),
        (
            "qwen3_moe_mixed",
            "--pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1 --noop-layers 0,3",
            [1, 2, 4, 5],
        ),
    ],
)
def test_each_rank_reads_its_share_and_no_more(case, layout, slots, saved):
    shares = run_on_ranks(2, _load_share, saved(case), layout)
    for boxes, elements in shares:
        expert_bias = 12 if case == "deepseek_v3" else 0  # a buffer
        assert elements == sum(values.numel() for *_, values in boxes) + expert_bias
    expected = {}
    for key, whole in assembled(boxes_of([load_folder(flags_for(saved(case)))])).items():
        words = key.split(".")
        expected[".".join([*words[:2], str(slots[int(words[2])]), *words[3:]]) if "layers" in words else key] = whole
    torch.testing.assert_close(assembled(box for boxes, _ in shares for box in boxes), expected, rtol=0, atol=0)


def test_every_rank_names_missing_surplus_and_misshapen_tensors(saved, tmp_path):
    shutil.copy(saved("qwen3") / "config.json", tmp_path)
    tensors = tensors_in(saved("qwen3")) | {"value_head.weight": torch.ones(1), "model.norm.weight": torch.ones(31)}
    del tensors["model.layers.1.self_attn.k_norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    (message,) = set(run_on_ranks(2, _load_share, tmp_path, "--pipeline-model-parallel-size 2"))
    for name in ("model.layers.1.self_attn.k_norm.weight", "value_head.weight", "model.norm.weight ([31], not [32])"):
        assert name in message


@pytest.mark.parametrize("form", ["shards", "stacked experts", "pickle", "old pickle", "old config"])
def test_other_forms_of_a_folder_give_the_same_model(form, saved, tmp_path):
    original = saved("mixtral")
    config = json.loads((original / "config.json").read_text())
    if form == "shards":
        random_model("mixtral").save_pretrained(tmp_path, max_shard_size="40KB")
    elif form == "stacked experts":
        random_model("mixtral").save_pretrained(tmp_path, save_original_format=False)
    else:
        tensors = tensors_in(original) | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form != "old pickle")
    if form == "old config":
        config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig", newline="\r\n")
    assert torch.equal(*(load_folder(flags_for(folder))(TOKENS, None, None) for folder in (tmp_path, original)))


def test_a_stored_copy_of_a_tied_weight_must_be_one(saved, tmp_path):
    shutil.copy(saved("qwen2") / "config.json", tmp_path)
    tensors = tensors_in(saved("qwen2"))
    copy = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors | {"lm_head.weight": copy}, tmp_path / "model.safetensors")
    assert torch.equal(weights_of(tmp_path)["embedding.word_embeddings.weight"], copy)
    save_file(tensors | {"lm_head.weight": -copy}, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="tie_word_embeddings"):
        weights_of(tmp_path)


def test_unusable_files_are_named_and_no_code_runs(saved, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copy(saved("qwen2") / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match="Download the weights"):
        weights_of(tmp_path)
    torch.save({"weight": MakesFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin cannot be used"):
        weights_of(tmp_path)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "model.safetensors").write_bytes((saved("qwen2") / "model.safetensors").read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=r"model\.safetensors cannot be used"):
        weights_of(tmp_path)
