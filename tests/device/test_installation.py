"""With torch_npu installed and no CANN, `import torch` fails: commands say why, and what to do."""

import os
import re
import sys

import pytest

from megatron_npu.core import device
from megatron_npu.errors import ConfigError
from megatron_npu.installation import check_torch_npu_for_transformers
from megatron_npu.tools.doctor.versions import check_versions
from tests.core.ops.npu.harness import needs_wheel
from tests.core.ops.npu.wheel import VERSIONS, folder_of
from tests.training.commands import DENSE, ROOT, launch, logged_steps

PRETRAIN = [sys.executable, "-m", "megatron_npu", "pretrain", *DENSE.split(), "--train-iters", "1"]
slow = pytest.mark.slow


def without_cann(command, **environment):
    path = os.pathsep.join(filter(None, [str(folder_of(VERSIONS[0])), os.environ.get("PYTHONPATH")]))
    unset = dict.fromkeys(("MEGATRON_NPU_DEVICE", "ASCEND_HOME_PATH", "ASCEND_TOOLKIT_HOME", "LD_LIBRARY_PATH"), "")
    return launch(command, **{"PYTHONPATH": path, "TORCH_DEVICE_BACKEND_AUTOLOAD": "1", **unset, **environment})


@needs_wheel
@pytest.mark.parametrize(
    "command",
    [
        pytest.param([sys.executable, "-m", "megatron_npu", "doctor"], id="doctor"),
        pytest.param([sys.executable, "pretrain_gpt.py"], id="script"),
        pytest.param(PRETRAIN, id="pretrain", marks=slow),
        pytest.param(["bash", "examples/pretrain_moe_npu.sh"], id="example", marks=slow),
    ],
)
def test_the_cause_and_the_fix_are_named(command):
    status, output = without_cann(command, PYTHON=sys.executable)
    assert status == 2 and "Traceback" not in output, output
    assert all(text in output for text in ("torch_npu is installed", "set_env.sh", "TORCH_DEVICE_BACKEND_AUTOLOAD=0"))
    assert "doctor" not in command or f"| torch_npu    | {VERSIONS[0]} " in output


@needs_wheel
def test_with_that_fix_it_trains_and_says_that_the_npu_is_unused():
    status, output = without_cann(PRETRAIN, TORCH_DEVICE_BACKEND_AUTOLOAD="0", CUDA_VISIBLE_DEVICES="")
    assert status == 0 and list(logged_steps(output)) == [1], output
    assert "running on cpu: torch_npu is installed but does not load" in output


@pytest.mark.skipif("torch_npu" in sys.modules, reason="torch_npu works here")
def test_asking_for_an_absent_npu_is_an_error(monkeypatch):
    monkeypatch.setenv("MEGATRON_NPU_DEVICE", "npu")
    with pytest.raises(ConfigError, match="MEGATRON_NPU_DEVICE=npu, but no such device is usable: torch_npu is"):
        device.device_type.__wrapped__()


@pytest.mark.skipif("torch_npu" in sys.modules, reason="torch_npu works here")
def test_transformers_needs_a_torch_npu_that_loads_or_none(tmp_path, monkeypatch):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: no such file')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ConfigError, match=r"libhccl\.so.*set_env\.sh.*pip uninstall torch_npu"):
        check_torch_npu_for_transformers()


def test_the_offline_installation_fetches_each_dependency_but_torch():
    declared = re.search(r"^dependencies = \[(.*?)\]", (ROOT / "pyproject.toml").read_text(), re.S | re.M)[1]
    fetched = re.search(r"^pip download (?:.*\\\n)+(.*)", (ROOT / "docs/ascend.md").read_text(), re.M)[1]
    assert {"torch", *fetched.split()} == set(re.findall(r'"([\w-]+)[^"]*"', declared))


@pytest.mark.parametrize(
    "torch, cann, verdicts",
    [
        ("2.7.1+cpu", "9.0.0", ["ok", "ok", "ok"]),
        ("2.7.1", "8.5.0", ["ok", "ok", "ok; but torch_npu 2.7.1.post4 is published for CANN 9.0.0"]),
        (
            "2.6.0",
            None,
            ["FAILED: install torch", "FAILED: torch_npu 2.7.1.post4 needs torch 2.7.1", "FAILED: install"],
        ),
    ],
)
def test_doctor_says_whether_versions_fit(tmp_path, monkeypatch, torch, cann, verdicts):
    for name, version in {"torch": torch, "torch_npu": "2.7.1.post4"}.items():
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (tmp_path / "aarch64-linux").mkdir()
    (tmp_path / "aarch64-linux/ascend_toolkit_install.info").write_text(f"innerversion=V100\nversion={cann}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path) if cann else "")
    monkeypatch.setenv("ASCEND_TOOLKIT_HOME", "")
    monkeypatch.delenv("MEGATRON_NPU_DEVICE")
    found = {finding.name: finding.verdict for finding in check_versions()}
    for name, verdict in zip(("torch", "torch_npu", "CANN"), verdicts, strict=True):
        assert found[name] == verdict or (verdict.startswith("FAILED") and found[name].startswith(verdict))
