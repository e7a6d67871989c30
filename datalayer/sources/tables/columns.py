"""What the table formats share: finding the wanted columns, and taking them from Arrow."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from datalayer.base.errors import DataError, suggest
from datalayer.sources.reader import Column, Reader, needs_tokenizer, not_int32
from datalayer.tokenizers.ragged import Ids, Texts

Name = str | int
Place = Callable[[int], str]

_TEXT_TYPES = re.compile("(large_)?(string|binary)(_view)?")


@dataclasses.dataclass(frozen=True)
class TableReader(Reader):
    """Reads the columns `names` of a table."""

    names: tuple[Name, ...]
    encoding: str

    unit = "row"

    def seekable(self) -> bool:
        return self.encoding == "utf-8" and super().seekable()


def positions(name: Name, present: Sequence[str]) -> list[int]:
    """The columns that `name` can mean. Case and stray spaces count only if they must."""
    if isinstance(name, int):
        return [name] if name < len(present) else []
    exact = [number for number, column in enumerate(present) if column == name]
    return exact or [n for n, column in enumerate(present) if _folded(column) == _folded(name)]


def _folded(name: str) -> list[str]:
    return [" ".join(part.casefold().split()) for part in name.split(".")]


def position(name: Name, present: Sequence[str], place: str) -> int:
    """The one column that `name` means."""
    found = positions(name, present)
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(
            f"{place}: columns {found} are all named {name!r}. Rename them, or pass a number."
        )
    shown = [column[:60] for column in present[:50]]
    raise DataError(
        f"{place}: there is no column {name!r}, only {shown}.{suggest(str(name), shown)} Choose "
        "with source= and target=: names, or numbers from 0 if there is no header. Pass "
        "target=None for one side."
    )


def leaves(fields: Any, children: Callable[[Any], Any]) -> Iterator[tuple[str, ...]]:
    """The path to each value in nested `fields`. `children` gives a value's fields, or None."""
    for name, value in fields:
        inner = children(value)
        paths = leaves(inner, children) if inner else [()]
        yield from ((name, *path) for path in paths)


def array_at(batch: Any, path: Sequence[str]) -> Any:
    """The array at `path` in an Arrow record batch, null wherever a struct above it is."""
    array = batch.column(path[0])
    for field in path[1:]:
        array = array.flatten()[array.type.get_field_index(field)]
    return array


def from_arrow(batch: Any, path: Sequence[str], tokenized: bool, place: Place) -> Column:
    """The text or the ids at `path` in an Arrow record batch."""
    import pyarrow as pa

    array, name = array_at(batch, path), ".".join(path)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.null_count:
        raise DataError(
            f"{place(_first_null(array))}: {name!r} is missing or null. Remove the row, or give "
            'it a value: "" and [] are blank.'
        )
    if _TEXT_TYPES.fullmatch(str(array.type)):
        texts = _texts(array.cast(pa.large_binary()), name, place)
        if not tokenized:
            raise needs_tokenizer(place(0), name, texts.strings()[0])
        return texts
    element = getattr(array.type, "value_type", pa.bool_())
    if not (pa.types.is_integer(element) or pa.types.is_null(element)):
        raise DataError(
            f"{place(0)}: {name!r} holds {array.type}, which is neither text nor a list of ids. "
            "Choose another column with source= or target=."
        )
    return _ids(array, name, place)


def _first_null(array: Any) -> int:
    return int(np.argmax(array.is_null().to_numpy(zero_copy_only=False)))


def _texts(array: Any, name: str, place: Place) -> Texts:
    import pyarrow as pa

    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    contents = data[bounds[0] : bounds[-1]].to_pybytes() if data else b""
    texts = Texts(contents, bounds[:-1] - bounds[0], bounds[1:] - bounds[0])
    try:
        array.view(pa.large_string()).validate(full=True)
    except pa.ArrowInvalid as error:
        row = next(
            n for n, t in enumerate(texts.split()) if t.decode(errors="ignore").encode() != t
        )
        raise DataError(f"{place(row)}: {name!r} is not UTF-8 text. Store it as UTF-8.") from error
    return texts


def _ids(array: Any, name: str, place: Place) -> Ids:
    offsets = np.append(0, np.cumsum(array.value_lengths().to_numpy(), dtype=np.int64))
    flat = array.flatten()  # Unlike `values`, this follows a slice.

    def place_of(value: int) -> str:
        return place(int(np.searchsorted(offsets, value, "right")) - 1)

    if flat.null_count:
        raise DataError(f"{place_of(_first_null(flat))}: {name!r} holds a null id. Remove it.")
    values = flat.to_numpy() if len(flat) else np.empty(0, np.int32)
    narrow = values.astype(np.int32)
    if len(wide := np.flatnonzero(narrow != values)):
        raise not_int32(place_of(wide[0]), values[wide[0]], name)
    return Ids(narrow, offsets)
