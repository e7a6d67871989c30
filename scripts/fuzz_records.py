"""Fuzzes the TFRecord and Example kernels, with Numba's bounds checks on.

    python scripts/fuzz_records.py [--seconds 60] [--seed 0]

A layer must read each file as TensorFlow and protobuf do, or raise DataError if they find no ids
in it. The first file for which it does not is printed in hex.
"""

import argparse
import collections
import logging
import os
import random
import shutil
import sys
import tempfile
import time
from pathlib import Path

os.environ["NUMBA_BOUNDSCHECK"] = "1"

import tensorflow as tf
from google.protobuf.message import DecodeError

from datalayer import DataError, DataLayer

Examples = dict[int, list[list[int]]]

KEYS = "inputs", "targets"
PAD_ID = -123_456_789
EDGES = [0, 127, 128, 2**14, 2**21, 2**28, 2**31 - 1, -1, -(2**31), 2**31, 2**63 - 1]


class Maker(random.Random):
    """Makes Examples in usual and unusual encodings, and damages them."""

    def rarely(self) -> bool:
        return self.random() < 0.01

    def varint(self, number: int) -> bytes:
        number %= 2**64
        size = max(1, -(-number.bit_length() // 7)) + (self.randrange(9) if self.rarely() else 0)
        return bytes(number >> 7 * n & 127 | 128 * (n < size - 1) for n in range(size))

    def field(self, number: int, *parts: bytes) -> bytes:
        inner = list(parts)
        if self.rarely():
            self.shuffle(inner)
        if self.rarely():
            inner.append(self.choice([*inner, b"\x78\x01", b"\x7a\x01x", b"\x7dabcd", b"\x7b\x7c"]))
        contents = b"".join(inner)
        contents = self.damage(contents) if self.rarely() else contents
        return self.varint(number << 3 | 2) + self.varint(len(contents)) + contents

    def ids(self) -> bytes:
        count = self.choice([0, 1, 2, 7, 8, 9, 40, 130])
        numbers = [self.getrandbits(self.choice([6, 14, 15, 22])) for _ in range(count)]
        numbers += [self.choice(EDGES)] * (self.random() < 0.1)
        varints = list(map(self.varint, numbers))
        if self.rarely():
            return self.field(3, *(b"\x08" + varint for varint in varints))
        return self.field(3, self.field(1, *varints))

    def example(self) -> bytes:
        features = [(key, self.ids()) for key in KEYS]
        for key in self.sample(["input", "targets2", "", "é", "inputs"], self.choice([0, 0, 1, 2])):
            other = self.field(self.choice([1, 2]), self.field(1, self.randbytes(8)))
            features.append((key, self.choice([self.ids(), other, b""])))
        self.shuffle(features)
        entries = (self.field(1, self.field(1, k.encode()), self.field(2, v)) for k, v in features)
        return self.field(1, *entries)

    def damage(self, data: bytes) -> bytes:
        at = self.randrange(len(data) + 1)
        new = self.choice([b"", self.randbytes(1), b"\x80", b"\xff" * self.randrange(12), b"\0"])
        return data[:at] + new + data[at + self.choice([0, 1, 1, 4, len(data)]) :]

    def write(self, path: Path) -> None:
        with tf.io.TFRecordWriter(str(path)) as writer:
            for _ in range(self.randint(1, 3)):
                writer.write(self.damage(self.example()) if self.random() < 0.1 else self.example())
        if self.random() < 0.1:
            path.write_bytes(self.damage(path.read_bytes()))


def by_protobuf(path: Path) -> Examples | None:
    try:
        records = list(tf.compat.v1.io.tf_record_iterator(str(path)))
        features = [tf.train.Example.FromString(record).features.feature for record in records]
    except (tf.errors.OpError, DecodeError):
        return None
    if sum(len(record) + 16 for record in records) != path.stat().st_size:
        return None  # TensorFlow passes over some cuts in silence.
    examples = {}
    for number, found in enumerate(features):
        if any(
            k not in found or found[k].WhichOneof("kind") not in (None, "int64_list") for k in KEYS
        ):
            return None
        sides = [list(found[key].int64_list.value) for key in KEYS]
        if any(not -(2**31) <= id_ < 2**31 for ids in sides for id_ in ids):
            return None
        if any(sides):
            examples[number] = sides
    return examples or None


def by_datalayer(path: Path) -> Examples | None:
    try:
        layer = DataLayer(path, "eval", pad_id=PAD_ID, pad_to_multiple=1, threads=1)
    except DataError:
        return None
    return {
        int(index): [
            batch[side][row, : batch[f"{side}_length"][row]].tolist() for side in layer.names
        ]
        for batch in layer
        for row, index in enumerate(batch["index"])
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable()
    maker, end = Maker(options.seed), time.monotonic() + options.seconds
    outcomes: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        cache = os.environ["DATALAYER_CACHE"] = f"{folder}/cache"
        while time.monotonic() < end:
            maker.write(path := Path(folder, f"shard{outcomes.total()}"))
            expected = by_protobuf(path)
            try:
                found = by_datalayer(path)
            except Exception as error:
                error.add_note(f"The file: {path.read_bytes().hex()}")
                raise
            if found != expected:
                sys.exit(f"{path.read_bytes().hex()}\nprotobuf: {expected}\ndatalayer: {found}")
            outcomes["read" if found else "refused"] += 1
            path.unlink()
            shutil.rmtree(cache, ignore_errors=True)
    print(f"{outcomes['read']:,} files read and {outcomes['refused']:,} refused, as by protobuf.")


if __name__ == "__main__":
    main()
