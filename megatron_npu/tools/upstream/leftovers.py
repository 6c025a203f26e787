"""What a ported file still needs from its author: names that we lack, and what only they can judge."""

import ast
import re
from collections.abc import Iterator

from megatron_npu.tools.upstream.package import Function, Package, dotted, imports_of
from megatron_npu.tools.upstream.rewriting import NEW, OLD, is_under, module_strings
from megatron_npu.tools.upstream.surface import describe

_DOTTED_NAME = re.compile(r"\w+(\.\w+)*")
_UPSTREAM_STRING = re.compile(rf"{OLD}(\.(core|training|legacy)(\.\w+)*|[-_]core)")
_MODULE_ATTRIBUTES = {"__file__", "__name__", "__path__", "__dict__", "__doc__", "__package__", "__spec__"}


def _lacks(ours: Package, name: str) -> bool:
    """Attributes are checked as far as modules and enums go: other objects may gain them at run time."""
    parts = name.split(".")[1:]
    for length, part in enumerate(parts):
        if (owner := ours.find(".".join(parts[:length]))) is None or part in _MODULE_ATTRIBUTES:
            return owner is None
        if owner.node is not None:
            is_enum = isinstance(owner.node, ast.ClassDef) and "enum.Enum" in map(dotted, owner.node.bases)
            return is_enum and part not in describe(owner).members and not part.startswith("_")
    return ours.find(".".join(parts)) is None


def imported_names(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """Each import in full, with its line."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((alias.lineno, f"{node.module}.{alias.name}".removesuffix(".*")) for alias in node.names)


def unambiguous_imports(tree: ast.AST) -> dict[str, str]:
    """The names that mean one import wherever the file uses them."""
    meanings: dict[str, set[str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name, target in imports_of(node):
                meanings.setdefault(name, set()).add(target)
        elif isinstance(node, ast.arg | Function | ast.ClassDef):
            meanings.setdefault(node.arg if isinstance(node, ast.arg) else node.name, set()).add("")
    return {name: targets.pop() for name, targets in meanings.items() if len(targets) == 1}


def lacking_names(tree: ast.AST, ours: Package) -> Iterator[tuple[int, str]]:
    """Imports, attributes of our modules, and keywords of calls; each with its line, in upstream's spelling."""
    named = [(node.lineno, text) for node, text in module_strings(tree) if isinstance(node, ast.Constant)]
    named = [(line, name) for line, name in [*imported_names(tree), *named] if _DOTTED_NAME.fullmatch(name)]
    found = [(line, name) for line, name in named if is_under(name, NEW) and _lacks(ours, name)]
    reported = [name for _, name in found]
    imports = {name: target for name, target in unambiguous_imports(tree).items() if is_under(target, NEW)}
    inner = {node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if not isinstance(node, ast.Attribute | ast.Call) or (node in inner and isinstance(node, ast.Attribute)):
            continue
        first, dot, rest = (dotted(node.func if isinstance(node, ast.Call) else node) or "").partition(".")
        if first not in imports or is_under(name := imports[first] + dot + rest, *reported):
            continue
        if isinstance(node, ast.Attribute):
            found += [(node.lineno, name)] if _lacks(ours, name) else []
        elif (callee := ours.find(name.partition(".")[2])) and (signature := describe(callee).signature):
            unknown = (keyword for keyword in node.keywords if keyword.arg and not signature.accepts(keyword.arg))
            found += [(keyword.lineno, f"{name}({keyword.arg}=)") for keyword in unknown]
    return ((line, OLD + name.removeprefix(NEW)) for line, name in sorted(set(found)))


def things_to_review(tree: ast.AST) -> Iterator[tuple[int, str]]:
    found = {
        (line, f"imports {name}; MindSpeed's features are flags and `FeatureConfig` fields here")
        for line, name in imported_names(tree)
        if is_under(name, "mindspeed", "mindspeed_llm")
    }
    cuda_lines = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and _UPSTREAM_STRING.fullmatch(node.value):
            found.add((node.lineno, f"the string {node.value!r} was left; change it if it names what is imported"))
        elif isinstance(node, ast.Attribute | ast.Constant) and getattr(node, "attr", node.value) == "cuda":
            cuda_lines.append(node.lineno)
    if cuda_lines:
        places = f" ({len(cuda_lines)} places)" if len(cuda_lines) > 1 else ""
        found.add((min(cuda_lines), f"names CUDA{places}, which nothing redirects to an NPU; use {NEW}.core.device"))
    return iter(sorted(found))
