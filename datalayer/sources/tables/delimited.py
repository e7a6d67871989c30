"""CSV and TSV. Every field is text as it stands, and without a tokenizer it must spell ids."""

import dataclasses
import functools
import logging
import re
from collections.abc import Iterator

import numpy as np

from datalayer.base.arrays import Bytes
from datalayer.base.errors import DataError
from datalayer.base.jit import kernel
from datalayer.sources.lines import MAX_LINE_BYTES, Lines, read_lines
from datalayer.sources.reader import Block, Column, Mark, needs_tokenizer, not_int32
from datalayer.sources.tables.columns import Name, Place, TableReader, from_arrow
from datalayer.sources.tables.header import HEAD_LINES, Layout, find_layout
from datalayer.tokenizers.ragged import Ids, Offsets, Texts

_QUOTE, _LF, _CR, _SPACE = b'"\n\r '
_INSIDE, _AFTER_QUOTE, _BEFORE_QUOTE, _LONE_CR = 0, -1, -2, -3
_AS_TEXT = 'Put the whole field in quotes, with "" for each quote inside it'
_FAULTS = {
    _AFTER_QUOTE: f"text follows a field's closing quote. {_AS_TEXT}",
    _BEFORE_QUOTE: f"a space comes before a field's opening quote. Remove it. Or: {_AS_TEXT}",
    _LONE_CR: "a CR stands outside quotes. Save the file with LF or CRLF line ends",
}
_IDS = re.compile(rb"\s*+\[?+(?:[\s,]*+-?[0-9]{1,30}+(?![0-9-]))*+\s*+\]?+\s*+")
_QUOTED_AS_CSV = re.compile(r'(^|\t)"[^"\t]*+(""[^"\t]*+)++"(\t|$)')
_NOT_DIGITS = bytes.maketrans(b"[],", b"   ")


@dataclasses.dataclass(frozen=True)
class DelimitedReader(TableReader):
    """Reads CSV, or TSV if `tsv`. The delimiter is found from the file unless it is given."""

    tsv: bool
    delimiter: str | None

    def blocks(self, start: Mark, stop: Mark | None) -> Iterator[Block]:
        name = self.files[0]
        head: list[str] = []
        for lines in read_lines(name, self.encoding, Mark()):
            head += lines.cut(min(lines.size, HEAD_LINES))[0].texts().strings()
            if len(head) >= HEAD_LINES or lines.end.offsets[0] > 4 << 20:
                break
        if not any(line.strip() for line in head):
            return
        layout = find_layout(name, head, self.names, self.tsv, self.delimiter)
        if not (layout.quoted or start.number) and any(map(_QUOTED_AS_CSV.search, head)):
            logging.getLogger("datalayer").warning(
                '%s has fields quoted as in CSV, but in TSV quotes are text. Pass format="csv" if '
                "they are not meant to be.",
                name,
            )
        body = (
            lines.cut(min(max(layout.skip - lines.number, 0), lines.size))[1]
            for lines in read_lines(name, self.encoding, start, stop)
        )
        for lines, widths in _whole_rows(body, layout):
            yield Block(lines.end, functools.partial(self._parse, lines, widths, layout))

    def _parse(self, lines: Lines, widths: Offsets, layout: Layout) -> list[Column]:
        texts, rows = lines.texts(), np.flatnonzero(widths == layout.width)
        for line in np.flatnonzero((widths != layout.width) & (widths != _INSIDE)).tolist():
            text = texts.data[texts.starts[line] : texts.stops[line]].decode()
            if text.strip(layout.delimiter + " \t"):
                raise DataError(
                    f"{lines.place(line)}: the row has {widths[line]} fields, not {layout.width}, "
                    f"with {layout.delimiter!r} as the delimiter: {text[:60]!r}. Mend or remove it."
                )
        if not len(rows):
            return [Ids.of([]) for _ in self.names]

        def place(row: int) -> str:
            return lines.place(rows[row])

        read = (
            _quoted_fields(lines, layout) if layout.quoted else _plain_fields(texts, rows, layout)
        )
        return [
            column if tokenized else _ids(column, name, place)
            for column, name, tokenized in zip(read, self.names, self.tokenized, strict=True)
        ]


def _whole_rows(blocks: Iterator[Lines], layout: Layout) -> Iterator[tuple[Lines, Offsets]]:
    """Blocks that end between rows, with the number of fields of the row that each line starts."""
    held = None
    for lines in blocks:
        lines = held.joined(lines) if held else lines
        widths = np.zeros(lines.size, np.int64)
        data_array = np.frombuffer(lines.data, np.uint8)
        count = _count_fields(
            data_array, lines.bounds, ord(layout.delimiter), layout.quoted, widths
        )
        whole, rest = lines.cut(count)
        if count:
            yield whole, widths[:count]
        held = rest if rest.size else None
        if held and widths[count]:
            raise DataError(f"{held.place(0)}: {_FAULTS[widths[count]]}.")
        if held and held.bounds[-1] - held.bounds[0] > MAX_LINE_BYTES:
            break
    if held:
        raise DataError(
            f"{held.place(0)}: a quote is not closed by the end of the file, or within the limit "
            f"of {MAX_LINE_BYTES >> 20} MiB. {_AS_TEXT}."
        )


@kernel
def _count_fields(
    data: Bytes, bounds: Offsets, delimiter: int, quoted: bool, widths: Offsets
) -> int:
    """Checks the quoting, which Arrow would mend in silence, and returns the lines in whole rows.

    Sets the width of each row at its first line, or a fault at the row that it stops at.
    """
    row, fields, inside, began, closed, spaces = 0, 1, False, False, False, False
    for line in range(len(widths)):
        stop = bounds[line + 1] - 1
        stop -= stop > bounds[line] and data[stop - 1] == _CR
        for at in range(np.uint64(bounds[line]), np.uint64(stop)):
            byte = data[at]
            if inside:
                if byte == _QUOTE:
                    inside, closed = False, True
            elif byte == delimiter:
                fields, began, closed, spaces = fields + 1, False, False, False
            elif quoted:
                if byte == _QUOTE and not began and not spaces:
                    inside = True
                elif byte == _CR or (closed and byte != _SPACE) or (byte == _QUOTE and not began):
                    widths[row] = (
                        _LONE_CR if byte == _CR else _AFTER_QUOTE if closed else _BEFORE_QUOTE
                    )
                    return row
                elif byte == _SPACE:
                    spaces = True
                else:
                    began = True
        if not inside:
            widths[row] = fields
            row, fields, began, closed, spaces = line + 1, 1, False, False, False
    return row


def _plain_fields(lines: Texts, rows: Offsets, layout: Layout) -> list[Texts]:
    """Cuts the lines at each delimiter. Arrow would end a line at a CR too."""
    marks = np.flatnonzero(np.frombuffer(lines.data, np.uint8) == ord(layout.delimiter))
    starts, stops = lines.starts[rows], lines.stops[rows]
    first = np.searchsorted(marks, starts)
    return [
        Texts(
            lines.data,
            marks[first + column - 1] + 1 if column else starts,
            marks[first + column] if column + 1 < layout.width else stops,
        )
        for column in layout.columns
    ]


def _quoted_fields(lines: Lines, layout: Layout) -> list[Texts]:
    import pyarrow as pa
    from pyarrow import csv

    names = [str(column) for column in range(layout.width)]
    wanted = [names[column] for column in layout.columns]
    # A first line to skip keeps Arrow from taking a row's U+FEFF for a byte order mark.
    view = b"-\n" + memoryview(lines.data)[lines.bounds[0] : lines.bounds[-1]]
    table = csv.read_csv(
        pa.BufferReader(view),
        csv.ReadOptions(
            column_names=names, skip_rows=1, use_threads=False, block_size=len(view) + 1
        ),
        csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=layout.width > 1,
            invalid_row_handler=lambda row: "skip",  # Only blank ones are left.
        ),
        csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.large_binary()), include_columns=[*{*wanted}]
        ),
    )
    (batch,) = table.combine_chunks().to_batches()
    columns = [from_arrow(batch, [name], True, lines.place) for name in wanted]
    return [column for column in columns if isinstance(column, Texts)]


def _ids(column: Texts, name: Name, place: Place) -> Ids:
    """The ids in fields such as "5 6 1" or "[5, 6, 1]"."""
    lists = []
    for row, field in enumerate(column.split()):
        if not _IDS.fullmatch(field):
            raise needs_tokenizer(place(row), name, field.decode())
        ids = list(map(int, field.translate(_NOT_DIGITS).split()))
        if ids and not -(2**31) <= min(ids) <= max(ids) < 2**31:
            raise not_int32(place(row), max(ids, key=abs), name)
        lists.append(ids)
    return Ids.of(lists)
