"""Imports point one way, one module knows the device, and importing changes nothing."""

import ast
import graphlib
import sys
from pathlib import Path

import megatron_npu
from tests.training.commands import launch

PACKAGE = Path(megatron_npu.__file__).parent
# A module may import from its own entry and from later ones. A longer entry takes its module out of its package.
ORDER = """
    __main__ tools library
    training.__init__ training.training training.job training.run training.engines training.loop
    training.metrics.logger training.evaluation training.health.rollback training.checkpointing.checkpointer
    training.engines.engine training.health
    training.gpt training.initialize training.arguments training.validation training.engines.megatron.model_setup
    training.engines.batch_sizes
    training.engines.schedule training.flags.routing training.checkpointing.stored_flags
    training.hugging_face training.tasks training.data training.checkpointing training.flags training.metrics
    training.tokenizer training.global_vars training.handover training.utils
    core.__init__ core.fsdp2 core.lora core.optimizer core.distributed core.pipeline_parallel core.models
    core.transformer
    core.extensions core.fusions core.inference core.tokenizers core.config_logger core.rerun_state_machine core.timers
    core.utils core.inference_params core.packed_seq_params core.context_parallel core.tensor_parallel core.datasets
    core.dist_checkpointing core.parameters core.model_parallel_config core.features core.optimizer_param_scheduler
    core.ops core.runtime.rng core.parallel_state core.runtime core.device core.enums core.package_info
    rules options installation limits paths errors __init__
""".split()  # noqa: SIM905
# It builds on all of `core`, and Megatron's paths, which lie all over `core`, re-export it.
COMPAT = "core.compat"
MODULES = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(path):
    """The modules of ours that a file imports."""
    for name in (f"{name}.__init__" for name in imports_of(path) if name.startswith("megatron_npu.")):
        parts = name.split(".")[1:]
        candidates = (
            ".".join([*parts[:end], *init]) for end in range(len(parts), -1, -1) for init in ([], ["__init__"])
        )
        yield next(candidate for candidate in candidates if candidate in MODULES)


def place_of(module):
    entries = [entry for entry in ORDER if f"{module}.".startswith(f"{entry}.")]
    assert entries, f"{module} has no place in ORDER"
    return ORDER.index(max(entries, key=len))


def test_imports_point_one_way():
    def least(module):
        return ORDER.index("core.__init__") if module.startswith(COMPAT) else place_of(module)

    pairs = ((module, imported) for module, path in MODULES.items() for imported in own_imports(path))
    assert not {pair for pair in pairs if not pair[1].startswith(COMPAT) and place_of(pair[1]) < least(pair[0])}
    assert all(map(least, MODULES.keys() - {"__main__"}))


def test_no_modules_import_each_other_in_a_circle():
    """Not even for annotations, or inside a function."""
    graph = {module: set(own_imports(path)) for module, path in MODULES.items() if not module.startswith(COMPAT)}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= graph.keys()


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
    names = (name.removesuffix(".__init__") for name in MODULES if name.startswith(("core", "train", "library")))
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
