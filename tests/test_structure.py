"""Imports point one way, one module knows the device, and importing changes nothing."""

import ast
import sys
from pathlib import Path

import megatron_npu
from tests.training.commands import launch

PACKAGE = Path(megatron_npu.__file__).parent
# A module may import from its own layer and from those after it. The ones not named here lie between any two.
LAYERS = ["tools", "training", "core.models", "core.transformer", "core.tensor_parallel", "core.ops", "core.device"]
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(module):
    return next((index for index, layer in enumerate(LAYERS) if f"{module}.".startswith(f"{layer}.")), None)


def test_imports_point_one_way():
    wrong = []
    for module, path in MODULES.items():
        own = layer_of(module)
        least = own if own is not None else 0 if module == "__main__" else LAYERS.index("core.models")
        for imported in imports_of(path):
            target = layer_of(imported.removeprefix("megatron_npu.")) if imported.startswith("megatron_npu.") else None
            if target is not None and target < least:
                wrong.append(f"{module} imports {imported}")
    assert not wrong


def test_only_the_device_layer_names_a_device_runtime():
    def names_one(path):
        used = {ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)}
        runtimes, imported = ("torch.cuda", "torch.npu", "torch_npu"), set(imports_of(path))
        return any(name.startswith(runtimes) for name in used | imported) or any(
            n.startswith("triton") for n in imported
        )

    naming = {module for module, path in MODULES.items() if names_one(path)}
    assert "core.device" in naming
    assert all(
        module == "core.device" or module.startswith(("core.ops.npu.", "core.ops.triton.")) for module in naming
    ), naming


def test_importing_changes_nothing():
    names = (name.removesuffix(".__init__") for name in MODULES if name.startswith(("core", "train")))
    modules = [
        f"megatron_npu.{name}" for name in names if not name.startswith("core.ops.triton.")
    ]  # Triton is optional
    program = f"""
import importlib, os, torch, torch.distributed.checkpoint, torch.distributed.fsdp, torch._dynamo
def state():
    spaces = (torch, torch.Tensor, torch.nn.functional, torch.nn.Module, torch.distributed, torch.cuda)
    functions = [{{name: id(value) for name, value in vars(space).items() if callable(value)}} for space in spaces]
    return functions, dict(os.environ), torch.get_rng_state().tolist(), torch.distributed.is_initialized()
before = state()
for module in {modules}:
    importlib.import_module(module)
assert state() == before
"""
    status, output = launch([sys.executable, "-c", program])
    assert status == 0, output
