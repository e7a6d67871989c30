"""Deals a plan's batches out to workers: at step s, worker w gets batch s * num_workers + w."""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np

from datalayer.plan.plan import Lot, Window, later_seeds

_FIRST_LOT_BATCHES = 4


def deal(
    windows: Iterable[Window], served: int, num_workers: int, workers: range, lot_batches: int
) -> Iterator[Lot]:
    """The batches of `workers`, step by step, after the first window's `served` ones.

    Lots start small, so that the first comes soon, and grow to about `lot_batches`.
    """
    is_ours = np.zeros(num_workers, bool)
    is_ours[workers.start : workers.stop] = True
    target = min(_FIRST_LOT_BATCHES, lot_batches)
    ready: list[Lot] = []
    begun: list[Lot] = []  # Everyone's batches of a step that the last window left incomplete.
    ready_batches = missing = 0
    for window in windows:
        while served < len(window):
            left = len(window) - served
            if missing or left < num_workers:
                missing = missing or num_workers
                taken = min(missing, left)
                begun.append(window.take(np.arange(served, served + taken)))
                served, missing = served + taken, missing - taken
                if missing:
                    continue
                ready.append(Lot.join(begun).where(is_ours))
                begun = []
            else:
                steps = min(left // num_workers, -(-(target - ready_batches) // len(workers)))
                firsts = served + num_workers * np.arange(steps)
                ready.append(window.take(np.add.outer(firsts, workers).ravel()))
                served += steps * num_workers
            ready_batches += len(ready[-1].sizes)
            if ready_batches >= target:
                yield Lot.join(ready)
                ready, ready_batches, target = [], 0, min(4 * target, lot_batches)
        served = 0
    if begun:
        ready.append(_spread(Lot.join(begun), num_workers).where(is_ours))
    if ready:
        yield Lot.join(ready)


def _spread(lot: Lot, num_workers: int) -> Lot:
    """Splits the last batches of a run into one for each worker. Any that are empty come last."""
    sizes = lot.sizes.tolist()
    parts = [1] * len(sizes)
    largest = [(-float(size), batch) for batch, size in enumerate(sizes)]
    heapq.heapify(largest)
    for _ in range(min(num_workers, sum(sizes)) - len(sizes)):
        batch = largest[0][1]
        parts[batch] += 1
        heapq.heapreplace(largest, (-sizes[batch] / parts[batch], batch))
    spread = [(size + i) // n for size, n in zip(sizes, parts, strict=True) for i in range(n)]
    spread += [0] * (num_workers - len(spread))
    return Lot(lot.positions, np.array(spread), later_seeds(lot.seeds[-1], np.arange(num_workers)))
