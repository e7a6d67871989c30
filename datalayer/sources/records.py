"""Reads a TFRecord file that the index cannot use in place."""

import dataclasses
import functools
import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from datalayer.base.arrays import Bytes
from datalayer.base.errors import DataError
from datalayer.base.jit import kernel
from datalayer.shards import framing
from datalayer.shards.example import BYTES_LIST, INT64_LIST, find_features, key_table
from datalayer.shards.framing import FOOTER_BYTES, HEADER_BYTES
from datalayer.shards.varints import read_ids
from datalayer.sources.files import is_remote
from datalayer.sources.reader import Block, Column, Mark, Reader, Records
from datalayer.sources.streams import Broken, Stream, compression_of, first_bytes, read_head
from datalayer.tokenizers.ragged import Ids, Offsets, Texts

_ZLIB = re.compile(rb"[\x08\x18\x28\x38\x48\x58\x68\x78].", re.DOTALL)


def record_compression(head: bytes) -> str | None:
    """The compression of a TFRecord file. A plain one can start like any, but has a checksum."""
    is_zlib = _ZLIB.match(head) and int.from_bytes(head[:2]) % 31 == 0
    compression = compression_of(head) or ("zlib" if is_zlib else None)
    if compression and _frames(head)[1] == framing.BAD_HEADER:
        return compression
    # A compressed empty file may be shorter than a header.
    return compression if len(head) < HEADER_BYTES and any(head[2:8]) else None


def holds_records(name: str) -> bool:
    """Whether a file, plain or compressed, starts as TFRecord does: with a length under 4 GiB."""
    head = first_bytes(name, record_compression)
    return not head or (head[4:8] == bytes(4) and len(head) >= 8)


def _frames(data: bytes) -> tuple[Offsets, int]:
    """The bounds of the sound records that `data` starts with, and what ended them."""
    bounds = np.empty(len(data) // (HEADER_BYTES + FOOTER_BYTES) + 2, np.int64)
    count, fault = framing.find_records(np.frombuffer(data, np.uint8), 0, bounds)
    return bounds[: count + 1], fault


@dataclasses.dataclass(frozen=True)
class RecordReader(Reader):
    """Reads the features `names` of a TFRecord file."""

    names: tuple[str, ...]

    unit = "record"
    origin = 0

    def seekable(self) -> bool:
        return not (is_remote(self.files[0]) or record_compression(read_head(self.files[0])))

    def blocks(self, start: Mark, stop: Mark | None) -> Iterator[Block]:
        (name,), number, offset = self.files, start.number, start.offsets[0]
        stream = Stream(name, offset, stop.offsets[0] if stop else None, record_compression)
        held: list[bytes] = []
        lacking = 0
        try:
            for chunk in stream:
                held.append(chunk)
                lacking -= len(chunk)
                if lacking > 0:
                    continue
                data = b"".join(held)
                bounds, fault = _frames(data)
                first, rest = number, data[bounds[-1] :]
                number, offset = number + len(bounds) - 1, offset + int(bounds[-1])
                if number > first:
                    end = Mark(stream.done, number, (offset,))
                    yield Block(end, functools.partial(self._parse, data, bounds, first))
                if fault not in (framing.WHOLE, framing.CUT_SHORT):
                    raise framing.framing_error(name, number, offset, fault)
                held = [rest]
                size = int.from_bytes(rest[:8], "little") if len(rest) >= HEADER_BYTES else 0
                lacking = HEADER_BYTES + size + FOOTER_BYTES - len(rest)
        except Broken as error:
            raise DataError(f"{name}, record {number}, offset {offset}: {error}.") from error
        if any(held):
            fault = _frames(b"".join(held)[:HEADER_BYTES])[1]
            raise framing.framing_error(name, number, offset, fault)

    def _parse(self, data: bytes, bounds: Offsets, first: int) -> list[Column] | Records:
        if regular := self._parse_regular(data, bounds):
            return regular
        from datalayer.sources.examples import parse_examples

        spans = zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True)
        payloads = [data[start + HEADER_BYTES : stop - FOOTER_BYTES] for start, stop in spans]
        return parse_examples(
            payloads, self.names, self.tokenized, lambda n: f"{self.files[0]}, record {first + n}"
        )

    def _parse_regular(self, data: bytes, bounds: Offsets) -> list[Column] | Records | None:
        """What `_parse` gives if all is regular and sound, or None to leave it to protobuf."""
        array = np.frombuffer(data, np.uint8)
        spans = np.empty((len(bounds) - 1, len(self.names), 3), np.int64)
        if not _find_spans(array, bounds, key_table(self.names), spans):
            return None
        columns: list[Column] = []
        for side, tokenized in enumerate(self.tokenized):
            starts, stops, kinds = np.ascontiguousarray(spans[:, side].T)
            ids = Ids(np.empty((stops - starts).sum(), np.int32), np.zeros(len(bounds), np.int64))
            texts = Texts(data, starts, stops)
            if (kinds == INT64_LIST).all() and _read_lists(array, starts, stops, *ids):
                columns.append(Ids(ids.values[: ids.offsets[-1]], ids.offsets))
            elif (kinds == BYTES_LIST).all() and tokenized and _is_utf8(texts):
                columns.append(texts)
            else:
                return None
        if self.names == self.features and all(isinstance(column, Ids) for column in columns):
            return Records(memoryview(data)[: bounds[-1]], len(spans))
        return columns


def _is_utf8(texts: Texts) -> bool:
    try:
        b"\n".join(texts.split()).decode()
    except UnicodeDecodeError:
        return False
    return True


@kernel
def _find_spans(data: Bytes, bounds: Offsets, keys: Offsets, spans: Offsets) -> bool:
    for record in range(len(spans)):
        start, stop = bounds[record] + HEADER_BYTES, bounds[record + 1] - FOOTER_BYTES
        if not find_features(data, start, stop, keys, spans[record]):
            return False
    return True


@kernel
def _read_lists(
    data: Bytes, starts: Offsets, stops: Offsets, values: NDArray[np.int32], offsets: Offsets
) -> bool:
    for row in range(len(starts)):
        at, end = read_ids(data, starts[row], stops[row], values, offsets[row], len(values))
        if at != stops[row]:
            return False
        offsets[row + 1] = end
    return True
