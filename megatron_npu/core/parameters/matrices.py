"""Where the logical matrices of a weight lie in this rank's memory, as its sharding record tells."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from megatron_npu.core.parameters.sharding import QUERY, Bands, Box, Sharding, global_name, sharding_of
from megatron_npu.errors import ConfigError


@dataclasses.dataclass(frozen=True)
class Shards:
    """This rank's equal shares of matrices of one `shape`: of a single matrix, or of one for each of several experts.

    Each of the `parts` is a view [matrices, repeats, rows, columns]. Together they hold each of a share's rows once,
    though not in order.
    """

    shape: tuple[int, int]
    parts: tuple[Tensor, ...]

    def __len__(self) -> int:
        return len(self.parts[0])

    def __getitem__(self, matrices: slice) -> "Shards":
        return Shards(self.shape, tuple(part[matrices] for part in self.parts))

    @property
    def local_shape(self) -> tuple[int, int]:
        return sum(part.shape[1] * part.shape[2] for part in self.parts), self.parts[0].shape[3]

    def paired_with(self, stacked: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each part, and its place in a tensor [matrices, *local_shape]."""
        places = stacked.split([part.shape[1] * part.shape[2] for part in self.parts], 1)
        return ((part, place.unflatten(1, part.shape[1:3])) for part, place in zip(self.parts, places, strict=True))


@dataclasses.dataclass(frozen=True)
class MatrixWeight:
    """A logical tensor that consists of matrices. Most are one parameter; --mla-mm-split makes some two."""

    name: str
    params: list[Parameter]

    @property
    def record(self) -> Sharding:
        return sharding_of(self.params[0])

    @property
    def count(self) -> int:
        """The number of local experts in the weight, which follow each other in memory. 1 for a dense weight."""
        return self.record.boxes[0].shape[0] if self.record.is_stacked else 1

    def gradient_shards(self, splits_qkv: bool) -> list[Shards]:
        """Views of `main_grad`, for each matrix of the tensor."""
        record, (rows, columns) = self.record, self.record.global_shape[-2:]
        bands = record.matrices
        if bands is None or (not splits_qkv and QUERY in dict(bands)):
            bands = (("whole", rows),)
        repeats, found = rows // sum(size for _, size in bands), []
        for matrix in dict(bands):
            shape = repeats * sum(size for name, size in bands if name == matrix), columns
            shards = Shards(shape, tuple(view for param in self.params for view in self._views(param, bands, matrix)))
            ranks = record.tensor_group.size if record.is_split else 1
            local = shards.local_shape if shards.parts else (0, 0)
            if shape not in ((local[0] * ranks, local[1]), (local[0], local[1] * ranks)):
                raise self._unsuitable(
                    f"this rank has {local} of a matrix {shape}, and not one of {ranks} equal shares"
                )
            found.append(shards)
        return found

    def _views(self, param: Parameter, bands: Bands, matrix: str) -> Iterator[Tensor]:
        boxes = _joined_columns(sharding_of(param).boxes)
        each, (row_step, column_step) = param.numel() // self.count, boxes[0].stride[-2:]
        if self.count > 1 and any((box.shape[0], box.stride[0]) != (self.count, each) for box in boxes):
            raise self._unsuitable("its experts do not follow each other in memory")
        runs: list[list[int]] = []  # where rows start in memory, and how many follow each other there
        for box in boxes:
            for first, rows in _rows_of(matrix, bands, box.offset[-2], box.shape[-2]):
                start = box.start + first * row_step
                if runs and start == runs[-1][0] + runs[-1][1] * row_step:
                    runs[-1][1] += rows
                else:
                    runs.append([start, rows])
        steps = {after[0] - before[0] for before, after in itertools.pairwise(runs)}
        is_regular = len(steps) == 1 == len({rows for _, rows in runs}) and min(steps) > 0
        repeats, step = (len(runs), min(steps)) if is_regular else (1, 1)
        for start, rows in runs[:1] if is_regular else runs:
            box = Box(start, (self.count, repeats, rows, boxes[0].shape[-1]), (each, step, row_step, column_step), ())
            yield box.view(param.main_grad)  # type: ignore[attr-defined]

    def _unsuitable(self, why: str) -> ConfigError:
        return ConfigError(
            f"Muon cannot join the matrices of {self.name}: {why}; correct its sharding record, or leave it to AdamW "
            "with `matrices=()` there"
        )


def _joined_columns(boxes: Sequence[Box]) -> list[Box]:
    """Boxes of the same rows that lie side by side in memory, as one."""
    joined = [boxes[0]]
    for box in boxes[1:]:
        last = joined[-1]
        if box.region[:-1] == last.region[:-1] and box.start == last.start + last.shape[-1] * last.stride[-1]:
            joined[-1] = dataclasses.replace(last, shape=(*last.shape[:-1], last.shape[-1] + box.shape[-1]))
        else:
            joined.append(box)
    return joined


def _rows_of(matrix: str, bands: Bands, first: int, count: int) -> Iterator[tuple[int, int]]:
    """Among `count` rows from `first`, each run of the matrix: its distance from `first`, and its length."""
    row = first - first % sum(size for _, size in bands)
    for name, size in itertools.cycle(bands):
        start, stop = max(row, first), min(row + size, first + count)
        if name == matrix and start < stop:
            yield start - first, stop - start
        if (row := row + size) >= first + count:
            return


def matrix_weights(model: Module) -> list[MatrixWeight]:
    """All trained weights that are matrices, or stacks of experts' matrices, except embeddings and the head."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    found: dict[tuple[str, tuple[int, ...]], MatrixWeight] = {}
    for local_name, param in model.named_parameters():
        record = sharding_of(param)
        is_table = record.is_vocabulary or param in tables or getattr(param, "is_embedding_or_output_parameter", False)
        has_matrices = len(record.global_shape) - record.is_stacked == 2 and record.matrices != ()
        if param.requires_grad and has_matrices and not is_table and param.numel():
            name, first_expert = global_name(model, local_name), record.boxes[0].offset[:-2]
            found.setdefault((name, first_expert), MatrixWeight(name, [])).params.append(param)
    return list(found.values())
