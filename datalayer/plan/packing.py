"""Packs a window's examples into rows, and the rows into batches.

Each row takes the longest example that still fits, again and again. With two sides, examples wait
in two sets of queues, by which side is longer, and the row draws from the set that keeps its sides
as far apart as those of the waiting examples are. So the longer side of the corpus ends its rows
full. An empty side takes one place, which bounds the number of examples in a row.
"""

import dataclasses

import numpy as np

from datalayer.base.arrays import Integers
from datalayer.base.jit import inline, kernel
from datalayer.plan.geometry import Geometry
from datalayer.plan.grouping import Cut, Order, join_ranges, sort_by_group
from datalayer.plan.random import derive, permutation
from datalayer.plan.selection import Lengths


@dataclasses.dataclass(frozen=True)
class Packer:
    """Makes batches of `rows` rows, each with up to `row_length` tokens on a side."""

    row_length: int
    rows: int

    @classmethod
    def of(cls, geometry: Geometry) -> "Packer":
        assert geometry.row_length and geometry.fixed is not None
        return cls(geometry.row_length, int(geometry.capacity(geometry.fixed)[0]))

    def count(self, lengths: Lengths, key: int | None) -> int:
        """How many batches `cut` makes."""
        return -(-(len(self._rows(lengths, key).bounds) - 1) // self.rows)

    def cut(self, lengths: Lengths, key: int | None) -> Cut:
        """The batches, each in row order, so that filling one row after another fits it in."""
        order, bounds = self._rows(lengths, key)
        rows = permutation(len(bounds) - 1, None if key is None else derive(key, "rows"))
        starts, stops = bounds[rows], bounds[rows + 1]
        ends = np.concatenate([[0], np.cumsum(stops - starts)])
        return Cut(join_ranges(order, starts, stops), np.append(ends[: -1 : self.rows], ends[-1]))

    def _rows(self, lengths: Lengths, key: int | None) -> Cut:
        queues = np.empty(len(lengths), np.int32)
        counts = np.zeros(2 * (self.row_length + 1), np.int64)
        totals = _enqueue(lengths, queues, counts)
        waiting, edges = sort_by_group(queues, counts, key)
        # Queues 0 and 1, of length 0, are always empty. The other empty ones point further down.
        below = np.arange(len(counts))
        below[2:] -= 2 * (counts[2:] == 0)
        order, bounds = queues, np.empty(len(lengths) + 1, np.int64)
        in_turn = lengths.take(waiting, axis=0)
        rows = _pack(in_turn, waiting, edges[:-1].copy(), edges[1:], below, *totals, order, bounds)
        return Cut(order, bounds[: rows + 1])


@kernel
def _enqueue(lengths: Lengths, queues: Order, counts: Integers) -> tuple[int, int]:
    """Queue 2n + s is for examples whose longer side is s, of length n.

    Returns the sums of target - source and of n.
    """
    last = np.uint64(lengths.shape[1] - 1)
    surplus = tokens = 0
    for i in range(len(lengths)):
        source, target = lengths[i, 0], lengths[i, last]
        queue = queues[i] = 2 * max(source, target, 1) + (target >= source)
        counts[np.uint64(queue)] += 1
        surplus, tokens = surplus + target - source, tokens + (queue >> 1)
    return surplus, tokens


@inline
def _longest_waiting(below: Integers, queue: int) -> int:
    """The first queue, from `queue` down in its set, that is not empty, or else 0 or 1."""
    while below[np.uint64(queue)] != queue:
        further = below[np.uint64(below[np.uint64(queue)])]
        below[np.uint64(queue)] = further
        queue = further
    return queue


@kernel
def _pack(
    lengths: Lengths,
    waiting: Order,
    heads: Integers,
    tails: Integers,
    below: Integers,
    surplus: int,
    tokens: int,
    order: Order,
    bounds: Integers,
) -> int:
    last = np.uint64(lengths.shape[1] - 1)
    row_length = len(below) // 2 - 1
    rows = placed = 0
    while placed < len(order):
        bounds[rows] = placed
        rows += 1
        source_room = target_room = row_length
        # Twice a row's share of the surplus, which packs closer than once or three times does.
        lead = 2 * surplus // (tokens // row_length + 1) + (surplus > 0)
        while True:
            best = 1
            side = np.int64(target_room + lead > source_room)
            for _ in range(2):
                room = target_room if side else source_room
                queue = _longest_waiting(below, 2 * room + side)
                if queue > 1 and room > min(source_room, target_room):
                    head = np.uint64(heads[np.uint64(queue)])
                    if (
                        max(lengths[head, 0], 1) > source_room
                        or max(lengths[head, last], 1) > target_room
                    ):
                        queue = _longest_waiting(below, 2 * min(source_room, target_room) + side)
                best = max(best, queue)
                if best > 1 and source_room < row_length:
                    break
                side ^= 1
            if best < 2:
                break
            queue = np.uint64(best)
            head = np.uint64(heads[queue])
            heads[queue] += 1
            if heads[queue] == tails[queue]:
                below[queue] = best - 2
            source_room -= max(lengths[head, 0], 1)
            target_room -= max(lengths[head, last], 1)
            surplus -= lengths[head, last] - lengths[head, 0]
            tokens -= best >> 1
            order[np.uint64(placed)] = waiting[head]
            placed += 1
    bounds[rows] = placed
    return rows
