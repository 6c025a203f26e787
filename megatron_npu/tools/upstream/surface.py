"""What a caller sees of a definition: its kind, its signature and its members."""

import ast
import dataclasses
import functools
from collections.abc import Iterator

from megatron_npu.tools.upstream.package import Definition, Function, Module, bound_by, dotted, statements
from megatron_npu.tools.upstream.signatures import Signature

_PUBLIC_SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__"}
# Overriding one of these adds nothing to a torch.nn.Module's surface.
_TORCH_METHODS = {"state_dict", "load_state_dict", "train", "eval", "to", "zero_grad", "extra_repr"}


@dataclasses.dataclass(frozen=True)
class Entry:
    kind: str  # "module", "class", "function" or "value"
    signature: Signature | None = None  # None if it cannot be told
    members: dict[str, "Entry"] = dataclasses.field(default_factory=dict)
    # Attributes that it has without declaring them: those set on `self`, and torch's.
    implicit: frozenset[str] = frozenset()
    code: str = ""  # without docstrings, comments and layout


@functools.cache
def describe(definition: Definition) -> Entry:
    module, node = definition.module, definition.node
    if isinstance(node, ast.ClassDef):
        return _describe_class(definition)
    if isinstance(node, Function):
        return _describe_function(module, node, skip=0)
    if isinstance(node, ast.Call) and (made := _made_by(module.find(dotted(node.func) or "?"))):
        return describe(made)
    return Entry("module") if node is None else Entry("value", code=ast.dump(node))


def _made_by(factory: Definition | None) -> Definition | None:
    """The inner function that a function ends by returning."""
    if factory is None or not isinstance(factory.node, Function) or not isinstance(factory.node.body[-1], ast.Return):
        return None
    name = dotted(factory.node.body[-1].value)
    inner = (node for node in factory.node.body if isinstance(node, Function) and node.name == name)
    return next((Definition(factory.module, node.name, node) for node in inner), None)


def _decorators(node: Function | ast.ClassDef) -> dict[str, ast.expr]:
    return {_last_name(mark.func if isinstance(mark, ast.Call) else mark): mark for mark in node.decorator_list}


def _last_name(node: ast.expr) -> str:
    return (dotted(node) or "").rpartition(".")[2]


def _code(node: Function) -> str:
    return "".join(map(ast.dump, node.body[ast.get_docstring(node) is not None :]))


def _describe_function(module: Module, node: Function, skip: int) -> Entry:
    return Entry("function", Signature.of(node.args, functools.partial(_value_text, module), skip), code=_code(node))


def _value_text(module: Module, node: ast.expr) -> str:
    """One spelling for one value: a constant by its value, and other names whatever their import was."""
    if (name := dotted(node)) is None:
        return ast.unparse(node)
    found = module.find(name)
    if found is not None and isinstance(found.node, ast.Constant):
        return ast.unparse(found.node)
    if found is not None and isinstance(found.node, Function | ast.ClassDef):
        return found.name
    absolute = module.absolute(name)
    return ".".join(name.split(".")[-2:]) if module.package.owns(absolute) else absolute


def _ancestors(definition: Definition, below: tuple[Definition, ...] = ()) -> tuple[list[Definition], set[str]]:
    """The class and its bases in the package, nearest first; and the names of its other bases."""
    assert isinstance(definition.node, ast.ClassDef)
    classes = [definition]
    foreign: set[str] = set()
    for base in definition.node.bases:
        name = dotted(base.value if isinstance(base, ast.Subscript) else base) or "?"
        found = definition.module.find(name)
        if found and isinstance(found.node, ast.ClassDef) and found not in (definition, *below):
            more, outside = _ancestors(found, (definition, *below))
            classes, foreign = [known for known in classes if known not in more] + more, foreign | outside
        else:
            foreign.add(definition.module.absolute(name))
    return classes, foreign - {"object", "abc.ABC", "typing.Generic"}


def _describe_class(definition: Definition) -> Entry:
    classes, foreign = _ancestors(definition)
    members: dict[str, Entry] = {}
    fields: dict[str, tuple[str | None, bool]] = {}
    implicit = set(_TORCH_METHODS) if any(base.endswith("nn.Module") for base in foreign) else set()
    signature, code = None if foreign else Signature({}), ""
    for ancestor in reversed(classes):
        module, node = ancestor.module, ancestor.node
        assert isinstance(node, ast.ClassDef)
        implicit.update(_set_on_self(node))
        own_fields = dict(_fields(module, node))
        if "dataclass" in _decorators(node) or own_fields:
            fields |= own_fields
            signature = _signature_of_fields(fields, by_keyword=definition.name.endswith("Config"))
        for name, value in (pair for statement in statements(node.body) for pair in bound_by(statement)):
            if isinstance(value, Function) and name in ("__new__", "__init__", "__post_init__"):
                code += _code(value) if ancestor is definition else ""
                if name == "__init__" or (name == "__new__" and not (signature and signature.defaults)):
                    signature = _describe_function(module, value, skip=1).signature
            elif name not in own_fields and (not name.startswith("_") or name in _PUBLIC_SPECIAL_METHODS):
                members[name] = _describe_member(module, value, members)
    if "torch.autograd.Function" in foreign:  # called through `apply`, which takes no keywords
        members = {name: entry for name, entry in members.items() if name not in ("forward", "backward")}
    return Entry("class", signature, members, frozenset({*implicit, *fields}), code)


def _describe_member(module: Module, node: ast.AST, others: dict[str, Entry]) -> Entry:
    if not isinstance(node, Function):
        return others.get(dotted(node) or "") or Entry("value", code=ast.dump(node))
    if {"property", "cached_property"} & _decorators(node).keys():
        return Entry("value", code=_code(node))
    # Some of Megatron's static methods lack the decorator.
    is_bound = any(first.arg in ("self", "cls") for first in [*node.args.posonlyargs, *node.args.args][:1])
    return _describe_function(module, node, skip=int(is_bound and "staticmethod" not in _decorators(node)))


def _set_on_self(node: ast.ClassDef) -> Iterator[str]:
    for part in ast.walk(node):
        if isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store) and dotted(part.value) == "self":
            yield part.attr


def _keywords(node: ast.AST | None) -> dict[str | None, ast.expr]:
    return {keyword.arg: keyword.value for keyword in node.keywords} if isinstance(node, ast.Call) else {}


def _fields(module: Module, node: ast.ClassDef) -> Iterator[tuple[str, tuple[str | None, bool]]]:
    """A dataclass's or named tuple's own arguments, each with its default and whether it is keyword-only."""
    if "dataclass" not in _decorators(node) and "NamedTuple" not in map(_last_name, node.bases):
        return
    by_keyword = getattr(_keywords(_decorators(node).get("dataclass")).get("kw_only"), "value", False)
    for field in statements(node.body):
        if not isinstance(field, ast.AnnAssign) or "ClassVar" in (annotation := ast.unparse(field.annotation)):
            continue
        if annotation.endswith("KW_ONLY"):
            by_keyword = True
        elif getattr(_keywords(field.value).get("init"), "value", True):
            alone = getattr(_keywords(field.value).get("kw_only"), "value", by_keyword)
            yield ast.unparse(field.target), (_field_default(module, field.value), alone)


def _field_default(module: Module, value: ast.expr | None) -> str | None:
    if isinstance(value, ast.Call) and _last_name(value.func) in ("option", "run_option", "unbuilt") and value.args:
        value = None if _last_name(value.args[0]) == "REQUIRED" else value.args[0]
    elif isinstance(value, ast.Call) and _last_name(value.func) == "field":
        factory, value = _keywords(value).get("default_factory"), _keywords(value).get("default")
        if isinstance(factory, ast.Lambda):
            value = factory.body
        elif factory is not None:
            return {"list": "[]", "dict": "{}"}.get(name := _value_text(module, factory), f"{name}()")
    return None if value is None else _value_text(module, value)


def _signature_of_fields(fields: dict[str, tuple[str | None, bool]], by_keyword: bool) -> Signature:
    """Nobody gives a config's hundred fields by position, so their order is no part of its surface."""
    positional = tuple(name for name, (_, alone) in fields.items() if not (alone or by_keyword))
    return Signature({name: fields[name][0] for name in dict.fromkeys([*positional, *fields])}, positional)
