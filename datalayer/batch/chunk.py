"""Many batches in two flat buffers, which is how they are made and how they are handed over."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from datalayer.base.arrays import Integers
from datalayer.batch.padding import Batch
from datalayer.plan.geometry import Geometry

Specs = dict[str, tuple[tuple[int | None, ...], np.dtype[Any]]]

# TensorFlow shares the memory of an array that starts at such an address, and copies any other.
_ALIGNMENT = 64


class Field(NamedTuple):
    """One array of a batch. `columns` is a column of the table of shapes, or None if it is 1-D."""

    key: str
    columns: int | None


def fields_of(names: Sequence[str], packed: bool) -> list[Field]:
    """Each side's ids and lengths and, if packed, segment ids and positions. `index` is last.

    The columns of the table of shapes are: rows, the width of each side, and segments.
    """
    fields = []
    for side, name in enumerate(names, 1):
        fields += [Field(name, side), Field(f"{name}_length", None)]
        if packed:
            fields += [Field(f"{name}_segment_ids", side), Field(f"{name}_positions", side)]
    return [*fields, Field("index", len(names) + 1 if packed else None)]


def specs_of(fields: Sequence[Field], geometry: Geometry) -> Specs:
    """The shape, with None for what varies, and the dtype of each field."""
    sizes: list[int | None] = [None] * 3
    if (shapes := geometry.fixed_shapes()) is not None:
        sizes = [int(column[0]) if len(set(column)) == 1 else None for column in shapes.T]
    sizes.append(geometry.segments)
    return {
        key: (
            (sizes[0],) if columns is None else (sizes[0], sizes[columns]),
            np.dtype(np.int64 if key == "index" else np.int32),
        )
        for key, columns in fields
    }


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive batches. No buffer is ever used again, so users may keep or change any batch.

    Attributes:
        values: Every field but `index`.
        index: That field.
        shapes: For each batch: rows, the width of each side, and segments.
        starts: Where each field of each batch starts in its buffer.
        sizes: How many numbers it has.
        seeds: The random seed of each batch.
    """

    fields: Sequence[Field]
    values: NDArray[np.int32]
    index: Integers
    shapes: Integers
    starts: Integers
    sizes: Integers
    seeds: Integers

    @classmethod
    def empty(cls, fields: Sequence[Field], shapes: Integers, seeds: Integers) -> "Chunk":
        """Room for batches of `shapes`, with every array aligned."""
        widths = np.column_stack([shapes, np.ones(len(shapes), np.int64)])
        sizes = shapes[:, :1] * widths[:, [-1 if c is None else c for _, c in fields]]
        sizes = np.ascontiguousarray(sizes)
        rooms = sizes + -sizes % (_ALIGNMENT // 4)
        starts, buffers = np.empty_like(sizes), []
        for part, dtype in ((slice(-1), np.int32), (slice(-1, None), np.int64)):
            ends = rooms[:, part].cumsum()
            starts[:, part] = ends.reshape(len(sizes), -1) - rooms[:, part]
            buffers.append(aligned_empty(ends[-1], dtype))
        values, index = buffers
        return cls(fields, values, index, shapes, starts, sizes, seeds)

    def __iter__(self) -> Iterator[Batch]:
        buffers = [self.values] * (len(self.fields) - 1) + [self.index]
        tables = self.starts.tolist(), (self.starts + self.sizes).tolist(), self.shapes.tolist()
        for starts, stops, shape in zip(*tables, strict=True):
            batch = {}
            for (key, columns), buffer, start, stop in zip(
                self.fields, buffers, starts, stops, strict=True
            ):
                array = buffer[start:stop]
                batch[key] = array if columns is None else array.reshape(shape[0], shape[columns])
            yield batch


def aligned_empty(size: int, dtype: Any) -> NDArray[Any]:
    """An array that TensorFlow can use without a copy."""
    room = np.empty(size + _ALIGNMENT, dtype)
    skip = -room.ctypes.data % _ALIGNMENT // room.itemsize
    return room[skip : skip + size]
