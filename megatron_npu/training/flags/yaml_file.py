"""Reads a YAML file of bounded size as text, lists and mappings."""

from pathlib import Path
from typing import Any, NoReturn

import yaml

from megatron_npu.errors import ConfigError
from megatron_npu.limits import MOST_DEPTH, MOST_YAML_BYTES, MOST_YAML_VALUES

_MERGE = "tag:yaml.org,2002:merge"


def _refuse(problem: str, mark: Any) -> NoReturn:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text, since YAML's guesses are traps (`1e-5`, `010`, `no`): a key's type decides instead."""

    yaml_constructors = {  # noqa: RUF012
        tag: construct
        for tag, construct in yaml.SafeLoader.yaml_constructors.items()
        if tag is None or tag.endswith((":null", ":str", ":seq", ":map"))
    }

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._values = self._depth = self._deepest = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}  # the values and the levels of each finished node

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        return tag if kind is not yaml.ScalarNode or tag.endswith((":null", ":merge")) else self.DEFAULT_SCALAR_TAG

    def compose_node(self, parent: Any, index: Any) -> Any:
        """An alias counts as all that it stands for."""
        event = self.peek_event()
        if isinstance(event, yaml.AliasEvent):
            if (node := super().compose_node(parent, index)) not in self._extents:
                _refuse(f"the alias *{event.anchor} stands inside what it names", event.start_mark)
            self._count(*self._extents[node], event.start_mark)
            return node
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(1, 1, event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        self._extents[node] = self._values - values_before, self._deepest - self._depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _count(self, values: int, levels: int, mark: Any) -> None:
        self._values += values
        self._deepest = max(self._deepest, self._depth + levels)
        if self._values > MOST_YAML_VALUES:
            _refuse(f"with its aliases written out, it is past the limit of {MOST_YAML_VALUES:,} values", mark)
        if self._deepest > MOST_DEPTH:
            _refuse(f"its nesting is past the limit of {MOST_DEPTH} levels", mark)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, lines = super().compose_mapping_node(anchor), dict[str, int]()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != _MERGE:
                if key.value in lines:
                    _refuse(f"{key.value!r} is given twice, first on line {lines[key.value]}", key.start_mark)
                lines[key.value] = key.start_mark.line + 1
        return node


def load_yaml(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_YAML_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; give a YAML file first, then flags") from None
    if len(content) > MOST_YAML_BYTES:
        raise ConfigError(f"{path} is past the limit of {MOST_YAML_BYTES:,} bytes; give a YAML file first, then flags")
    try:
        return yaml.load(content, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "YAML allows no tab there, so use spaces" if "'\\t'" in str(error.problem) else "correct the file"
        raise ConfigError(f"{path}{line}: {', '.join(filter(None, [error.context, error.problem]))}; {fix}") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise ConfigError(f"{path} is not YAML text ({str(error).splitlines()[0]}); save it as UTF-8") from None
