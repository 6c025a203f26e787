"""A base is told from its merged export, though that differs in few tensors."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from megatron_npu.core.dist_checkpointing import weight_files
from megatron_npu.errors import CheckpointError
from megatron_npu.training.hugging_face.lora.record import Base
from tests.launcher import run_on_ranks
from tests.training import commands
from tests.training.hugging_face.models import convert, refusal
from tests.training.lora.runs import RUN

# So that the files' own digest passes over most tensors of a tiny model, as it does over those of a real one.
few_samples = mock.patch.object(weight_files, "_SAMPLED_TENSORS", 1)


def _train(flags):
    with few_samples:
        return commands._train(flags)


def test_a_run_does_not_take_its_own_export_for_its_base(tuned, tmp_path):
    base, run, merged = tuned("llama")[0], tmp_path / "run", tmp_path / "merged"
    flags = f"{RUN} --save {run} --lora-ckpt-filter --lora-target-modules layers.1.self_attention.linear_proj"
    assert isinstance(run_on_ranks(1, _train, f"{flags} --load {base} --train-iters 1")[0], str)
    with few_samples:
        convert(run, merged, "hf")
        assert weight_files.WeightFiles(base).digest() == weight_files.WeightFiles(merged).digest()
        words = ["convert", "--load-dir", run, "--save-dir", tmp_path / "twice", "--to", "hf", "--lora-base", merged]
        assert "trained on other weights" in refusal(*words)
    assert "trained on other weights" in str(run_on_ranks(1, _train, f"{flags} --load {merged}")[0])


def test_a_copy_is_the_base_until_one_matrix_changes(tuned, tmp_path):
    base = tuned("qwen3_moe")[0]
    (tmp_path / "config.json").write_bytes((base / "config.json").read_bytes())
    tensors = load_file(base / "model.safetensors")
    with few_samples:
        save_file(tensors, tmp_path / "model.safetensors")
        known = Base.of(base)
        assert known.found(str(tmp_path), tmp_path).path == str(tmp_path.resolve())
        for name in (name for name in tensors if "layers.1.self_attn.v_proj" in name or ".experts." in name):
            save_file(tensors | {name: tensors[name] * 1.01}, tmp_path / "model.safetensors")
            with pytest.raises(CheckpointError, match="other weights"):
                known.found(str(tmp_path), tmp_path)


@pytest.mark.parametrize("expert", range(3))
def test_a_change_to_any_of_the_stacked_experts_makes_another_base(expert, tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tensors = {"embed_tokens.weight": torch.ones(4, 4), "mlp.experts.down_proj": torch.ones(3, 4, 4)}
    with few_samples:
        save_file(tensors, tmp_path / "model.safetensors")
        known = Base.of(tmp_path)
        tensors["mlp.experts.down_proj"][expert] *= 1.01
        save_file(tensors, tmp_path / "model.safetensors")
        with pytest.raises(CheckpointError, match="other weights"):
            known.found(None, tmp_path)
