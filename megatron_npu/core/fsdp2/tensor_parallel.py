"""Tensor parallelism: column- and row-split linears, between which each rank has a share of the heads or the width."""

import functools
import inspect
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from megatron_npu.core.fsdp2.config import PlanError, TPPlanConfig
from megatron_npu.core.fsdp2.parallel_state import ParallelState
from megatron_npu.core.fsdp2.patterns import matches, matching_modules
from megatron_npu.core.fsdp2.structure import parameter_names, text_config
from megatron_npu.core.fsdp2.tensors import all_rows, local, own_rows, split_parameter
from megatron_npu.core.runtime import collectives
from megatron_npu.core.runtime.collectives import Group
from megatron_npu.core.runtime.topology import divisibility_problems
from megatron_npu.core.tensor_parallel import mappings
from megatron_npu.errors import named

_USUAL_STYLES = {
    **{f"{name}_proj": "colwise" for name in ("q", "k", "v", "gate", "up")},
    **{f"{name}_proj": "rowwise" for name in ("o", "down")},
}
_PER_HEAD_STYLE = "replicated_with_grad_allreduce"
_WHOLE_SIZES = re.compile(r"(num|n)_\w*heads?|hidden_size|embed_dim|all_head_size|(moe_)?intermediate_size")
_FUSED = re.compile(r"(gate_up|qkv)[^.]*$")


class SplitLinear(nn.Linear):
    """`product` is `F.linear` on this rank's shard. Without a `block`, the input and output are not sharded."""

    axis: int

    def __init__(self, whole: nn.Linear, mesh: DeviceMesh, group: Group, block: "_SplitBlock | None") -> None:
        super().__init__(whole.in_features, whole.out_features, bias=False, device="meta")
        self.group, self.block = group, block
        self.product: Callable[[Tensor, Tensor, Tensor | None], Tensor] = F.linear
        self.weight = split_parameter(whole.weight, mesh, self.axis)
        if whole.bias is not None:
            self.bias = split_parameter(whole.bias, mesh, 0) if self.axis == 0 else whole.bias
        self.train(whole.training)


class ColumnLinear(SplitLinear):
    axis = 0

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = local(self.weight), None if self.bias is None else local(self.bias)
        if self.block is not None:
            return self.product(self.block.enter(input), weight, bias)
        share = self.product(mappings.copy_to_tensor_model_parallel_region(input, self.group), weight, bias)
        return mappings.gather_from_tensor_model_parallel_region(share, self.group)


class RowLinear(SplitLinear):
    axis = 1

    def forward(self, input: Tensor) -> Tensor:
        if self.block is None:
            input = mappings.scatter_to_tensor_model_parallel_region(input, self.group)
        partial = self.product(input, local(self.weight), None)
        output = mappings.reduce_from_tensor_model_parallel_region(partial, self.group)
        return output if self.bias is None else output + self.bias


class _SplitBlock:
    """Column linears that read one tensor share one all-reduce of its gradient."""

    def __init__(self, module: nn.Module, group: Group) -> None:
        self.group = group
        self._last: tuple[Tensor, Tensor] | None = None
        module.register_forward_hook(self._forget, always_call=True)

    def enter(self, hidden: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not hidden:
            self._last = hidden, mappings.copy_to_tensor_model_parallel_region(hidden, self.group)
        return self._last[1]

    def _forget(self, *_: Any) -> None:
        self._last = None


def _sum_gradients_over(group: Group, module: nn.Module, _: Any) -> None:
    """A forward pre-hook, because only then do the parameters that FSDP gathers exist."""

    def summed(grad: Tensor) -> Tensor:
        return collectives.all_reduce(grad.contiguous().clone(), group, what="the gradient of a norm").wait()

    for parameter in module.parameters():
        if parameter.requires_grad and not getattr(parameter, "is_summed_over_tp", False):
            parameter.register_hook(summed)
            parameter.is_summed_over_tp = True  # type: ignore[attr-defined]


class _SequenceParallelNorm:
    """Runs a norm on this rank's share of the tokens."""

    def __init__(self, norm: nn.Module, group: Group) -> None:
        self.group = group
        norm.register_forward_pre_hook(self._split)
        norm.register_forward_hook(self._join)

    def _split(self, _: nn.Module, args: tuple[Tensor]) -> Tensor:
        (hidden,) = args
        self._shape = hidden.shape
        return own_rows(hidden.flatten(0, -2), self.group)

    def _join(self, _: nn.Module, args: Any, output: Tensor) -> Tensor:
        return all_rows(output, self._shape[:-1].numel(), self.group).view(self._shape)


def _declared_styles(model: nn.Module) -> dict[str, str]:
    """Each module's style in transformers' plan for this model or, without one, by its usual name."""
    plan = getattr(text_config(model), "base_model_tp_plan", None) or _USUAL_STYLES
    names = [name for name, _ in model.named_modules()]
    return {name: style for pattern, style in plan.items() for name in names if matches(f"*.{pattern}", f".{name}")}


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


class _Layout:
    """The linears to split, and the blocks in which they pair up."""

    def __init__(self, model: nn.Module, columns: list[str], rows: list[str], styles: Mapping[str, str]) -> None:
        self.model, self.columns, self.rows, self.styles = model, columns, rows, styles
        self.blocks = sorted(set(map(_parent, columns)) & set(map(_parent, rows)))

    @classmethod
    def of(cls, model: nn.Module, plan: TPPlanConfig) -> "_Layout":
        styles = _declared_styles(model)
        if plan.colwise_parallel or plan.rowwise_parallel:
            columns = matching_modules(model, plan.colwise_parallel or (), named("tp_plan.colwise_parallel"))
            rows = matching_modules(model, plan.rowwise_parallel or (), named("tp_plan.rowwise_parallel"))
            return cls(model, list(columns), list(rows), styles)
        linears = [name for name in styles if isinstance(model.get_submodule(name), nn.Linear)]
        offered = [[name for name in linears if styles[name] == style] for style in ("colwise", "rowwise")]
        everything = cls(model, offered[0], offered[1], styles)
        safe = {
            block
            for block in everything.blocks
            if not (everything.unsplit_parameters(block) or everything.need_of_whole_width(block))
        }
        if not safe:
            raise PlanError(
                f"{type(model).__name__} has no attention or MLP that is known to split over tensor-parallel ranks; "
                f"name its linears in tp_plan, or set {named('tensor_parallel_size')} to 1"
            )
        columns_of_safe, rows_of_safe = ([name for name in names if _parent(name) in safe] for names in offered)
        return cls(model, columns_of_safe, rows_of_safe, styles)

    def head_norms(self, block: str) -> list[str]:
        """The block's per-head norms. They are replicated, and each rank applies them to its own heads only."""
        module, found = self.model.get_submodule(block), []
        for key, child in module.named_children():
            is_one_head_wide = all(p.shape == (getattr(module, "head_dim", 0),) for p in child.parameters())
            name = f"{block}.{key}"
            if self.styles.get(name) == _PER_HEAD_STYLE or (key in ("q_norm", "k_norm") and is_one_head_wide):
                found.append(name)
        return found

    def unsplit_parameters(self, block: str) -> list[str]:
        """The block's other parameters. We cannot tell whether a rank computes all of their gradient or only a part."""
        known = {*self.columns, *self.rows, *self.head_norms(block)}
        return [
            name for name, _ in self.model.get_submodule(block).named_parameters(block) if _parent(name) not in known
        ]

    def need_of_whole_width(self, block: str) -> str | None:
        """Why a block of transformers cannot work on a rank's share. A user's own block is the user's to adapt."""
        module = self.model.get_submodule(block)
        if not type(module).__module__.startswith("transformers"):
            return None
        if getattr(module, "activation_sparsity", 0):
            return "its activation_sparsity is taken over its whole width"
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        linears = (self.model.get_submodule(name) for name in self.rows if _parent(name) == block)
        width = max(getattr(linear, "in_features", 0) for linear in linears)
        heads = getattr(getattr(module, "config", None), "num_attention_heads", None)
        whole = width, width / (getattr(module, "head_dim", None) or 1), heads, None
        names = filter(_WHOLE_SIZES.fullmatch, getattr(code, "co_names", ()))
        size = next((name for name in names if getattr(module, name, None) in whole), None)
        return size and f"it shapes its tensors by its whole {size}"

    def problems(self, norms: Mapping[str, nn.Module], ranks: int) -> Iterator[str]:
        model, names = self.model, parameter_names(self.model)
        lists = {"colwise_parallel": self.columns, "rowwise_parallel": self.rows, "sequence_parallel": list(norms)}
        for first, second in itertools.combinations(lists, 2):
            if both := sorted(set(lists[first]) & set(lists[second])):
                yield f"{both[0]} is in tp_plan.{first} and in tp_plan.{second}; keep it in one"
        for axis, linears in enumerate((self.columns, self.rows)):
            for name in linears:
                if type(linear := model.get_submodule(name)) is not nn.Linear:
                    yield f"tp_plan splits only plain linears, and {name} is a {type(linear).__name__}; leave it out"
                elif len(tied := names[linear.weight]) > 1:
                    yield f"tp_plan cannot split {name}, as {' and '.join(tied)} are tied; leave it out"
                else:
                    width = f"the width of {name.rpartition('.')[2]}"
                    yield from divisibility_problems(
                        width, linear.weight.shape[axis], named("tensor_parallel_size"), ranks
                    )
        for name in self.columns:
            if _parent(name) in self.blocks and _FUSED.search(name):
                yield f"tp_plan cannot split {name}, as a share would not hold all its fused parts; leave its block out"
        for block in self.blocks:
            if unsplit := self.unsplit_parameters(block):
                yield (
                    f"tp_plan splits {block}, but not its {', '.join(s.removeprefix(block + '.') for s in unsplit)}, "
                    "whose gradient would be wrong; split all the linears of the block, or none"
                )
                break
            if need := self.need_of_whole_width(block):
                yield f"tp_plan cannot split {block}, as {need}; leave it out"
                break
        if any(hasattr(model.get_submodule(block), "head_dim") for block in self.blocks):
            for heads in ("num_attention_heads", "num_key_value_heads"):
                count = getattr(text_config(model), heads, None) or 0
                yield from divisibility_problems(heads, count, named("tensor_parallel_size"), ranks)
        for name, norm in norms.items():
            if "norm" not in type(norm).__name__.lower() or any(p.ndim != 1 for p in norm.parameters()):
                yield f"tp_plan.sequence_parallel takes only norms, and {name} is a {type(norm).__name__}"


def apply_tensor_parallel(model: nn.Module, plan: TPPlanConfig, state: ParallelState) -> None:
    layout, mesh, group = _Layout.of(model, plan), state.mesh("tp"), state.group("tp")
    norms = matching_modules(model, plan.sequence_parallel or (), "tp_plan.sequence_parallel")
    if problems := list(dict.fromkeys(layout.problems(norms, group.size))):
        raise PlanError(*problems[:8])
    head_norms = [name for block in layout.blocks for name in layout.head_norms(block)]
    for name in dict.fromkeys([*head_norms, *norms]):
        norm = model.get_submodule(name)
        norm.register_forward_pre_hook(functools.partial(_sum_gradients_over, group))
        if name not in head_norms:
            _SequenceParallelNorm(norm, group)
    blocks = {block: _SplitBlock(model.get_submodule(block), group) for block in layout.blocks}
    for kind, names in ((ColumnLinear, layout.columns), (RowLinear, layout.rows)):
        for name in names:
            whole = model.get_submodule(name)
            assert isinstance(whole, nn.Linear)
            model.set_submodule(name, kind(whole, mesh, group, blocks.get(_parent(name))))
