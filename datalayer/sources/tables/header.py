"""Works out, from the first lines of a CSV or TSV file, its delimiter and where its columns are."""

import collections
import csv
import dataclasses
import logging
import re
from collections.abc import Sequence

from datalayer.base.errors import DataError
from datalayer.sources.tables.columns import Name, position, positions

# How many lines are looked at, and how many may come before the header.
HEAD_LINES = 200
_TITLE_LINES = 20
_DELIMITERS = ",;\t|"


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to read the rows.

    Attributes:
        delimiter: What separates fields.
        quoted: Whether a field may be in quotes. In TSV a quote is text.
        width: The number of fields in each row.
        columns: The field of each side.
        skip: The number of lines before the first row.
    """

    delimiter: str
    quoted: bool
    width: int
    columns: tuple[int, ...]
    skip: int = 0


def find_layout(
    name: str, head: list[str], names: Sequence[Name], tsv: bool, delimiter: str | None
) -> Layout:
    """The layout of the file `name`, which starts with the lines `head`."""
    delimiters = list(dict.fromkeys(delimiter or ("\t" if tsv else "") + _DELIMITERS))
    numbers = [column for column in names if isinstance(column, int)]
    if len(numbers) == len(names):
        return _without_header(name, head, numbers, tsv, delimiters)
    # Of the lines that could be the header, the first with all the names, or else the likeliest.
    choices = [
        (line, mark, _fields(text, mark))
        for line, text in enumerate(head[: _TITLE_LINES + 1])
        for mark in delimiters
    ]
    line, mark, fields = max(choices, key=lambda choice: _fit(names, *choice))
    if "\r" in head[0] and not all(positions(column, fields) for column in names):
        raise DataError(f"{name}, line 1: a CR ends a line. Save the file with LF or CRLF.")
    columns = tuple(position(column, fields, f"{name}, line {line + 1}") for column in names)
    if any(text.strip(_DELIMITERS + " ") for text in head[:line]):
        logging.getLogger("datalayer").info("%s: the header is on line %d.", name, line + 1)
    quoted = not (tsv and mark == "\t") or head[line].startswith('"')
    return Layout(mark, quoted, len(fields), columns, line + 1)


def _fit(names: Sequence[Name], line: int, mark: str, fields: list[str]) -> tuple[int, bool, int]:
    found = sum(bool(positions(name, fields)) for name in names)
    return found, found == len(names) or sum(map(bool, fields)) > 1, -line


def _fields(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _without_header(
    name: str, head: list[str], columns: Sequence[int], tsv: bool, delimiters: list[str]
) -> Layout:
    """Picks the delimiter that gives every row the same number of fields, and enough of them."""
    widths = {mark: _widths(head, mark, not (tsv and mark == "\t")) for mark in delimiters}
    usual = {mark: counts.most_common(1)[0][0] for mark, counts in widths.items()}
    enough = [mark for mark in delimiters if usual[mark] > max(columns)]
    even = [mark for mark in enough if len(widths[mark]) == 1 and usual[mark] > 1]
    if not enough:
        raise DataError(
            f"{name}: there is no column {max(columns)}, since the rows have "
            f"{max(usual.values())}, counted from 0. Pass delimiter= if they have more, or "
            "target=None for one side."
        )
    if tsv and enough[0] == "\t":
        even = ["\t"]
    if len(even) > 1:
        raise DataError(f"{name}: the delimiter could be any of {even}. Name it with delimiter=.")
    mark = (even or enough)[0]
    return Layout(mark, not (tsv and mark == "\t"), usual[mark], tuple(columns))


def _widths(head: list[str], delimiter: str, quoted: bool) -> collections.Counter[int]:
    """How many of the first rows have each number of fields."""
    if quoted:
        # With a letter for each field, no delimiter or line end is left inside quotes.
        field = f'"[^"]*+(?:""[^"]*+)*+"|[^\\n{re.escape(delimiter)}]+'
        head = re.sub(field, lambda m: m[0].strip()[:1] and "x", "\n".join(head)).split("\n")
    rows = [line.split(delimiter) for line in head[: HEAD_LINES // 2]]
    return collections.Counter([len(row) for row in rows if "".join(row).strip()] or [1])
