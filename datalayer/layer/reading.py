"""Reads a layer's batches ahead of the trainer, on threads."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Self

import numpy as np

from datalayer.base.prefetch import Prefetcher
from datalayer.base.state import State
from datalayer.batch.chunk import Chunk
from datalayer.batch.padding import Batch
from datalayer.plan.dealing import deal
from datalayer.plan.plan import Lot

if TYPE_CHECKING:
    from datalayer.layer.layer import DataLayer

# The places on one side of a chunk. A batch that is kept holds on to all of its chunk.
CHUNK_TOKENS = 1 << 18
_MOST_THREADS = 4
_TRANSFORMED_AHEAD = 8


def read_chunks(
    layer: DataLayer, workers: range, chunk_tokens: int = CHUNK_TOKENS, turn: range = range(1)
) -> Prefetcher[Chunk]:
    """The batches of `workers` from the layer's position on, or every `turn.step`th of them."""
    run, settings, start = layer._run, layer.settings, layer._position
    threads = min(settings.threads, _MOST_THREADS)
    # Every worker plans all batches and decodes its own, so planning weighs more among many.
    planners = threads if settings.num_workers > 8 * len(workers) else 1
    run.catalog.watch(now=True)

    def lots() -> Iterator[Lot]:
        ticks = run.plan.schedule.starts(start.tick, settings.epochs)
        batches = max(1, chunk_tokens // run.batch_tokens)
        with Prefetcher(run.plan.window, ticks, threads=planners, capacity=planners) as windows:
            dealt = deal(windows, start.batch, settings.num_workers, workers, batches)
            yield from dealt if turn.step == 1 else _in_turn(dealt, turn)

    return Prefetcher(run.decoder, lots(), threads=threads)


def _in_turn(lots: Iterable[Lot], turn: range) -> Iterator[Lot]:
    passed = 0
    for lot in lots:
        wanted = (passed + np.arange(len(lot.sizes))) % turn.step == turn.start
        passed += len(lot.sizes)
        if wanted.any():
            yield lot.where(wanted)


def read_batches(layer: DataLayer, chunks: Prefetcher[Chunk]) -> Iterator[Batch]:
    """The batches of `chunks`, after the layer's transform. Closing it closes them."""
    with chunks:
        if layer.settings.transform is None:
            for chunk in chunks:
                yield from chunk
        else:
            seeded = (pair for c in chunks for pair in zip(c, c.seeds.tolist(), strict=True))
            transform = functools.partial(_transform, layer)
            with Prefetcher(transform, seeded, capacity=_TRANSFORMED_AHEAD) as batches:
                yield from batches


def _transform(layer: DataLayer, seeded: tuple[Batch, int]) -> Batch:
    assert layer.settings.transform
    with layer.layout.active():
        batch = layer.settings.transform(*seeded)
    if not hasattr(batch, "items"):
        raise TypeError(f"A transform must return a dict of arrays, not {type(batch).__name__}.")
    return {key: np.asarray(value) for key, value in batch.items()}


class BatchIterator:
    """A layer's batches, as dicts of NumPy arrays.

    Attributes:
        step: The steps of the whole run that have been handed out, however many were read ahead.
    """

    def __init__(self, layer: DataLayer, turn: range) -> None:
        self._layer, self.step = layer, layer.step
        worker = layer.settings.worker_id
        self._chunks = read_chunks(layer, range(worker, worker + 1), turn=turn)
        self._batches = read_batches(layer, self._chunks)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Batch:
        batch = next(self._batches)
        self.step += 1
        return batch

    def state_dict(self) -> State:
        """The position after the last batch that was handed out."""
        return self._layer.state_dict(self.step)

    def close(self) -> None:
        """Ends the iteration and its threads. Dropping the iterator does so too."""
        self._batches = iter(())
        self._chunks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
