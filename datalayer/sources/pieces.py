"""Cuts a corpus into pieces, each of which becomes one shard."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from datalayer.base.cache import Cache, Facts, Job
from datalayer.base.errors import DataError
from datalayer.base.prefetch import Prefetcher
from datalayer.base.progress import progress
from datalayer.sources.files import is_remote, stamp
from datalayer.sources.reader import Block, Mark, Reader
from datalayer.sources.streams import CHUNK_BYTES

# Raise this when the same files would convert to other shards.
_VERSION = 1
_SMALLEST, _LARGEST = 8 << 20, 64 << 20
_SAMPLE_BLOCKS = 32
# A sample may pass over this many bytes to find where examples start.
_SAMPLE_SURVEY_BYTES = 8 << 30


@dataclasses.dataclass(frozen=True)
class Piece:
    """The examples of a reader from `start` to `stop`, or the first `limit` blocks of them."""

    reader: Reader
    stamps: tuple[tuple[Any, ...], ...]
    start: Mark = dataclasses.field(default_factory=Mark)
    stop: Mark | None = None
    limit: int | None = None

    @property
    def name(self) -> str:
        return " and ".join(self.reader.files)

    @property
    def size(self) -> int:
        """About how many stored bytes lie between the marks."""
        end = self.stop.done if self.stop else sum(size for size, *_ in self.stamps)
        return end - self.start.done

    @property
    def key(self) -> list[Any]:
        reader = type(self.reader).__name__, vars(self.reader)
        return [_VERSION, *reader, self.stamps, self.start, self.stop, self.limit]

    def blocks(self) -> Iterator[Block]:
        yield from itertools.islice(self.reader.blocks(self.start, self.stop), self.limit)
        for name, before in zip(self.reader.files, self.stamps, strict=True):
            # The size and date, which are the same from any machine that shares the file.
            if stamp(name)[0] != before[0] or (not is_remote(name) and stamp(name)[1] != before[1]):
                raise DataError(f"{name} changed while it was read. Run again once it is finished.")


def whole_pieces(readers: Sequence[Reader]) -> list[Piece]:
    """One piece for each reader, of its files as they are now."""

    def piece(reader: Reader) -> Piece:
        return Piece(reader, tuple(map(stamp, reader.files)))

    if not any(is_remote(name) for reader in readers for name in reader.files):
        return list(map(piece, readers))
    with Prefetcher(piece, readers, threads=min(16, len(readers))) as pieces:
        return list(pieces)


def split(
    wholes: Sequence[Piece], cache: Cache, threads: int, size: int | None = None
) -> list[Piece]:
    """The same examples in pieces of about `size` bytes, where the files allow it."""
    sizes = [size or min(max(whole.size // 8, _SMALLEST), _LARGEST) for whole in wholes]
    return list(itertools.chain.from_iterable(_split(wholes, sizes, cache, threads)))


def spread(wholes: Sequence[Piece], cache: Cache, threads: int) -> list[Piece]:
    """Short pieces at even distances through all the bytes."""
    ends = np.cumsum([whole.size for whole in wholes])
    count = int(np.clip(_SAMPLE_BLOCKS * CHUNK_BYTES * len(ends) // ends[-1], _SAMPLE_BLOCKS, 1024))
    spots = (np.arange(count) + 0.5) * ends[-1] / count
    hits = collections.Counter(np.searchsorted(ends, spots).tolist())
    chosen = [wholes[number] for number in hits]
    # A file with few spots gives its head. One with many is worth a pass to find its middle.
    reach = min(1.0, _SAMPLE_SURVEY_BYTES / ends[-1])
    sizes = [
        whole.size if spots < 3 else int(whole.size * reach / spots) + 1
        for whole, spots in zip(chosen, hits.values(), strict=True)
    ]
    parts = _split(chosen, sizes, cache, threads, most=list(hits.values()))
    return [
        dataclasses.replace(piece, limit=-(-spots // len(pieces)))
        for pieces, spots in zip(parts, hits.values(), strict=True)
        for piece in pieces
    ]


def _split(
    wholes: Sequence[Piece],
    sizes: Sequence[int],
    cache: Cache,
    threads: int,
    most: Sequence[int] | None = None,
) -> list[list[Piece]]:
    """Each whole as pieces of its size, and no more than `most` of them."""
    large = [number for number, whole in enumerate(wholes) if whole.size > 1.5 * sizes[number]]
    with progress("Counting", sum(wholes[number].size for number in large)) as advance:
        jobs = [_survey(wholes[n], sizes[n], most[n] - 1 if most else None, advance) for n in large]
        surveys = cache.get(jobs, threads)
    parts = [[whole] for whole in wholes]
    for number, survey in zip(large, surveys, strict=True):
        cuts = [Mark(done, count, tuple(at)) for done, count, at in survey.facts["cuts"]]
        parts[number] = [
            dataclasses.replace(wholes[number], start=start, stop=stop)
            for start, stop in zip([Mark(), *cuts], [*cuts, None], strict=True)
        ]
    return parts


def _survey(whole: Piece, size: int, most: int | None, advance: Callable[[int], object]) -> Job:
    """A job that passes over the files once, to find marks that are `size` bytes apart."""

    def cuts() -> Iterator[Mark]:
        done = 0
        for mark in whole.reader.marks() if whole.reader.seekable() else ():
            advance(mark.done - done)
            if mark.done // size > done // size and whole.size - mark.done > size // 2:
                yield mark
            done = mark.done

    def write(file: BinaryIO) -> Facts:
        return {"cuts": list(itertools.islice(cuts(), most))}

    return Job("cuts", [whole.key, size, most], whole.name, write)
