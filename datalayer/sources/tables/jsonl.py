"""JSON Lines: one object on each line."""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from datalayer.base.arrays import Bytes
from datalayer.base.errors import DataError
from datalayer.base.jit import kernel
from datalayer.sources.lines import Lines, read_lines
from datalayer.sources.reader import Block, Column, Mark, not_int32
from datalayer.sources.tables.columns import TableReader, from_arrow, leaves, position
from datalayer.tokenizers.ragged import Ids, Offsets

MAX_NESTING = 100

_QUOTE, _BACKSLASH, _OPEN, _CLOSE, _SPACE = b'"\\{} '
_BLANK, _OBJECT, _OTHER, _TOO_DEEP = range(4)

# The keys that lead to each side's value, and whether that value is text.
_Layout = list[tuple[tuple[str, ...], bool]]


@dataclasses.dataclass(frozen=True)
class JsonReader(TableReader):
    """Reads JSON Lines. The first object says which keys there are, and what they hold."""

    def blocks(self, start: Mark, stop: Mark | None) -> Iterator[Block]:
        layout = self._layout()
        for lines in read_lines(self.files[0], self.encoding, start, stop):
            yield Block(lines.end, functools.partial(self._parse, lines, layout))

    def _layout(self) -> _Layout:
        for lines in read_lines(self.files[0], self.encoding, Mark()):
            for line in _rows(lines)[:1]:
                row = _load(lines, line)
                paths = list(leaves(row.items(), lambda v: isinstance(v, dict) and v.items()))
                present = [".".join(path) for path in paths]
                chosen = [paths[position(name, present, lines.place(line))] for name in self.names]
                return [(path, isinstance(_find(row, path), str)) for path in chosen]
        return []

    def _parse(self, lines: Lines, layout: _Layout) -> list[Column]:
        import pyarrow as pa
        import pyarrow.json

        view, rows = lines.view(), _rows(lines)
        if not len(rows):
            return [Ids.of([]) for _ in self.names]
        kinds = [(path, pa.string() if text else pa.list_(pa.int64())) for path, text in layout]
        parsing = pyarrow.json.ParseOptions(pa.schema(_fields(kinds)), False, "ignore")
        try:
            reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(view) + 1)
            table = pyarrow.json.read_json(pa.BufferReader(view), reading, parsing)
            if len(table) != len(rows):
                raise pa.ArrowInvalid("the lines do not hold one object each")
        except pa.ArrowInvalid as error:
            for line in rows:
                _check(lines, line, layout)
            cause, _, row = str(error).partition(" in row ")
            line = rows[min(int(row), len(rows) - 1) if row.isdigit() else 0]
            raise DataError(f"{lines.place(line)}: {cause}. Mend or remove the row.") from error
        (batch,) = table.combine_chunks().to_batches()
        return [
            from_arrow(batch, path, tokenized, lambda row: lines.place(rows[row]))
            for (path, _), tokenized in zip(layout, self.tokenized, strict=True)
        ]


def _fields(kinds: Sequence[tuple[tuple[str, ...], Any]]) -> list[tuple[str, Any]]:
    """The Arrow fields that hold a value of each kind at its path."""
    import pyarrow as pa

    fields = []
    for name in dict.fromkeys(path[0] for path, _ in kinds):
        inner = [(path[1:], kind) for path, kind in kinds if path[0] == name]
        fields.append((name, pa.struct(_fields(inner)) if inner[0][0] else inner[0][1]))
    return fields


def _rows(lines: Lines) -> Offsets:
    """The lines that are not blank."""
    kinds = np.empty(lines.size, np.uint8)
    _classify(np.frombuffer(lines.data, np.uint8), lines.bounds, kinds)
    for line in np.flatnonzero(kinds > _OBJECT)[:1]:
        if kinds[line] == _TOO_DEEP:
            raise DataError(
                f"{lines.place(line)}: the JSON is nested more than {MAX_NESTING} deep, which is "
                "the limit. Flatten it."
            )
        raise _not_an_object(lines, line, "it does not start with {")
    return np.flatnonzero(kinds)


@kernel
def _classify(data: Bytes, bounds: Offsets, kinds: Bytes) -> None:
    """Sorts out lines that no parser should be given. '[' and ']' differ from braces in one bit."""
    for line in range(len(kinds)):
        at, stop, depth = bounds[line], bounds[line + 1], 0
        while at < stop and data[at] <= _SPACE:
            at += 1
        kinds[line] = _BLANK if at == stop else _OBJECT if data[at] == _OPEN else _OTHER
        while at < stop:
            byte = data[at]
            at += 1
            depth += int(byte | 32 == _OPEN) - int(byte | 32 == _CLOSE)
            if depth > MAX_NESTING:
                kinds[line] = _TOO_DEEP
            if byte == _QUOTE:
                while at < stop and data[np.uint64(at)] != _QUOTE:
                    if data[np.uint64(at)] == _BACKSLASH:
                        at += 1
                    at += 1
                at += 1


def _not_an_object(lines: Lines, line: int, cause: str) -> DataError:
    head = lines.data[lines.bounds[line] : lines.bounds[line + 1]][:40].decode(errors="replace")
    return DataError(
        f"{lines.place(line)}: {head.strip()!r} is not a JSON object on one line ({cause}). JSON "
        "Lines has one object on each line; `jq -c '.[]'` turns a JSON array into that."
    )


def _load(lines: Lines, line: int) -> dict[str, Any]:
    text = bytes(lines.cut(line)[1].cut(1)[0].view())
    try:
        return json.loads(text.decode())
    except ValueError as error:
        raise _not_an_object(lines, line, getattr(error, "msg", str(error))) from error


def _find(value: Any, path: Sequence[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _check(lines: Lines, line: int, layout: _Layout) -> None:
    """Raises what is wrong with a line, if anything is. Arrow does not give the value."""
    row, place = _load(lines, line), lines.place(line)
    for path, text in layout:
        value, name = _find(row, path), ".".join(path)
        if text and isinstance(value, str):
            if value.encode(errors="ignore").decode() != value:
                raise DataError(f"{place}: {name!r} holds half a surrogate pair. Remove it.")
        elif not text and isinstance(value, list) and all(type(item) is int for item in value):
            for item in value:
                if not -(2**31) <= item < 2**31:
                    raise not_int32(place, item, name)
        else:
            raise DataError(
                f"{place}: {name!r} is {json.dumps(value)[:60]}, but it must be text in every row, "
                "or a list of whole numbers in every row. Mend or remove the row, or choose "
                "another key with source= or target=."
            )
