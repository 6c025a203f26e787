"""MC2's NPU side through torch_npu's schemas, and the names that device.py uses against torch_npu's source."""

import ast
import dataclasses
import functools
import inspect
import warnings

import torch
import torch.distributed as dist

from megatron_npu.core import device, parallel_state
from megatron_npu.core.ops.npu import FallbackWarning
from tests.core.ops.npu.harness import each_wheel, stand_in_npu
from tests.core.ops.npu.kernels import HALVES, require, require_one_float
from tests.core.ops.npu.wheel import folder_of
from tests.device.test_mc2 import MC2, check_pair
from tests.launcher import run_on_ranks
from tests.models import tiny_config


class NamedBackend(dist.ProcessGroupGloo):
    """gloo, with the one method of HCCL's process group that MC2 needs."""

    def get_hccl_comm_name(self, rank):
        require(rank == dist.get_rank(), "the caller's global rank")
        return "tp"


@functools.cache  # which also keeps the Python side of the backend alive
def give_named_backend(group):
    store = dist.PrefixStore(f"named/{group.ranks}", dist.distributed_c10d._get_default_store())
    backend = NamedBackend(store, group.rank, group.size)
    group.handle._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
    return backend


def _check_call(x, x2, hcom, world_size):
    group = parallel_state.get_group(hcom)
    require_one_float(x, x2, among=HALVES)
    require(world_size == group.size and world_size in (2, 4, 8), "the size of the group, which is 2, 4 or 8")
    require(x.dim() == x2.dim() == 2 and 256 <= x.shape[1] == len(x2) < 65535, "matrices with 256 <= k < 65535")
    require(x.is_contiguous() and (x2.is_contiguous() or x2.t().is_contiguous()), "no transposed input but x2")
    return group


def npu_all_gather_base_mm(x, x2, hcom, world_size, *, gather_output=True):
    parts = [torch.empty_like(x) for _ in range(world_size)]
    dist.all_gather(parts, x, _check_call(x, x2, hcom, world_size).handle)
    return (torch.cat(parts).float() @ x2.float()).to(x.dtype), torch.cat(parts) if gather_output else x.new_empty(0)


def npu_mm_reduce_scatter_base(x, x2, hcom, world_size):
    group = _check_call(x, x2, hcom, world_size)
    require(len(x) % world_size == 0, "rows that divide among the ranks")
    dist.all_reduce(product := x.float() @ x2.float(), group=group.handle)
    return product.chunk(world_size)[group.rank].to(x.dtype)


KERNELS = {kernel.__name__: kernel for kernel in (npu_all_gather_base_mm, npu_mm_reduce_scatter_base)}


def check_mc2_kernels(wheel):
    config = tiny_config(tp=2, **MC2, params_dtype=torch.bfloat16, gradient_accumulation_fusion=True)
    parallel_state.destroy_model_parallel()
    # A timeout of its own gives this test groups of its own.
    parallel_state.initialize_model_parallel(2, distributed_timeout_minutes=3.5)
    give_named_backend(parallel_state.get_group("tp"))

    for frozen, counts in [((), (4, 2)), (("column", "row"), (4, 4))]:
        with stand_in_npu(wheel, KERNELS) as npu:
            check_pair(config, (4, 2, 256), 512, frozen=frozen, tolerance=3e-2)
        assert tuple(npu.calls[name] for name in KERNELS) == counts and not npu.fallbacks

    with stand_in_npu(wheel, KERNELS) as npu, warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        check_pair(config, (4, 2, 255), 510, tolerance=3e-2)
        check_pair(dataclasses.replace(config, params_dtype=torch.float32), (4, 2, 256), 512)
    assert not any(npu.calls[name] for name in KERNELS) and [op for op, _ in npu.fallbacks] == ["MC2", "MC2"]


@each_wheel
def test_mc2_calls_its_kernels_within_their_limits(wheel):
    run_on_ranks(4, check_mc2_kernels, wheel)  # two groups, so that a rank's place in its group is not its rank


def _defined_in(path):
    """The names that a module binds, each with the keywords or members that it has."""
    names = {}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            parts = list(ast.walk(node))
            members = {part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)}
            names[node.name] = members | {part.arg for part in parts if isinstance(part, ast.arg)}
        elif isinstance(node, ast.alias):
            names.setdefault(node.asname or node.name, set())
        elif isinstance(node, ast.AnnAssign):
            names.setdefault(ast.unparse(node.target), set())
    return names


@each_wheel
def test_torch_npu_has_the_names_that_device_uses(wheel):
    package, nodes = folder_of(wheel) / "torch_npu", list(ast.walk(ast.parse(inspect.getsource(device))))

    def used(owner):
        return {node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == owner}

    def keywords(name):
        (call,) = (node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == f"tools.{name}")
        return {keyword.arg for keyword in call.keywords if keyword.arg}

    runtime = _defined_in(package / "npu/__init__.py") | _defined_in(package / "npu/memory.py")  # imported with a star
    assert {"Event", "set_device"} <= used("_runtime()") <= runtime.keys()
    assert {"profile"} <= used("tools") <= _defined_in(package / "profiler/__init__.py").keys()
    details = {"record_shapes", "profile_memory", "with_stack", "experimental_config"}
    assert keywords("profile") | details <= _defined_in(package / "profiler/profiler.py")["profile"]
    settings = _defined_in(package / "profiler/experimental_config.py")
    assert keywords("_ExperimentalConfig") <= settings["_ExperimentalConfig"]
    assert used("tools.AiCMetrics") <= settings["AiCMetrics"]
    assert set(device._NPU_PROFILE_LEVELS.values()) <= settings["ProfilerLevel"]
