"""Writes lists of ids as regular records, byte for byte as protobuf and TFRecord would."""

from collections.abc import Mapping

import numpy as np

from datalayer.base.arrays import Bytes, Int32s, Integers
from datalayer.base.jit import inline, kernel
from datalayer.shards.crc import masked_crc
from datalayer.shards.framing import FOOTER_BYTES, HEADER_BYTES

# The tags of length-delimited protobuf fields 1, 2 and 3.
_FIRST, _SECOND, _INT64_LIST = 0x0A, 0x12, 0x1A


def to_records(features: Mapping[str, tuple[Int32s, Integers]]) -> Bytes:
    """Framed Examples. A feature is its flat values and the offsets, from 0, of each example's."""
    keys = [np.frombuffer(name.encode(), np.uint8) for name in features]
    lists = [
        (np.require(values, np.int32, ["C", "W"]), np.require(offsets, np.int64, ["C", "W"]))
        for values, offsets in features.values()
    ]
    sizes = np.empty((2, len(keys), len(lists[0][1]) - 1), np.int64)
    packed, entries = sizes
    for side, key in enumerate(keys):
        _measure(len(key), *lists[side], packed[side], entries[side])
    bodies = entries.sum(axis=0)
    cursors = np.empty_like(bodies)
    out = np.empty(_place(bodies, cursors), np.uint8)
    for side, key in enumerate(keys):
        _write_entries(key, *lists[side], packed[side], out, cursors)
    _write_frames(bodies, out)
    return out


@inline
def _varint_size(value: int) -> int:
    size = 1 + (value >= 1 << 7) + (value >= 1 << 14) + (value >= 1 << 21) + (value >= 1 << 28)
    return 10 if value < 0 else size


@inline
def _field_size(size: int) -> int:
    return 1 + _varint_size(size) + size


@inline
def _list_size(packed: int) -> int:
    return _field_size(packed) if packed else 0


@inline
def _put_varint(out: Bytes, at: int, value: int) -> int:
    rest = np.uint64(np.int64(value))
    while rest >= 128:
        out[np.uint64(at)] = rest | np.uint64(128)
        rest >>= np.uint64(7)
        at += 1
    out[np.uint64(at)] = rest
    return at + 1


@inline
def _put_field(out: Bytes, at: int, tag: int, size: int) -> int:
    out[at] = tag
    return _put_varint(out, at + 1, size)


@inline
def _put_fixed(out: Bytes, at: int, value: int, size: int) -> None:
    for byte in range(size):
        out[at + byte] = value >> 8 * byte


@kernel
def _measure(
    key: int, values: Int32s, offsets: Integers, packed: Integers, entries: Integers
) -> None:
    """Sets the bytes that each example's ids take, and that their whole map entry takes."""
    for row in range(len(packed)):
        size = 0
        for at in range(offsets[row], offsets[row + 1]):
            size += _varint_size(values[np.uint64(at)])
        packed[row] = size
        entries[row] = _field_size(_field_size(key) + _field_size(_field_size(_list_size(size))))


@kernel
def _place(bodies: Integers, cursors: Integers) -> int:
    """Sets where each example's first entry goes, and returns the size of all the records."""
    end = 0
    for row in range(len(bodies)):
        end += HEADER_BYTES + _field_size(bodies[row]) + FOOTER_BYTES
        cursors[row] = end - FOOTER_BYTES - bodies[row]
    return end


@kernel
def _write_entries(
    key: Bytes, values: Int32s, offsets: Integers, packed: Integers, out: Bytes, cursors: Integers
) -> None:
    for row in range(len(packed)):
        feature = _field_size(_list_size(packed[row]))
        at = _put_field(out, cursors[row], _FIRST, _field_size(len(key)) + _field_size(feature))
        at = _put_field(out, at, _FIRST, len(key))
        for byte in key:
            out[at] = byte
            at += 1
        at = _put_field(out, at, _SECOND, feature)
        at = _put_field(out, at, _INT64_LIST, _list_size(packed[row]))
        if packed[row]:
            at = _put_field(out, at, _FIRST, packed[row])
        for source in range(offsets[row], offsets[row + 1]):
            value = values[np.uint64(source)]
            if 0 <= value < 1 << 21:
                # Ids vary too much in size to branch on it. What follows overwrites the excess.
                two, three = value >= 1 << 7, value >= 1 << 14
                out[np.uint64(at)] = value & 127 | two << 7
                out[np.uint64(at + 1)] = value >> 7 & 127 | three << 7
                out[np.uint64(at + 2)] = value >> 14
                at += 1 + two + three
            else:
                at = _put_varint(out, at, value)
        cursors[row] = at


@kernel
def _write_frames(bodies: Integers, out: Bytes) -> None:
    start = 0
    for body in bodies:
        payload = start + HEADER_BYTES
        stop = _put_field(out, payload, _FIRST, body) + body
        _put_fixed(out, start, stop - payload, 8)
        _put_fixed(out, start + 8, masked_crc(out, start, start + 8), 4)
        _put_fixed(out, stop, masked_crc(out, payload, stop), FOOTER_BYTES)
        start = stop + FOOTER_BYTES
