"""Divides the run into windows, and says which blocks of each corpus a window holds.

Time is counted in ticks, EPOCH to an epoch. Each corpus is a stream of blocks, pass after pass, in
a fresh order every pass, and flows at a steady rate. A window is a span of ticks, so any window is
known without those before it. No window spans two epochs, or two passes over a corpus.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from datalayer.base.arrays import Integers
from datalayer.plan.random import derive, permute

EPOCH = 1 << 40
WINDOW_ENTRIES = 1 << 20

# A window takes at least this many blocks of a corpus, unless they are single examples.
_BLOCKS_IN_A_WINDOW = 1024


@dataclasses.dataclass(frozen=True)
class _Stream:
    """A corpus of `blocks` blocks that is read `passes` times in an epoch."""

    positions: range
    blocks: int
    passes: Fraction

    def drawn(self, tick: int) -> int:
        """The blocks that have been drawn by `tick`."""
        return self.blocks * tick * self.passes.numerator // (EPOCH * self.passes.denominator)

    def pass_end(self, tick: int) -> int:
        """The tick that ends the pass under way."""
        ended = self.drawn(tick) // self.blocks + 1
        return -(-ended * EPOCH * self.passes.denominator // self.passes.numerator)

    def edges(self, blocks: Integers) -> Integers:
        """The position at which each of `blocks` starts."""
        size, larger = divmod(len(self.positions), self.blocks)
        return self.positions.start + blocks * size + np.minimum(blocks, larger)


class Schedule:
    """The windows of corpora at `positions`, each read so many `passes` in an epoch.

    Attributes:
        windows: How many windows an epoch has, before the cuts at the ends of passes.
    """

    def __init__(
        self, positions: Sequence[range], passes: Sequence[Fraction], seed: int | None
    ) -> None:
        self._seed = seed
        draws = [len(corpus) * count for corpus, count in zip(positions, passes, strict=True)]
        self.windows = math.ceil(sum(draws) / WINDOW_ENTRIES)
        cuts = self.windows + sum(passes)
        sizes = [max(1, draw // cuts // _BLOCKS_IN_A_WINDOW) for draw in draws]
        self._streams = [
            _Stream(corpus, max(1, len(corpus) // size), count)
            for corpus, size, count in zip(positions, sizes, passes, strict=True)
        ]

    def end(self, tick: int) -> int:
        """The end of the window that starts at `tick`."""
        ended = tick * self.windows // EPOCH + 1
        ends = [stream.pass_end(tick) for stream in self._streams if stream.passes]
        return min([-(-ended * EPOCH // self.windows), *ends])

    def starts(self, tick: int, epochs: int | None) -> Iterator[int]:
        """The start of each window from `tick` on."""
        while epochs is None or tick < epochs * EPOCH:
            yield tick
            tick = self.end(tick)

    def blocks(self, tick: int) -> list[tuple[Integers, Integers]]:
        """For each corpus, the starts and stops of its blocks in the window at `tick`."""
        end, ranges = self.end(tick), []
        for corpus, stream in enumerate(self._streams):
            drawn = stream.drawn(tick)
            passes_done, first = divmod(drawn, stream.blocks)
            blocks = np.arange(first, first + stream.drawn(end) - drawn)
            if self._seed is not None:
                permute(blocks, stream.blocks, derive(self._seed, "pass", corpus, passes_done))
            ranges.append((stream.edges(blocks), stream.edges(blocks + 1)))
        return ranges
