"""The edits that move one file from `megatron` to `megatron_npu`. The tree says where; the rest of the text stays."""

import ast
import dataclasses
import itertools
import re
from collections.abc import Iterator

from megatron_npu.errors import DataError
from megatron_npu.tools.upstream.package import Function, dotted, imports_of
from megatron_npu.tools.upstream.sources import Source, parse

OLD, NEW = "megatron", "megatron_npu"
_ADAPTORS = ("mindspeed.megatron_adaptor", "mindspeed_llm.megatron_adaptor")
# Functions whose first argument names a module, or something in one.
_IMPORTERS = {"import_module", "__import__", "find_spec", "importorskip", "resolve_name", "run_module", "patch"}
_WORD = re.compile(rf"\b{OLD}\b")
_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_Scope = Function | ast.Lambda | ast.ClassDef | _Comprehension


@dataclasses.dataclass(frozen=True, order=True)
class _Edit:
    start: int
    end: int
    text: str


def is_under(name: str | None, *packages: str) -> bool:
    return f"{name}.".startswith(tuple(f"{package}." for package in packages))


def module_strings(tree: ast.AST) -> Iterator[tuple[ast.expr, str]]:
    """The strings that say what to import, each with the text that it starts with."""
    for node in ast.walk(tree):
        for candidate in _naming_a_module(node):
            while isinstance(candidate, ast.BinOp) or (isinstance(candidate, ast.Call) and _is_format(candidate)):
                candidate = candidate.left if isinstance(candidate, ast.BinOp) else candidate.func.value  # type: ignore[attr-defined]
            first = candidate.values[0] if isinstance(candidate, ast.JoinedStr) and candidate.values else candidate
            if isinstance(first, ast.Constant) and isinstance(first.value, str):
                yield candidate, first.value


def _is_format(call: ast.Call) -> bool:
    return isinstance(call.func, ast.Attribute) and call.func.attr == "format"


def _naming_a_module(node: ast.AST) -> Iterator[ast.expr]:
    if isinstance(node, ast.Call):
        function = dotted(node.func) or ""
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        if (last := function.rpartition(".")[2]) in _IMPORTERS or function.startswith("sys.modules."):
            yield from node.args[: 2 if last in ("import_module", "find_spec") else 1]
            yield from (keywords[name] for name in ("name", "package", "modname", "target") if name in keywords)
        elif last == "ModuleSpec":
            module = keywords.get("module", node.args[0] if node.args else None)
            yield from module.elts[:1] if isinstance(module, ast.Tuple) else []
    elif isinstance(node, ast.Subscript) and dotted(node.value) == "sys.modules":
        yield node.slice
    elif isinstance(node, ast.Compare) and dotted(node.comparators[0]) == "sys.modules":
        yield node.left


def _split_scope(node: ast.AST) -> tuple[list[ast.AST], list[ast.AST]]:
    """The parts of a function, class or comprehension that are evaluated outside it, and those inside."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, _Comprehension):
        first = node.generators[0]
        return [first.iter], [first.target, *first.ifs, *(child for child in children if child is not first)]
    body = node.body if isinstance(node, Function | ast.ClassDef) else [node.body]  # type: ignore[attr-defined]
    return [child for child in children if child not in body], list(body)


def _own_nodes(roots: list[ast.AST]) -> Iterator[ast.AST]:
    pending = list(roots)
    while pending:
        yield (node := pending.pop())
        pending += _split_scope(node)[0] if isinstance(node, _Scope) else ast.iter_child_nodes(node)


def _imports_package(node: ast.AST) -> bool:
    return isinstance(node, ast.Import) and any(is_under(alias.name, OLD) and not alias.asname for alias in node.names)


def _binds_otherwise(node: ast.AST) -> bool:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return any(name == OLD for name, _ in imports_of(node))
    if isinstance(node, ast.Name):
        return node.id == OLD and not isinstance(node.ctx, ast.Load)
    return isinstance(node, Function | ast.ClassDef | ast.ExceptHandler) and node.name == OLD


def _package_uses(scope: ast.AST, outer: bool, is_global: bool) -> Iterator[ast.stmt | ast.expr]:
    """Where the bare name means the package, and not a variable that is called the same."""
    nodes = list(_own_nodes(list(scope.body) if isinstance(scope, ast.Module) else _split_scope(scope)[1]))
    declared = [node for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) and OLD in node.names]
    arguments = ast.iter_child_nodes(scope.args) if isinstance(scope, Function | ast.Lambda) else ()
    if isinstance(scope, ast.Module):
        means_package = is_global
    elif any(map(_imports_package, nodes)):
        means_package = True
    elif declared:
        means_package = is_global if isinstance(declared[0], ast.Global) else outer
    else:
        is_argument = any(isinstance(argument, ast.arg) and argument.arg == OLD for argument in arguments)
        means_package = outer and not is_argument and not any(map(_binds_otherwise, nodes))
    if means_package:
        yield from declared
        yield from (node for node in nodes if isinstance(node, ast.Name) and node.id == OLD)
    for inner in (node for node in nodes if isinstance(node, _Scope)):
        yield from _package_uses(inner, outer if isinstance(scope, ast.ClassDef) else means_package, is_global)


def _is_imported_globally(tree: ast.Module) -> bool:
    functions = (list(_own_nodes(list(node.body))) for node in ast.walk(tree) if isinstance(node, Function))
    declaring = (nodes for nodes in functions if any(isinstance(n, ast.Global) and OLD in n.names for n in nodes))
    return any(any(map(_imports_package, nodes)) for nodes in (_own_nodes(list(tree.body)), *declaring))


class _Editor:
    def __init__(self, source: Source) -> None:
        self.text, self.tree, self.lines = source.text, source.tree, source.lines
        self.starts = list(itertools.accumulate(map(len, self.lines), initial=0))

    def span(self, node: ast.stmt | ast.expr | ast.alias) -> tuple[int, int]:
        def offset(line: int, utf8_column: int) -> int:
            return self.starts[line - 1] + len(self.lines[line - 1].encode()[:utf8_column].decode(errors="ignore"))

        return offset(node.lineno, node.col_offset), offset(node.end_lineno or 0, node.end_col_offset or 0)

    def rename(self, node: ast.stmt | ast.expr | ast.alias) -> _Edit:
        if (word := _WORD.search(self.text, *self.span(node))) is None:
            raise DataError(f"line {node.lineno} spells `{OLD}` in a way that cannot be edited safely; port it by hand")
        return _Edit(*word.span(), NEW)

    def renamings(self) -> Iterator[_Edit]:
        for node in ast.walk(self.tree):
            if isinstance(node, ast.Import):
                yield from (self.rename(alias) for alias in node.names if is_under(alias.name, OLD))
            elif isinstance(node, ast.ImportFrom) and not node.level and is_under(node.module, OLD):
                yield self.rename(node)
        yield from map(self.rename, _package_uses(self.tree, False, _is_imported_globally(self.tree)))
        yield from (self.rename(node) for node, text in module_strings(self.tree) if is_under(text, OLD))

    def adaptor_removals(self) -> Iterator[_Edit]:
        """An adaptor whose name is used stays: only its user knows what should replace that use."""
        used = {node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name)}
        for parent in ast.walk(self.tree):
            for block in (getattr(parent, part, None) for part in ("body", "orelse", "finalbody")):
                if not isinstance(block, list):
                    continue
                adaptors = {node: found for node in block if (found := _unused_adaptors(node, used))}
                empties = parent is not self.tree and all(adaptors.get(n) == getattr(n, "names", 0) for n in block)
                for node, aliases in adaptors.items():
                    if aliases == node.names:
                        yield self._remove_statement(node, keep_place=empties and node is block[0])
                    else:
                        yield self._remove_alias(node.names, node.names.index(aliases[0]))

    def _remove_statement(self, node: ast.stmt, keep_place: bool) -> _Edit:
        start, end = self.span(node)
        first, last = self.starts[node.lineno - 1], self.starts[node.end_lineno or 0]
        is_alone = not self.text[first:start].strip() and self.text[end:last].strip()[:1] in ("", "#")
        return _Edit(first, last, "") if is_alone and not keep_place else _Edit(start, end, "pass")

    def _remove_alias(self, aliases: list[ast.alias], index: int) -> _Edit:
        start, end = self.span(aliases[index])
        first, last = self.starts[aliases[index].lineno - 1], self.starts[aliases[index].lineno]
        if not self.text[first:start].strip() and re.fullmatch(r"\s*,\s*(#.*)?\s*", self.text[end:last]):
            return _Edit(first, last, "")
        if index + 1 < len(aliases):
            return _Edit(start, self.span(aliases[index + 1])[0], "")
        return _Edit(self.span(aliases[index - 1])[1], end, "")


def _unused_adaptors(node: ast.stmt, used: set[str]) -> list[ast.alias]:
    if not isinstance(node, ast.Import | ast.ImportFrom):
        return []
    bound = zip(node.names, imports_of(node), strict=True)
    return [
        alias
        for alias, (name, target) in bound
        if is_under(alias.name if isinstance(node, ast.Import) else target, *_ADAPTORS) and name not in used
    ]


def _edited(source: Source, edits: set[_Edit]) -> Source:
    text = source.text
    for edit in sorted(edits, reverse=True):
        text = text[: edit.start] + edit.text + text[edit.end :]
    try:
        return Source(text, source.encoding, parse(text)) if edits else source
    except SyntaxError as error:
        raise DataError(f"line {error.lineno} would not parse once ported; port it by hand") from None


def ported(source: Source) -> Source:
    while removals := set(_Editor(source).adaptor_removals()):
        source = _edited(source, removals)
    source = _edited(source, set(_Editor(source).renamings()))
    # Python before 3.12 misplaces names in some f-strings; a file must not be left half ported for it.
    if left := next(_Editor(source).renamings(), None):
        raise DataError(
            f"line {source.text.count(chr(10), 0, left.start) + 1} cannot be edited safely; port it by hand"
        )
    return source
