"""Each dependency has a lowest version, and an older transformers or safetensors is named before it can fail."""

import re

import pytest
import safetensors
import torch
from safetensors.torch import save_file

from megatron_npu.core.dist_checkpointing.weight_files import WeightFiles
from megatron_npu.errors import ConfigError
from megatron_npu.installation import LOWEST_VERSIONS
from megatron_npu.training.engines.fsdp2.model import Pretrained
from megatron_npu.training.flags.fsdp2 import ModelSettings
from megatron_npu.training.tokenizer.hugging_face import HuggingFaceTokenizer
from tests.training.commands import ROOT


def test_each_dependency_has_one_lowest_version():
    text = (ROOT / "pyproject.toml").read_text().partition("[project.scripts]")[0]
    lists = re.findall(r"^(?!requires|dynamic|dev)\w+ = \[(.*?)\]", text, re.S | re.M)
    declared = dict(re.findall(r'"([\w-]+)(?:>=)?([^"]*)"', "".join(lists)))
    assert all(declared.values()) and LOWEST_VERSIONS.items() <= declared.items()
    page = (ROOT / "docs" / "limits.md").read_text()
    assert [name for name, version in declared.items() if f"{name} {version}" not in page] == []


def test_an_old_transformers_is_named(tmp_path, monkeypatch):
    pytest.importorskip("transformers").AutoTokenizer  # noqa: B018  (transformers replaces its module on first use)
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    advice = r"needs transformers 5\.\d+\.\d+ or later, and this is 4\.57\.1; run: pip install"
    with pytest.raises(ConfigError, match=f"fsdp2 {advice}"):
        Pretrained(ModelSettings(model_name_or_path=str(tmp_path)))
    (tmp_path / "tokenizer.json").write_text("{}")
    with pytest.raises(ConfigError, match=f"does not load .* {advice}"):
        HuggingFaceTokenizer(str(tmp_path))


def test_an_old_safetensors_is_named(tmp_path, monkeypatch):
    save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(safetensors, "__version__", "0.5.3")
    with pytest.raises(ConfigError, match=r"needs safetensors 0\.6\.1 or later, and this is 0\.5\.3"):
        WeightFiles(tmp_path)
