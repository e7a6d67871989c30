"""Parquet."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from datalayer.base.errors import DataError
from datalayer.sources.files import is_remote, opened
from datalayer.sources.reader import Block, Column, Mark
from datalayer.sources.streams import CHUNK_BYTES
from datalayer.sources.tables.columns import TableReader, from_arrow, leaves, position


@dataclasses.dataclass(frozen=True)
class ParquetReader(TableReader):
    """Reads only the wanted columns. The offset of a mark is the number of a row group."""

    def seekable(self) -> bool:
        return True

    def marks(self) -> Iterator[Mark]:
        with self._opened() as file:
            return iter(_group_marks(file.metadata)[1:])

    def blocks(self, start: Mark, stop: Mark | None) -> Iterator[Block]:
        import pyarrow as pa

        with self._opened() as file:
            fields = [(field.name, field.type) for field in file.schema_arrow]
            paths = list(
                leaves(fields, lambda t: pa.types.is_struct(t) and [(f.name, f.type) for f in t])
            )
            present = [".".join(path) for path in paths]
            found = [position(name, present, self.files[0]) for name in self.names]
            chosen, wanted = [paths[n] for n in found], [*{present[n]: None for n in found}]
            marks = _group_marks(file.metadata)
            for group in range(start.offsets[0], stop.offsets[0] if stop else len(marks) - 1):
                before, after = marks[group : group + 2]
                rows, number = after.number - before.number, before.number
                size = CHUNK_BYTES * rows // (file.metadata.row_group(group).total_byte_size + 1)
                for batch in file.iter_batches(min(size + 1, 8192), [group], wanted, False):
                    parse = functools.partial(self._parse, batch, chosen, number)
                    number += len(batch)
                    done = (
                        before.done + (after.done - before.done) * (number - before.number) // rows
                    )
                    yield Block(Mark(done, number), parse)

    def _parse(self, batch: Any, paths: Sequence[tuple[str, ...]], before: int) -> list[Column]:
        def place(row: int) -> str:
            return f"{self.files[0]}, row {before + row + 1}"

        sides = zip(paths, self.tokenized, strict=True)
        return [from_arrow(batch, path, tokenized, place) for path, tokenized in sides]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        import pyarrow as pa
        from pyarrow import parquet

        name = self.files[0]
        with opened(name) as stored:
            try:
                yield parquet.ParquetFile(
                    stored if is_remote(name) else pa.OSFile(name),
                    buffer_size=CHUNK_BYTES,
                    pre_buffer=False,
                    page_checksum_verification=True,
                )
            except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
                if isinstance(error, OSError) and error.errno:
                    raise
                raise DataError(
                    f"{name} is damaged or is not Parquet ({str(error).strip()}). Copy or write "
                    "the file again."
                ) from error


def _group_marks(metadata: Any) -> list[Mark]:
    """The start of each row group, and the end."""
    marks = [Mark()]
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        size = sum(group.column(n).total_compressed_size for n in range(group.num_columns))
        marks.append(Mark(marks[-1].done + size, marks[-1].number + group.num_rows, (number + 1,)))
    return marks
