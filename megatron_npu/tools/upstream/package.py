"""What the names of a package refer to, read from its syntax trees. Nothing is imported."""

import ast
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import megatron_npu
from megatron_npu.errors import ConfigError, DataError
from megatron_npu.tools.upstream.sources import python_files, read_source

Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclasses.dataclass(frozen=True)
class Definition:
    """A module (no node), a function, a class, or the expression that a name was assigned."""

    module: "Module"
    name: str = ""
    node: ast.AST | None = None


def dotted(node: ast.AST | None) -> str | None:
    if isinstance(node, ast.Attribute):
        return (start := dotted(node.value)) and f"{start}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def statements(body: Sequence[ast.stmt]) -> Iterator[ast.stmt]:
    """Those that run at import, with fallbacks first, so that a name's usual binding comes last and wins."""
    for node in body:
        if isinstance(node, ast.If):
            yield from statements(node.orelse)
            if not any(word in ast.unparse(node.test) for word in ("__main__", "TYPE_CHECKING")):
                yield from statements(node.body)
        elif isinstance(node, ast.Try):
            fallbacks = [statement for handler in node.handlers for statement in handler.body]
            yield from statements([*fallbacks, *node.body, *node.orelse, *node.finalbody])
        elif isinstance(node, ast.With):
            yield from statements(node.body)
        else:
            yield node


def bound_by(node: ast.stmt) -> Iterator[tuple[str, ast.AST]]:
    """The names that a statement defines, other than by import."""
    if isinstance(node, Function | ast.ClassDef):
        if not any((dotted(mark) or "").endswith((".setter", ".deleter")) for mark in node.decorator_list):
            yield node.name, node
    elif isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
        yield node.target.id, node.value or node
    elif isinstance(node, ast.Assign):
        for target in node.targets:
            if isinstance(target, ast.Name):
                yield target.id, node.value
            elif isinstance(target, ast.Tuple):
                yield from ((part.id, node) for part in target.elts if isinstance(part, ast.Name))


class Module:
    def __init__(self, package: "Package", name: str, path: Path | None) -> None:
        """`name` lacks the package's own, as in "core.utils". A folder with no `__init__.py` has no path."""
        self.package, self.name = package, name
        self.is_package = path is None or path.stem == "__init__"
        self.defined: dict[str, ast.AST] = {}
        self.imported: dict[str, str] = {}
        self.star_imports: list[str] = []
        try:
            for node in statements(read_source(path).tree.body if path else []):
                self._bind(node)
        except DataError as error:
            package.unread[name] = f"{path}: {error}"

    def _bind(self, node: ast.stmt) -> None:
        for name, value in bound_by(node):
            self.defined[name] = value
        if isinstance(node, ast.Import | ast.ImportFrom):
            here = [self.package.name, *filter(None, self.name.split(".")), *(["__init__"] * self.is_package)]
            for name, target in imports_of(node, here):
                if name == "*":
                    self.star_imports.append(target.removesuffix(".*"))
                else:
                    self.defined.pop(name, None)
                    self.imported[name] = target

    def absolute(self, name: str) -> str:
        """A dotted name as used here, with its import spelled out."""
        first, dot, rest = name.partition(".")
        return self.imported.get(first, first) + dot + rest

    def public_names(self, seen: frozenset[str] = frozenset()) -> list[str]:
        """What it defines or lists in `__all__`; for a package, what it imports from its own tree too."""
        names = [name for name in self.defined if not name.startswith("_") and name != "logger"]
        if isinstance(listed := self.defined.get("__all__"), ast.List | ast.Tuple):
            names += [str(item.value) for item in listed.elts if isinstance(item, ast.Constant)]
        if self.is_package:
            names += [name for name, target in self.imported.items() if self.package.owns(target) and name[0] != "_"]
            names = [name for name in names if name != self.package.name]  # a side effect of `import PACKAGE.x`
            for module in self._starred():
                names += [] if module.name in seen else module.public_names(seen | {self.name})
        return list(dict.fromkeys(names))

    def _starred(self) -> Iterator["Module"]:
        names = (target.partition(".")[2] for target in self.star_imports if self.package.owns(target))
        return filter(None, map(self.package.module, names))

    def find(self, name: str, seen: frozenset[tuple[str, str]] = frozenset()) -> Definition | None:
        """What a dotted name means here. An attribute of a class or of a value is not looked up."""
        first, _, rest = name.partition(".")
        found = None if (self.name, first) in seen else self._find_bound(first, seen | {(self.name, first)})
        if found is None and (module := self.package.module(f"{self.name}.{first}".lstrip("."))):
            found = Definition(module)
        if found is None or not rest:
            return found
        return found.module.find(rest, seen) if found.node is None else None

    def _find_bound(self, name: str, seen: frozenset[tuple[str, str]]) -> Definition | None:
        if (node := self.defined.get(name)) is not None:
            alias = dotted(node)
            return (alias and self.find(alias, seen)) or Definition(self, name, node)
        if (target := self.imported.get(name)) is not None:
            if not self.package.owns(target):
                return Definition(self, name, ast.parse(target, mode="eval").body)
            return self.package.find(target.partition(".")[2], seen)
        return next(filter(None, (module.find(name, seen) for module in self._starred())), None)


def imports_of(node: ast.Import | ast.ImportFrom, here: Sequence[str] = ()) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, and its full dotted name. `here` is that of the importing file."""
    for alias in node.names:
        if isinstance(node, ast.ImportFrom):
            start = here[: -node.level] if node.level and here else [""] * node.level
            yield alias.asname or alias.name, ".".join([*start, *filter(None, [node.module]), alias.name])
        else:
            first = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (first, first)


class Package:
    def __init__(self, root: Path, name: str) -> None:
        self.root, self.name = root, name
        self.unread: dict[str, str] = {}
        self.paths: dict[str, Path | None] = {"": None}
        self._modules: dict[str, Module] = {}
        for path in python_files(root):
            if path.suffix == ".py":
                parts = path.relative_to(root).with_suffix("").parts
                for length in range(1, len(parts)):
                    self.paths.setdefault(".".join(parts[:length]), None)
                self.paths[".".join(parts[:-1] if path.stem == "__init__" else parts)] = path

    def owns(self, name: str) -> bool:
        return name.partition(".")[0] == self.name

    def module(self, name: str) -> Module | None:
        if name in self.paths and name not in self._modules:
            self._modules[name] = Module(self, name, self.paths[name])
        return self._modules.get(name)

    def find(self, name: str, seen: frozenset[tuple[str, str]] = frozenset()) -> Definition | None:
        """What `from PACKAGE.a.b import c` gives for "a.b.c"."""
        parts = name.split(".") if name else []
        start = next(filter(None, (self.module(".".join(parts[:n])) for n in range(max(len(parts) - 1, 0), -1, -1))))
        return start.find(name.removeprefix(start.name).lstrip("."), seen) if name else Definition(start)


@functools.cache
def own_package() -> Package:
    return Package(Path(megatron_npu.__file__).parent, "megatron_npu")


def upstream_package(path: Path) -> Package:
    """`path` is a checkout or a site-packages folder, or the `megatron` or `megatron/core` in one."""
    full = path.expanduser().resolve()
    if not full.is_dir():
        hint = "; unpack it first, with `python -m zipfile -e`" if full.suffix == ".whl" else ""
        raise ConfigError(f"{path} is not a folder{hint or '; give a Megatron checkout or an installed `megatron`'}")
    for root in (full / "megatron", full, *([full.parent] if full.name == "core" else [])):
        if (root / "core" / "__init__.py").is_file():
            return Package(root, "megatron")
    raise ConfigError(f"{path} holds no megatron/core/__init__.py; give a Megatron checkout or an installed `megatron`")
