"""Finds uses of Megatron's gradient buffers and optimizer state, which are built otherwise here, and advises on each.

A syntax tree holds no types. So a common attribute name counts only on an object that is named like a model or an
optimizer, in a file that uses Megatron. An attribute that the file defines itself never counts.
"""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from megatron_npu.tools.upstream.leftovers import imported_names, unambiguous_imports
from megatron_npu.tools.upstream.package import Function, bound_by, dotted
from megatron_npu.tools.upstream.rewriting import NEW, is_under

BUFFERS = (
    "DistributedDataParallel has no such buffers here. To free the device, call offload(model, optimizer) and "
    "restore(model, optimizer) of megatron_npu.library. To read or set the weights under Hugging Face's names, call "
    "its stream_weights(model, config_folder=...) or load_weights(model, folder_or_iterator, config_folder=...), with "
    "the folder that has the model's config.json. A parameter's gradient is its main_grad, of which the distributed "
    "optimizer completes only chunk.owned_grad(param). A chunk's zero_grad_buffer() clears the gradients."
)
REBOUND = (
    "The parameters of a model in DistributedDataParallel are views of the buffer that the optimizer updates, so it "
    "refuses a parameter whose data was replaced. To free the device, call offload(model, optimizer) and "
    "restore(model, optimizer) of megatron_npu.library. To set a value, call param.data.copy_(...) and then "
    "optimizer.reload_model_params()."
)
GATHER = (
    "A chunk gathers its updated weights by itself if its ddp_config.overlap_param_gather is set. Call the chunk's "
    "finish_param_sync() before you read the weights, or its disable_forward_pre_hook() and enable_forward_pre_hook()."
)
STATE = (
    "The optimizer has no inner torch optimizer here, and no lists of master weights. To move its state to the host "
    "and back, call offload(model, optimizer) and restore(model, optimizer) of megatron_npu.library. To read or save "
    "the master weights and the moments, call optimizer.sharded_state_dict with the sharded_state_dict() of all "
    "chunks, and give what you load to optimizer.load_state_dict. The learning rates are in optimizer.param_groups."
)
STEP = (
    "optimizer.step() unscales, clips, updates and copies the weights to the model in one call, and returns the "
    "gradient norm as its second value. After you change the model's weights, call optimizer.reload_model_params()."
)
BY_HAND = (
    "Optimizers are not built by hand here. Call get_megatron_optimizer(OptimizerConfig(...), model_chunks). The "
    "config's use_distributed_optimizer, bf16, fp16, loss_scale and clip_grad choose what Megatron's classes do."
)
CHAIN = (
    "get_megatron_optimizer returns one optimizer for the dense and the expert weights, never a ChainedOptimizer. "
    "Use that optimizer in place of each part."
)


def _table(names_by_advice: dict[str, str]) -> dict[str, str]:
    return {name: advice for advice, names in names_by_advice.items() for name in names.split()}


# Attributes that only Megatron's objects have.
DISTINCT_ATTRIBUTES = _table(
    {
        BUFFERS: """expert_parallel_buffers expert_parallel_bucket_groups param_to_bucket_group offload_grad_buffers
            restore_grad_buffers""",
        GATHER: "remove_forward_pre_hook_handles",
        STATE: """shard_fp32_from_float16_groups fp32_from_float16_groups fp32_from_fp32_groups float16_groups
            shard_float16_groups shard_fp32_groups model_float16_groups model_fp32_groups gbuf_ranges opt_group_ranges
            model_param_gbuf_map model_param_group_index_map per_model_buffers is_stub_optimizer save_parameter_state
            load_parameter_state get_parameter_state_dp_zero _get_model_param_range_map
            _move_new_state_to_right_device""",
        STEP: """_copy_main_params_to_model_params _copy_model_params_to_main_params _copy_model_grads_to_main_grads
            step_with_ready_grads get_main_grads_for_grad_norm get_grad_stats_parallel_group""",
    }
)
# Other programs may have these too, so they count only in a file that uses Megatron.
PLAIN_ATTRIBUTES = _table({BUFFERS: "param_data grad_data bucket_groups param_index_map", STATE: "main_param"})
# These count only on an object that is named like an optimizer.
OPTIMIZER_ATTRIBUTES = _table(
    {
        STATE: "get_parameters offload_to_cpu restore_from_cpu init_state_fn",
        STEP: "prepare_grads get_grad_norm clip_grad_norm count_zeros",
    }
)
# Modules and names that an import cannot find here.
IMPORTS = _table(
    {
        BUFFERS: """param_and_grad_buffer _ParamAndGradBuffer ParamAndGradBuffer _ParamAndGradBucket
            _ParamAndGradBucketGroup partition_buckets shard_buffer""",
        STATE: "cpu_offloading HybridDeviceOptimizer",
        STEP: "get_grad_norm_fp32 clip_grad_by_total_norm_fp32 count_zeros_fp32",
        BY_HAND: """Float16OptimizerWithFloat16Params FP32Optimizer MixedPrecisionOptimizer MegatronGradScaler
            ConstantGradScaler DynamicGradScaler _get_param_groups _get_param_groups_and_buffers
            _get_megatron_optimizer_based_on_param_groups""",
    }
)
_PACKAGES = (f"{NEW}.core.distributed", f"{NEW}.core.optimizer")
_OTHER_ARGUMENTS = ("DistributedOptimizer", "MegatronOptimizer")  # they exist, with constructors unlike Megatron's
_OF_TORCH_OPTIMIZER = ("state", "param_groups", "defaults", "state_dict", "load_state_dict", "step", "zero_grad")
_MODEL = re.compile(r"(^|_)(model|module|chunk|ddp)s?$", re.IGNORECASE)
_OPTIMIZER = re.compile(r"(^|_)opt(im|imizer)?s?$", re.IGNORECASE)


class Use(NamedTuple):
    line: int
    name: str
    advice: str


class _Access(NamedTuple):
    """`owner.name`, or the same through getattr or hasattr."""

    node: ast.expr
    owner: ast.expr
    name: str


def may_use_internals(text: str) -> bool:
    """For a file that does not name Megatron, such as a helper that is handed an optimizer."""
    return any(name in text for name in DISTINCT_ATTRIBUTES)


def _accesses(tree: ast.AST) -> Iterator[_Access]:
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=owner, attr=name):
                yield _Access(node, owner, name)
            case ast.Call(func=ast.Name(id="getattr" | "hasattr"), args=[owner, ast.Constant(value=str(name)), *_]):
                yield _Access(node, owner, name)


def _defined_attributes(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and dotted(node.value) == "self":
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from (name for statement in node.body for name, _ in bound_by(statement))


def _last_name(node: ast.expr) -> str:
    """`chunks` for `self.chunks[0]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "attr", None) or getattr(node, "id", "")


class _File:
    def __init__(self, tree: ast.AST) -> None:
        self.parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self.built_optimizers = {
            ast.unparse(target)
            for node in ast.walk(tree)
            if isinstance(node, ast.Assign)
            and isinstance(node.value, ast.Call)
            and _last_name(node.value.func) == "get_megatron_optimizer"
            for target in node.targets
        }

    def _enclosing(self, node: ast.AST) -> Iterator[ast.AST]:
        """Outwards, as far as the function or the module."""
        while node in self.parents and not isinstance(node, Function):
            yield (node := self.parents[node])

    def _loop_names(self, node: ast.expr) -> Iterator[str]:
        """For a loop's variable, the names of what the loop runs over, such as `enumerate` and `chunks`."""
        for outer in self._enclosing(node):
            for loop in [outer] if isinstance(outer, ast.For) else getattr(outer, "generators", ()):
                if isinstance(node, ast.Name) and node.id in map(dotted, getattr(loop.target, "elts", [loop.target])):
                    over = loop.iter
                    yield from map(_last_name, [over.func, *over.args] if isinstance(over, ast.Call) else [over])

    def _is_named_like(self, pattern: re.Pattern[str], node: ast.expr) -> bool:
        return any(map(pattern.search, [_last_name(node), *self._loop_names(node)]))

    def _is_surely_optimizer(self, node: ast.expr) -> bool:
        """Unlike `opt` or `config.optim`, which may be settings with a field named `optimizer`."""
        is_named = isinstance(node, ast.Name) and node.id.endswith("optimizer")
        is_part = any(map(_OPTIMIZER.search, self._loop_names(node)))
        return is_named or is_part or ast.unparse(node) in self.built_optimizers

    def _asks_whether_chained(self, node: ast.expr) -> bool:
        *_, scope = self._enclosing(node)
        return any(
            (isinstance(each, ast.Name | ast.Attribute) and _last_name(each) == "ChainedOptimizer")
            or (isinstance(each, ast.Constant) and each.value == "chained_optimizers")
            for each in ast.walk(scope)
        )

    def advice_on(self, access: _Access) -> tuple[str, str | None]:
        """What to call a common name in the report; and the advice, or None if this use works."""
        node, owner, name = access
        if name == "buffers":  # here it is only torch's method
            is_called = getattr(self.parents[node], "func", None) is node
            return name, BUFFERS if not is_called and self._is_named_like(_MODEL, owner) else None
        if name == "chained_optimizers":
            return name, None if self._asks_whether_chained(node) else CHAIN
        if name in _OF_TORCH_OPTIMIZER and isinstance(owner, ast.Attribute) and owner.attr == "optimizer":
            outer = owner.value
            if self._is_named_like(_OPTIMIZER, outer) or ast.unparse(outer) in self.built_optimizers:
                return f"optimizer.{name}", STATE
        if name == "optimizer" and getattr(self.parents[node], "attr", None) not in _OF_TORCH_OPTIMIZER:
            return name, STATE if self._is_surely_optimizer(owner) else None
        if name == "data" and isinstance(getattr(node, "ctx", None), ast.Store):
            is_replaced = not isinstance(self.parents[node], ast.AugAssign)
            is_parameter = {"parameters", "named_parameters"} & set(self._loop_names(owner))
            return "data = ...", REBOUND if is_replaced and is_parameter else None
        if name == "state":
            return name, STATE if ast.unparse(owner) in self.built_optimizers else None
        if name in OPTIMIZER_ATTRIBUTES and self._is_named_like(_OPTIMIZER, owner):
            return name, OPTIMIZER_ATTRIBUTES[name]
        return name, PLAIN_ATTRIBUTES.get(name)


def _attribute_uses(tree: ast.AST) -> Iterator[Use]:
    file, defined, accesses = _File(tree), set(_defined_attributes(tree)), list(_accesses(tree))
    distinct = [access for access in accesses if access.name in DISTINCT_ATTRIBUTES.keys() - defined]
    yield from (Use(node.end_lineno or 0, f".{name}", DISTINCT_ATTRIBUTES[name]) for node, _, name in distinct)
    if distinct or any(is_under(name, NEW) for _, name in imported_names(tree)):
        for access in accesses:
            name, advice = file.advice_on(access)
            if advice and not (access.name in PLAIN_ATTRIBUTES and access.name in defined):
                yield Use(access.node.end_lineno or 0, f".{name}", advice)


def _name_uses(tree: ast.AST) -> Iterator[Use]:
    """Imports and dotted uses of what we lack, and optimizers that are constructed or subclassed."""
    imports = unambiguous_imports(tree)

    def in_full(node: ast.expr) -> str:
        first, dot, rest = (dotted(node) or "").partition(".")
        return imports.get(first, "") + dot + rest

    for line, name in imported_names(tree):
        if is_under(name, *_PACKAGES) and (parts := [part for part in name.split(".") if part in IMPORTS]):
            yield Use(line, parts[-1], IMPORTS[parts[-1]])
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in IMPORTS and is_under(in_full(node), *_PACKAGES):
            yield Use(node.lineno, node.attr, IMPORTS[node.attr])
        for used in [node.func] if isinstance(node, ast.Call) else node.bases if isinstance(node, ast.ClassDef) else []:
            if is_under(name := in_full(used), NEW) and (last := name.rpartition(".")[2]) in _OTHER_ARGUMENTS:
                yield Use(
                    used.lineno, f"{last}(...)" if isinstance(node, ast.Call) else f"a subclass of {last}", BY_HAND
                )


def internals_used(tree: ast.AST) -> list[Use]:
    """In a file that is already ported, in the order of its lines."""
    return sorted({*_name_uses(tree), *_attribute_uses(tree)})
