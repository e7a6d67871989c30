"""Groups a window's examples by the widths of both sides, and cuts the groups into batches."""

import dataclasses
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from datalayer.base.arrays import Integers
from datalayer.base.jit import kernel
from datalayer.plan.geometry import Geometry, round_up
from datalayer.plan.random import shuffle_groups
from datalayer.plan.selection import Lengths

Order = NDArray[np.int32]

# Widths within one part in this many share a level, which keeps the number of groups small.
_RESOLUTION = 64


class Cut(NamedTuple):
    """Batch b holds the examples `order[bounds[b] : bounds[b + 1]]`."""

    order: Order
    bounds: Integers


class Levels:
    """Classes of lengths.

    Attributes:
        widths: The width that each level is padded to, ascending.
        of_length: The level of each length.
    """

    def __init__(self, histogram: Integers, multiple: int) -> None:
        widths: list[int] = []
        present = np.unique(round_up(np.flatnonzero(histogram.any(axis=0)), multiple))
        for width in present[::-1].tolist():
            if not widths or (widths[-1] - width) * _RESOLUTION >= widths[-1]:
                widths.append(width)
        self.widths = np.array(widths[::-1])
        self.of_length = np.searchsorted(self.widths, np.arange(widths[0] + 1)).astype(np.int32)

    def pairs(self) -> Integers:
        """The widths of every pair of levels, as [source level * levels + target level, 2]."""
        return np.stack(np.meshgrid(self.widths, self.widths, indexing="ij"), -1).reshape(-1, 2)

    def classify(self, lengths: Lengths, group_of_pair: Order, counts: Integers) -> Order:
        """The group of each example, which is also added to `counts`."""
        groups = np.empty(len(lengths), np.int32)
        _classify(lengths, self.of_length, len(self.widths), group_of_pair, groups, counts)
        return groups


@dataclasses.dataclass(frozen=True)
class Grouper:
    """Makes batches of examples of like widths.

    Attributes:
        group_of_pair: The group of each pair of levels. Groups are served from in order.
        capacity: The most examples in a batch that starts in each group.
        spill: Whether a batch that is left short fills up from the next groups.
    """

    levels: Levels
    group_of_pair: Order
    capacity: Integers
    spill: bool

    @classmethod
    def of(cls, levels: Levels, geometry: Geometry) -> "Grouper":
        pairs = levels.pairs()
        if geometry.fixed is not None:
            last = len(geometry.fixed) - 1
            groups = last - geometry.cheapest(pairs[:, : geometry.fixed.shape[1]])
            capacity = geometry.capacity(geometry.fixed[::-1])
            return cls(levels, groups.astype(np.int32), capacity, spill=False)
        # The longer side descends, so that a batch's first example decides how many fit. The
        # path turns back at each level, so that neighbours on it are alike on both sides.
        source, target = np.divmod(np.arange(len(pairs)), len(levels.widths))
        longer = np.maximum(source, target)
        path = np.lexsort([(source - target) * (-1) ** longer, -longer])
        return cls(
            levels, np.argsort(path).astype(np.int32), geometry.capacity(pairs[path]), spill=True
        )

    def count(self, lengths: Lengths, key: int | None) -> int:
        """How many batches `cut` makes."""
        return len(self._bounds(lengths)[2]) - 1

    def cut(self, lengths: Lengths, key: int | None) -> Cut:
        """The batches, widest first. With a `key`, batch-mates are drawn at random."""
        groups, counts, bounds = self._bounds(lengths)
        return Cut(sort_by_group(groups, counts, key).order, bounds)

    def _bounds(self, lengths: Lengths) -> tuple[Order, Integers, Integers]:
        counts = np.zeros(len(self.capacity), np.int64)
        groups = self.levels.classify(lengths, self.group_of_pair, counts)
        bounds = np.empty((-(-counts // self.capacity)).sum() + 1, np.int64)
        return groups, counts, bounds[: _cut(counts, self.capacity, self.spill, bounds) + 1]


def sort_by_group(groups: Order, counts: Integers, key: int | None) -> Cut:
    """A counting sort. Each group is shuffled, or keeps its order if `key` is None."""
    bounds = np.concatenate([[0], np.cumsum(counts)])
    order = np.empty(len(groups), np.int32)
    _scatter(groups, bounds.copy(), order)
    if key is not None:
        shuffle_groups(order, bounds, key)
    return Cut(order, bounds)


def join_ranges(values: Order, starts: Integers, stops: Integers) -> Order:
    """The concatenation of every `values[start:stop]`."""
    joined = np.empty((stops - starts).sum(), np.int32)
    _join(values, starts, stops, joined)
    return joined


@kernel
def _classify(
    lengths: Lengths,
    level_of_length: Order,
    levels: int,
    group_of_pair: Order,
    groups: Order,
    counts: Integers,
) -> None:
    last = np.uint64(lengths.shape[1] - 1)
    for i in range(len(lengths)):
        source = level_of_length[np.uint32(lengths[i, 0])]
        target = level_of_length[np.uint32(lengths[i, last])]
        group = groups[i] = group_of_pair[np.uint64(source * levels + target)]
        counts[np.uint32(group)] += 1


@kernel
def _cut(counts: Integers, capacity: Integers, spill: bool, bounds: Integers) -> int:
    batches = placed = room = 0
    for group in range(len(counts)):
        left = counts[group]
        room = room if spill else 0
        while left:
            if not room:
                bounds[batches] = placed
                batches += 1
                room = capacity[group]
            taken = min(left, room)
            left, room, placed = left - taken, room - taken, placed + taken
    bounds[batches] = placed
    return batches


@kernel
def _scatter(groups: Order, next_place: Integers, order: Order) -> None:
    for i in range(len(groups)):
        group = np.uint32(groups[i])
        order[np.uint64(next_place[group])] = i
        next_place[group] += 1


@kernel
def _join(values: Order, starts: Integers, stops: Integers, joined: Order) -> None:
    to = 0
    for piece in range(len(starts)):
        for i in range(starts[piece], stops[piece]):
            joined[np.uint64(to)] = values[np.uint64(i)]
            to += 1
