"""Which tensors of a Hugging Face folder make up each of a model's, by the rules that `from_pretrained` follows."""

import copy
import dataclasses
import importlib.util
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_npu.core.fsdp2.structure import tensor_names
from megatron_npu.errors import CheckpointError
from megatron_npu.installation import require_version

Shape = tuple[int, ...]
# For a model that transformers has no rules for: what Qwen's files, and Mixtral's, call the parts of a stack.
EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "up_proj": (("up_proj",),),
    "down_proj": (("down_proj",), ("w2",)),
}
_STACKING = [("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]
_REBUILD = "Use the config.json that belongs to these weights."


@dataclasses.dataclass(frozen=True)
class Piece:
    """A stored tensor, and where it starts in the model's. One expert's matrix lacks the first axis."""

    key: str
    offset: Shape
    shape: Shape

    @property
    def region(self) -> tuple[slice, ...]:
        sizes = (1,) * (len(self.offset) - len(self.shape)) + self.shape
        return tuple(slice(start, start + size) for start, size in zip(self.offset, sizes, strict=True))


class Conversion:
    """Stored tensors that one of transformers' converters turns into some of the model's, all at once."""

    def __init__(self, converter: Any, model: Any, first_name: str) -> None:
        self.converter, self._model, self._first_name = converter, model, first_name
        self.keys_by_pattern: dict[str, list[str]] = {pattern: [] for pattern in converter.source_patterns}
        self.names: list[str] = []

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.keys_by_pattern.values() for key in keys]

    def apply(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The model's tensors by name, from the stored ones."""
        converter = copy.deepcopy(self.converter)
        for pattern, keys in self.keys_by_pattern.items():
            for key in keys:
                converter.add_tensor(self._first_name, key, pattern, read(key))
        return self._run(converter, self._first_name)

    def undo(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """The stored tensors by key, from the model's."""
        converter, first_key = self.converter.reverse_transform(), ""
        for name in self.names:
            first_key, pattern = converter.rename_source_key(name)
            converter.add_tensor(first_key, name, pattern, read(name))
        return dict(zip(self.keys, self._run(converter, first_key).values(), strict=True))

    def _run(self, converter: Any, name: str) -> dict[str, Tensor]:
        results = converter.convert(name, model=self._model, config=self._model.config)
        if isinstance(results, tuple):  # transformers 5.0 adds its errors
            results = results[0]
        return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}


def _keys_of(source: Sequence[Piece] | Conversion) -> list[str]:
    return source.keys if isinstance(source, Conversion) else [piece.key for piece in source]


def _natural_order(key: str) -> list[tuple[int, str]]:
    return [(int(part), "") if index % 2 else (0, part) for index, part in enumerate(re.split(r"([0-9]+)", key))]


def _has_rules(model: nn.Module) -> bool:
    """Whether transformers can list how it renames and converts this model's weights, as it can from version 5."""
    is_theirs = "transformers" in sys.modules and isinstance(model, sys.modules["transformers"].PreTrainedModel)
    return is_theirs and importlib.util.find_spec("transformers.conversion_mapping") is not None


def _expert_pieces(keys: Sequence[tuple[str, str]], shape: Shape) -> list[Piece]:
    """`keys` has, for each part of an expert's rows, what stands before and after the expert's number."""
    rows = shape[1] // len(keys)
    return [
        Piece(f"{before}.{expert}.{after}", (expert, index * rows, *(0,) * len(shape[2:])), (rows, *shape[2:]))
        for expert in range(shape[0])
        for index, (before, after) in enumerate(keys)
    ]


class StoredLayout:
    """Maps the model's tensors to stored ones by names and shapes alone, and refuses those that do not fit."""

    def __init__(self, model: nn.Module, stored: Mapping[str, Shape], folder: object) -> None:
        self.model, self._stored, self._folder = model, stored, folder
        self._prefix = f"{getattr(model, 'base_model_prefix', '')}."
        self._shapes = {name: tuple(tensor.shape) for name, tensor in _loadable_tensors(model).items()}
        self.sources: dict[str, list[Piece] | Conversion] = {}
        self.has_rules = _has_rules(model)
        if self.has_rules:
            self._follow_transformers()
        taken = {key for source in self.sources.values() for key in _keys_of(source)}
        for name, shape in self._shapes.items():
            if name not in self.sources and (pieces := self._by_usual_names(name, shape, taken)):
                self._add(name, pieces)
                taken.update(_keys_of(pieces))
        self.unread = [key for key in stored if key not in taken]
        saved, optional = model.state_dict().keys(), self._ignored("missing")
        self.missing = [
            names[0]
            for names in tensor_names(model).values()
            if names[0] in saved and not any(name in self.sources or optional(name) for name in names)
        ]

    def keys(self, name: str) -> list[str]:
        """The stored tensors that the model's `name` is made from."""
        return _keys_of(self.sources[name])

    def spellings(self, name: str) -> Iterator[str]:
        """A base model's file lacks the prefix that a model with a head has, and Mixtral's blocks were renamed."""
        for spelling in (name, name.removeprefix(self._prefix), self._prefix + name):
            yield from (spelling, spelling.replace(".mlp.", ".block_sparse_moe."))

    def unexpected(self) -> list[str]:
        """The unread tensors, but for those that the model is known to do without."""
        is_known = self._ignored("unexpected")
        return [key for key in self.unread if not (is_known(key) or key.endswith("rotary_emb.inv_freq"))]

    def _ignored(self, kind: str) -> Callable[[str], bool]:
        patterns: Iterable[str] = getattr(self.model, f"_keys_to_ignore_on_load_{kind}", None) or ()
        return lambda name: any(re.search(pattern, name) for pattern in patterns)

    def _follow_transformers(self) -> None:
        require_version(sys.modules["transformers"], "finding a model's stored weights")
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, rename_source_key

        rules, conversions = get_model_conversion_mapping(self.model), dict[str, Conversion]()
        renamings = [rule for rule in rules if not isinstance(rule, WeightConverter)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for key in sorted(self._stored, key=_natural_order):
            name, pattern = rename_source_key(key, renamings, converters, self._prefix[:-1], self._shapes)
            if name not in self._shapes:
                name, pattern = key, None
            if pattern is not None:
                if name not in conversions:
                    conversions[name] = Conversion(by_pattern[pattern], self.model, name)
                conversions[name].keys_by_pattern.setdefault(pattern, []).append(key)
            elif name in self._shapes:
                self._add(name, [self._whole(key, name)])
        for name, conversion in conversions.items():
            self._add_conversion(name, conversion)

    def _add_conversion(self, name: str, conversion: Conversion) -> None:
        """Tensors that are only stacked or joined become pieces, so that a rank need not read all of them."""
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in conversion.converter.operations]
        if steps == [("Force16BytesAlignment", None)]:  # a mere copy, of gpt-oss's experts in transformers 5.1
            return self._add(name, [self._whole(conversion.keys[0], name)])
        if steps in _STACKING and all(conversion.keys_by_pattern.values()):
            ends = [re.fullmatch(r"(.*)\.[0-9]+\.(.*)", keys[0]) for keys in conversion.keys_by_pattern.values()]
            pieces = _expert_pieces([(end[1], end[2]) for end in ends if end], self._shapes[name])
            if surplus := sorted(set(conversion.keys) - set(_keys_of(pieces))):
                raise CheckpointError(f"{self._folder} has {surplus[0]}, an expert that the model lacks. {_REBUILD}")
            return self._add(name, pieces)
        try:
            results = conversion.apply(lambda key: torch.empty(self._stored[key], device="meta"))
        except Exception as error:  # torch's, for tensors that do not fit together
            raise CheckpointError(
                f"{name} cannot be made from {conversion.keys[0]} in {self._folder}: {error}. {_REBUILD}"
            ) from error
        for result, tensor in results.items():
            if self._shapes.get(result) != tensor.shape:
                raise CheckpointError(
                    f"{conversion.keys[0]} in {self._folder} gives a {result} of shape {list(tensor.shape)}, which the "
                    f"model does not have. {_REBUILD}"
                )
            conversion.names.append(result)
            self._add(result, self._joined_rows(conversion.keys) if steps == [("Concatenate", 0)] else conversion)

    def _whole(self, key: str, name: str) -> Piece:
        return Piece(key, (0,) * len(self._shapes[name]), self._shapes[name])

    def _joined_rows(self, keys: Sequence[str]) -> list[Piece]:
        pieces, row = [], 0
        for key in keys:
            shape = self._stored[key]
            pieces.append(Piece(key, (row, *(0,) * len(shape[1:])), shape))
            row += shape[0]
        return pieces

    def _by_usual_names(self, name: str, shape: Shape, taken: set[str]) -> list[Piece]:
        for spelling in self.spellings(name):
            module, _, stack = spelling.rpartition(".")
            layouts = EXPERT_PARTS.get(stack, ()) if len(shape) == 3 else ()
            by_expert = (_expert_pieces([(module, f"{part}.weight") for part in parts], shape) for parts in layouts)
            for pieces in ([self._whole(spelling, name)], *by_expert):
                if any(piece.key in self._stored and piece.key not in taken for piece in pieces):
                    return pieces
        return []

    def _add(self, name: str, source: list[Piece] | Conversion) -> None:
        if name in self.sources:
            first, second = _keys_of(self.sources[name])[0], _keys_of(source)[0]
            raise CheckpointError(f"{self._folder} holds {name} twice, as {first} and {second}. Remove the stale one.")
        for piece in source if isinstance(source, list) else ():
            if (stored := self._stored.get(piece.key)) != piece.shape:
                found = "lacks it" if stored is None else f"has {list(stored)}"
                raise CheckpointError(
                    f"the model needs {piece.key} of shape {list(piece.shape)}, and {self._folder} {found}. {_REBUILD}"
                )
        self.sources[name] = source


def _loadable_tensors(model: nn.Module) -> dict[str, Tensor]:
    """transformers computes the buffers that it does not save, such as RoPE's frequencies, even if a file has them."""
    saved = model.state_dict().keys()
    return {
        name: tensor
        for tensor, names in tensor_names(model).items()
        for name in names
        if name in saved or not type(model.get_submodule(name.rpartition(".")[0])).__module__.startswith("transformers")
    }
