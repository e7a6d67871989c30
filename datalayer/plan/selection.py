"""Which examples take part: blank ones are skipped, and overlong ones dropped or truncated."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datalayer.base.arrays import Integers
from datalayer.base.jit import kernel
from datalayer.index.catalog import Catalog

Lengths = NDArray[np.int32]

_SWEEP_ENTRIES = 1 << 16


class Selected(NamedTuple):
    """Kept entries, with their lengths after truncation, and how many were blank or overlong."""

    positions: Integers
    lengths: Lengths
    blank: int
    overlong: int


class Census(NamedTuple):
    """A corpus in numbers. `histogram[side, n]` counts the kept entries of length n."""

    blank: int
    overlong: int
    histogram: Integers

    @property
    def kept(self) -> int:
        return int(self.histogram[0].sum())


@dataclasses.dataclass(frozen=True)
class Selection:
    """The rules, applied to a catalog.

    Attributes:
        blank_lengths: For each corpus and side, the length of blank text, or -1 to keep it.
        limit: The longest that a side may be.
        drop: Whether a longer example is dropped. If not, it is truncated.
    """

    catalog: Catalog
    blank_lengths: Sequence[Sequence[int]]
    limit: int
    drop: bool

    def select(self, blocks: Sequence[tuple[Integers, Integers]]) -> Selected:
        """What is kept of the ranges in `blocks`, which has starts and stops for each corpus."""
        starts, stops = map(np.concatenate, zip(*blocks, strict=True))
        blank = np.repeat(self.blank_lengths, [len(starts) for starts, _ in blocks], axis=0)
        lengths = self.catalog.lengths(starts, stops)
        positions = np.empty(len(lengths), np.int64)
        kept, *counts = _select(starts, stops, blank, self.limit, self.drop, lengths, positions)
        lengths = np.ascontiguousarray(lengths[:kept, : self.catalog.sides])
        return Selected(positions[:kept], lengths, *counts)

    def sweep(self, corpus: int) -> Iterator[Selected]:
        """A whole corpus, a little at a time."""
        positions = self.catalog.corpora[corpus]
        blocks = [(np.empty(0, np.int64), np.empty(0, np.int64))] * len(self.blank_lengths)
        for start in positions[::_SWEEP_ENTRIES]:
            stop = min(start + _SWEEP_ENTRIES, positions.stop)
            blocks[corpus] = np.array([start]), np.array([stop])
            yield self.select(blocks)

    def census(self, corpus: int) -> Census:
        """Counts a whole corpus."""
        longest = min(self.limit, max(self.catalog.summary.longest))
        histogram = np.zeros((self.catalog.sides, longest + 1), np.int64)
        blank = overlong = 0
        for selected in self.sweep(corpus):
            _tally(selected.lengths, histogram)
            blank, overlong = blank + selected.blank, overlong + selected.overlong
        return Census(blank, overlong, histogram)


# Here and in the other planning kernels, the two sides are the first and the last column. So one
# side counts as two that are equal, and needs no code of its own.
@kernel
def _select(
    starts: Integers,
    stops: Integers,
    blank_lengths: Integers,
    limit: int,
    drop: bool,
    lengths: Lengths,
    positions: Integers,
) -> tuple[int, int, int]:
    """Moves what is kept to the front. Returns the numbers of kept, blank and overlong entries."""
    last = np.uint64(blank_lengths.shape[1] - 1)
    entry = kept = blanks = overlongs = 0
    for block in range(len(starts)):
        blank_source, blank_target = blank_lengths[block, 0], blank_lengths[block, last]
        for position in range(starts[block], stops[block]):
            source, target = lengths[np.uint64(entry), 0], lengths[np.uint64(entry), last]
            entry += 1
            # The short end of an example that was split has a negative last column.
            if (source <= blank_source) & (target <= blank_target) and lengths[entry - 1, -1] >= 0:
                blanks += 1
                continue
            if max(source, target) > limit:
                overlongs += 1
                if drop:
                    continue
            to = np.uint64(kept)
            lengths[to, 0], lengths[to, last] = min(source, limit), min(target, limit)
            positions[to] = position
            kept += 1
    return kept, blanks, overlongs


@kernel
def _tally(lengths: Lengths, histogram: Integers) -> None:
    for side in range(lengths.shape[1]):
        for entry in range(len(lengths)):
            histogram[side, np.uint32(lengths[entry, side])] += 1
