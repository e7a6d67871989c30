"""The whole run as a sequence of batches, which knows nothing of workers."""

import dataclasses
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from datalayer.base.arrays import Integers
from datalayer.plan.geometry import Geometry, round_up
from datalayer.plan.grouping import Grouper, Levels, Order, join_ranges
from datalayer.plan.packing import Packer
from datalayer.plan.random import derive, permutation
from datalayer.plan.schedule import EPOCH, Schedule
from datalayer.plan.selection import Lengths, Selection
from datalayer.plan.shapes import choose_shapes

_SEED_STRIDE = 0x9E3779B1
_REMEMBERED_WINDOWS = 1 << 16


class Position(NamedTuple):
    """A place in the run: the tick at which a window starts, and the batches served from it."""

    tick: int = 0
    batch: int = 0


class Lot(NamedTuple):
    """Some batches: their entries one after another, and the size and random seed of each."""

    positions: Integers
    sizes: Integers
    seeds: Integers

    @classmethod
    def join(cls, lots: Sequence["Lot"]) -> "Lot":
        return lots[0] if len(lots) == 1 else cls(*map(np.concatenate, zip(*lots, strict=True)))

    def where(self, wanted: np.ndarray) -> "Lot":
        """The batches for which `wanted` is true."""
        return Lot(
            self.positions[wanted.repeat(self.sizes)], self.sizes[wanted], self.seeds[wanted]
        )


@dataclasses.dataclass(frozen=True)
class Window:
    """Batch b holds the entries at `positions[order[starts[b] : stops[b]]]`."""

    tick: int
    seed: int
    positions: Integers
    order: Order
    starts: Integers
    stops: Integers

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, batches: Integers) -> Lot:
        starts, stops = self.starts[batches], self.stops[batches]
        positions = self.positions.take(join_ranges(self.order, starts, stops))
        return Lot(positions, stops - starts, later_seeds(self.seed % 2**31, batches))


def later_seeds(seed: Integers | int, steps: Integers) -> Integers:
    """A different seed for each of `steps`, below 2**31 so that any library takes it."""
    return (seed + steps * _SEED_STRIDE) % 2**31


class Plan:
    """Batch k as a pure function of the lengths, the settings and the seed.

    Args:
        selection: The examples.
        histogram: Their lengths, as in a census.
        passes: How often an epoch reads each corpus.
        geometry: The limits on a batch. The attribute of this name has the fixed shapes as well.
        max_shapes: How many fixed shapes to choose, if any.
        seed: Decides the order, if `shuffle` is set, and the seeds of the batches.
    """

    def __init__(
        self,
        selection: Selection,
        histogram: Integers,
        passes: Sequence[Fraction],
        geometry: Geometry,
        max_shapes: int | None,
        seed: int,
        shuffle: bool,
    ) -> None:
        self.selection, self._seed, self._shuffle = selection, seed, shuffle
        self.schedule = Schedule(selection.catalog.corpora, passes, seed if shuffle else None)
        self._cutter: Grouper | Packer
        if geometry.row_length:
            shortest = int((histogram > 0).argmax(axis=1).max())
            widths = np.full((1, len(histogram)), round_up(geometry.row_length, geometry.multiple))
            segments = geometry.row_length // max(shortest, 1)
            geometry = dataclasses.replace(geometry, fixed=widths, segments=segments)
            self._cutter = Packer.of(geometry)
        else:
            levels = Levels(histogram, geometry.multiple)
            if max_shapes:
                per_window = [count / self.schedule.windows for count in passes]
                geometry = choose_shapes(selection, per_window, levels, geometry, max_shapes)
            self._cutter = Grouper.of(levels, geometry)
        self.geometry = geometry
        regrouped = shuffle and (self.schedule.windows > 1 or geometry.row_length)
        self._epochs_are_alike = set(passes) == {1} and not regrouped
        self._counts: dict[int, int] = {}

    def window(self, tick: int) -> Window:
        """The batches of the window at `tick`, in the order in which they are served."""
        positions, lengths, key = self._draw(tick)
        order, bounds = self._cutter.cut(lengths, key)
        turn = permutation(len(bounds) - 1, None if key is None else derive(key, "batches"))
        self._remember(tick, len(turn))
        seed = derive(self._seed, "seeds", tick)
        return Window(tick, seed, positions, order, bounds[turn], bounds[turn + 1])

    def count(self, tick: int) -> int:
        """The number of batches in the window at `tick`."""
        tick = tick % EPOCH if self._epochs_are_alike else tick
        if (count := self._counts.get(tick)) is None:
            count = self._cutter.count(*self._draw(tick)[1:])
            self._remember(tick, count)
        return count

    def advance(
        self, start: Position, batches: int | None, epochs: int | None
    ) -> tuple[Position, int]:
        """The position so many `batches` on, and how many that took: fewer if the run ends."""
        tick, ahead = start.tick, start.batch + (2**200 if batches is None else batches)
        end = None if epochs is None else epochs * EPOCH
        passed = 0
        while passed < ahead and (end is None or tick < end):
            count, following = self.count(tick), self.schedule.end(tick)
            if passed + count > ahead:
                return Position(tick, ahead - passed), ahead - start.batch
            tick, passed = following, passed + count
            if self._epochs_are_alike and not tick % EPOCH and passed < ahead:
                each = sum(map(self.count, self.schedule.starts(0, 1)))
                whole = (ahead - passed) // each
                whole = whole if end is None else min(whole, (end - tick) // EPOCH)
                tick, passed = tick + whole * EPOCH, passed + whole * each
        return Position(tick), max(passed - start.batch, 0)

    def _draw(self, tick: int) -> tuple[Integers, Lengths, int | None]:
        positions, lengths, _, _ = self.selection.select(self.schedule.blocks(tick))
        return positions, lengths, derive(self._seed, "window", tick) if self._shuffle else None

    def _remember(self, tick: int, count: int) -> None:
        if len(self._counts) >= _REMEMBERED_WINDOWS:
            self._counts.clear()
        self._counts[tick % EPOCH if self._epochs_are_alike else tick] = count
